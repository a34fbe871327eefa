"""Labelled chips in memory."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fbua_jax.data.names import find_class
from fbua_jax.errors import InputError, require_pixels

# One long block would hide a whole sector of azimuth from training.
HELD_OUT_BLOCKS = 3


@dataclass(frozen=True, eq=False)
class Chips:
    """Square grey images with their labels. Two are equal when their content is."""

    images: NDArray[np.float32]
    """[n, side, side, 1], in [0, 1]. Do not change them in place: `digest` is cached."""
    labels: NDArray[np.int32]
    """[n], positions in `classes`."""
    ids: tuple[str, ...]
    """Each chip's path from the root of its data set."""
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        images = np.ascontiguousarray(self.images, np.float32)
        labels = np.ascontiguousarray(self.labels, np.int32)
        n = len(self.ids)
        side = images.shape[1] if images.ndim == 4 else None
        if images.shape != (n, side, side, 1) or labels.shape != (n,):
            raise InputError(
                f"{n} ids need images of shape [{n}, side, side, 1] and {n} labels; "
                f"got shapes {list(images.shape)} and {list(labels.shape)}."
            )
        if n:
            require_pixels(images)
        if n and not (labels.min() >= 0 and labels.max() < len(self.classes)):
            raise InputError(
                f"Labels must be 0 to {len(self.classes) - 1}, positions in the list of classes; "
                f"got {labels.min()} to {labels.max()}."
            )
        # Frozen, so the normalised fields go in through the instance's dictionary.
        vars(self).update(
            images=images, labels=labels, ids=tuple(self.ids), classes=tuple(self.classes)
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chips) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A hash of the images, labels, ids and classes."""
        content = hashlib.sha256(json.dumps([self.images.shape, self.ids, self.classes]).encode())
        content.update(self.labels.data)
        content.update(self.images.data)
        return content.hexdigest()

    def brightness(self) -> tuple[NDArray, NDArray]:
        """Each chip's label and mean."""
        return self.labels, self.images.mean(axis=(1, 2, 3))

    def take(self, indices: ArrayLike | slice) -> "Chips":
        """The chips picked by positions, a mask or a slice."""
        picked = indices if isinstance(indices, slice) else np.asarray(indices).tolist()
        rows = np.arange(len(self))[picked]
        ids = tuple(self.ids[row] for row in rows)
        return Chips(self.images[rows], self.labels[rows], ids, self.classes)

    def cropped(self, size: int) -> "Chips":
        """The central `size` × `size` pixels of each chip."""
        side = self.images.shape[1]
        if not 0 < size <= side:
            raise InputError(f"Cannot crop {side} px chips to {size} px; use 1 to {side}.")
        centre = slice((side - size) // 2, (side - size) // 2 + size)
        return self if size == side else replace(self, images=self.images[:, centre, centre])

    def relabelled(self, classes: Sequence[str]) -> "Chips":
        """The same chips, labelled by position in another list of classes, matched by name."""
        positions = np.zeros(len(self.classes), np.int32)
        for label in np.unique(self.labels):
            positions[label] = find_class(self.classes[label], classes)
        return replace(self, labels=positions[self.labels], classes=tuple(classes))


def hold_out(chips: Chips, share: float = 0.15) -> tuple[Chips, Chips]:
    """Carve `share` of each class out for validation, and return (rest, validation).

    Consecutive chips are a few degrees of azimuth apart and look alike, so the carve takes
    evenly spaced blocks, not random chips. A class of two or more chips is in both parts.
    """
    if not 0 < share < 1:
        raise InputError(f"The share held out must be between 0 and 1, such as 0.15; got {share}.")
    held = np.zeros(len(chips), bool)
    for label in np.unique(chips.labels):
        rows = np.flatnonzero(chips.labels == label)
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        for block, stretch in enumerate(np.array_split(rows, HELD_OUT_BLOCKS)):
            size = len(range(block, count, HELD_OUT_BLOCKS))
            start = (len(stretch) - size) // 2
            held[stretch[start : start + size]] = True
    return chips.take(~held), chips.take(held)
