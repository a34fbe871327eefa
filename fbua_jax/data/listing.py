"""Chips that have been found but not yet decoded, wherever they come from."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fbua_jax.data.files import abridged
from fbua_jax.data.names import class_key, find_class
from fbua_jax.data.pixels import Decoded, to_pixels
from fbua_jax.errors import require

SPLITS = "train", "val", "test", "all"


class Entry(NamedTuple):
    id: str
    label: int
    origin: str  # for a message
    read: Callable[[float | None], Decoded]  # given the scale


class Listing(NamedTuple):
    name: str
    classes: tuple[str, ...]
    splits: dict[str, list[Entry]]
    notes: tuple[str, ...] = ()


class Row(NamedTuple):
    """A chip that is already in memory."""

    id: str
    name: str  # of its class
    values: np.ndarray


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def standard_splits(splits: Mapping[str, list]) -> dict[str, list]:
    """In the usual order. A lone held-out split is `test`."""
    found = {name: rows for name, rows in splits.items() if rows}
    if "val" in found and "test" not in found:
        found["test"] = found.pop("val")
    return {name: found[name] for name in SPLITS if name in found}


def listed(
    name: str,
    splits: Mapping[str, list[Row]],
    own: Sequence[str],
    asked: Sequence[str] | None,
    notes: Sequence[str] = (),
) -> Listing:
    """`own` is the data's order of classes, and `asked` the user's."""
    classes = tuple(asked or own)
    require(
        len(set(map(class_key, classes))) == len(classes),
        f"Each class must be named once; got {abridged(classes)}.",
    )
    label_of = {own[find_class(wanted, own)]: label for label, wanted in enumerate(classes)}
    if others := [other for other in own if other not in label_of]:
        notes = [*notes, f"Left out classes not in --classes: {abridged(others)}."]

    def entry(row: Row) -> Entry:
        origin = f"{row.id} of {name}"
        return Entry(row.id, label_of[row.name], origin, partial(to_pixels, row.values, origin))

    kept = {s: [entry(r) for r in rows if r.name in label_of] for s, rows in splits.items()}
    require(any(kept.values()), f"{name} holds no chips.")
    return Listing(name, classes, standard_splits(kept), tuple(notes))
