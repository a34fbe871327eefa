"""Chips that have been found but not yet decoded, wherever they come from."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.files import abridged
from fbua_jax.data.loading import Rasters
from fbua_jax.data.names import class_key, find_class
from fbua_jax.errors import require

SPLITS = "train", "val", "test", "all"
LEFT_OUT = -1  # the label of a chip whose class was not asked for


class Split(NamedTuple):
    ids: Sequence[str]
    labels: NDArray[np.int32]
    rasters: Rasters


class Listing(NamedTuple):
    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    notes: tuple[str, ...] = ()


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def standard_splits[T](splits: Mapping[str, T]) -> dict[str, T]:
    """Put the splits that are not empty in the usual order. A lone held-out split is `test`."""
    found = {name: rows for name, rows in splits.items() if rows}
    if "val" in found and "test" not in found:
        found["test"] = found.pop("val")
    return {name: found[name] for name in SPLITS if name in found}


def choose_classes(
    found: Sequence[str], asked: Sequence[str] | None
) -> tuple[tuple[str, ...], NDArray[np.int32], list[str]]:
    """Match the data's classes with the user's by name.

    Returns:
        The classes to read, the label of each class in `found` or `LEFT_OUT`, and notes.
    """
    classes = tuple(asked or found)
    label_of = {class_key(name): label for label, name in enumerate(classes)}
    require(
        len(label_of) == len(classes) and len(set(map(class_key, found))) == len(found),
        f"Each class must be named once; got {abridged(classes)}.",
    )
    labels = np.array([label_of.get(class_key(name), LEFT_OUT) for name in found], np.int32)
    others = list(compress(found, labels == LEFT_OUT))
    # The data may lack a class of a model's list. Beside an unclaimed class, it is likely a typo.
    for name in classes if others else ():
        find_class(name, found)
    notes = [f"Left out classes not in --classes: {abridged(others)}."] if others else []
    return classes, labels, notes


def listed(
    name: str,
    splits: Mapping[str, Split],
    found: Sequence[str],
    asked: Sequence[str] | None,
    notes: Sequence[str] = (),
) -> Listing:
    """Relabel splits from the data's classes, `found`, to the user's, and drop other chips."""
    classes, label_of, left_out = choose_classes(found, asked)

    def chosen(split: Split) -> Split | None:
        labels = label_of[split.labels]
        kept = labels != LEFT_OUT
        rasters = Rasters(int(kept.sum()), lambda: compress(split.rasters.open(), kept))
        return Split(list(compress(split.ids, kept)), labels[kept], rasters) if kept.any() else None

    kept = {key: part for key, split in splits.items() if (part := chosen(split))}
    require(kept, f"{name} holds no chips.")
    return Listing(name, classes, standard_splits(kept), (*notes, *left_out))
