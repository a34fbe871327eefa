"""Splits of chips or scenes, with what the user should know about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fbua_jax.data.chips import Chips
from fbua_jax.data.scenes import Scenes
from fbua_jax.errors import InputError

MAX_BYTES = 16 * 2**30
Images = TypeVar("Images", Chips, Scenes)


@dataclass(frozen=True)
class Dataset[Images: (Chips, Scenes)]:
    """Splits that share one list of classes."""

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Images]
    """Some of `train`, `val` and `test`, or `all` alone."""
    notes: tuple[str, ...] = ()
    """What the user should know: files left out, duplicates, scaling."""
    duplicates: tuple[tuple[str, str], ...] = ()
    """Pairs of ids: an image, and its copy in a later split."""

    def split(self, name: str) -> Images:
        if name not in self.splits:
            raise InputError(
                f"'{self.name}' has no {name} split, only: {', '.join(self.splits)}. "
                "Put the images under train/ and test/."
            )
        return self.splits[name]


def assemble[Images: (Chips, Scenes)](
    name: str,
    splits: dict[str, Images],
    notes: Sequence[str],
    remarks: Mapping[str, int],
    contents: Callable[[Images], list[bytes]],
) -> Dataset[Images]:
    """Add notes on how pixels were read, and on images whose `contents` an earlier split has."""
    earlier: dict[bytes, str] = {}
    pairs: list[tuple[str, str]] = []
    for images in splits.values():
        named = list(zip(contents(images), images.ids, strict=True))
        pairs += [(earlier[content], own) for content, own in named if content in earlier]
        earlier = dict(named) | earlier
    first = next(iter(splits.values()))
    count: int = sum(map(len, splits.values()))
    noun: str = "chips" if isinstance(first, Chips) else "images"
    notes = [*notes, *[f"{n:,} of {count:,} {noun} {how}." for how, n in remarks.items() if how]]
    if pairs:
        notes.append(
            f"Duplicates across splits: {len(pairs):,}, such as {' = '.join(pairs[0])}. "
            "They are kept, and flatter any score on the held-out split."
        )
    return Dataset(name, first.classes, splits, tuple(notes), tuple(pairs))
