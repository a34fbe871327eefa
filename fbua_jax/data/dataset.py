"""Splits of chips or scenes, with what the user should know about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fbua_jax.data.chips import Chips
from fbua_jax.data.files import abridged
from fbua_jax.data.scenes import Scenes
from fbua_jax.errors import InputError

MAX_BYTES = 16 * 2**30
Images = TypeVar("Images", Chips, Scenes)


@dataclass(frozen=True)
class Layout:
    """How a folder of scenes holds its labels, so that changed scenes can be written alike."""

    format: str = "YOLO"
    numbers: tuple[tuple[str, int], ...] = ()  # of the classes by name, where the format has such
    splits_first: bool = False  # train/images, and not images/train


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
    conflicts: tuple[tuple[str, str], ...] = ()
    """Pairs of ids: a chip, and its copy under another class."""
    layout: Layout = Layout()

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
        pairs += [(earlier[content], copy) for content, copy in named if content in earlier]
        earlier = dict(named) | earlier
    first = next(iter(splits.values()))
    count: int = sum(map(len, splits.values()))
    noun: str = "chips" if isinstance(first, Chips) else "images"
    notes = [*notes, *[f"{n:,} of {count:,} {noun} {text}." for text, n in remarks.items() if text]]
    if pairs:
        notes.append(
            f"Duplicates across splits: {len(pairs):,}, such as {' = '.join(pairs[0])}. "
            "They are kept, and flatter any score on the held-out split."
        )
    return Dataset(name, first.classes, splits, tuple(notes), tuple(pairs))


def assemble_chips(
    name: str,
    splits: dict[str, Chips],
    notes: Sequence[str],
    remarks: Mapping[str, int],
    margin: int,
) -> Dataset[Chips]:
    """`assemble` chips, compared without their margin, and name those that are in two classes."""
    contents = {}
    for chips in splits.values():
        _, height, width, _ = chips.images.shape
        contents[id(chips)] = chips.cropped((height - 2 * margin, width - 2 * margin)).contents()
    dataset = assemble(name, splits, notes, remarks, lambda chips: contents[id(chips)])
    first: dict[bytes, tuple[int, str]] = {}
    pairs = []
    for chips in splits.values():
        rows = zip(contents[id(chips)], chips.labels.tolist(), chips.ids, strict=True)
        for content, label, chip in rows:
            first_label, first_chip = first.setdefault(content, (label, chip))
            if label != first_label:
                pairs.append((first_chip, chip))
    if not pairs:
        return dataset
    note = (
        f"Images that are also under another class: {len(pairs):,} "
        f"({abridged(map(' = '.join, pairs), 3)}). They are kept, and no model gets both copies "
        "right. `fbua data --json` lists them all."
    )
    return replace(dataset, notes=(*dataset.notes, note), conflicts=tuple(pairs))
