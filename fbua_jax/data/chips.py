"""Labelled chips."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fbua_jax.data.fitting import centre
from fbua_jax.data.names import find_class
from fbua_jax.data.streaming import ImageArray, StreamedImages, blocks, fits_memory
from fbua_jax.errors import InputError, require_pixels
from fbua_jax.settings import Size, show_size, sides

# One long block would hide a whole sector of azimuth from training.
HELD_OUT_BLOCKS = 3


@dataclass(frozen=True, eq=False)
class Chips:
    """Images of one shape with their labels. Two are equal when their content is."""

    images: ImageArray
    """[n, height, width, channels], float32 in [0, 1]. Above 1 GiB they may be streamed from disk,
    so index them by chip. Do not change them in place: their hashes are cached."""
    labels: NDArray[np.int32]
    """[n], positions in `classes`."""
    ids: tuple[str, ...]
    """Each chip's path from the root of its data set."""
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        images = self.images
        if not isinstance(images, StreamedImages) or fits_memory(images.shape):
            images = np.ascontiguousarray(images, np.float32)
        labels = np.ascontiguousarray(self.labels, np.int32)
        n = len(self.ids)
        if images.ndim != 4 or len(images) != n or 0 in images.shape[1:] or labels.shape != (n,):
            raise InputError(
                f"{n} ids need images of shape [{n}, height, width, channels] and {n} labels; "
                f"got shapes {list(images.shape)} and {list(labels.shape)}."
            )
        if n and isinstance(images, np.ndarray):  # streamed ones were checked as they were read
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
        for block in blocks(self.images):
            content.update(block.data)
        return content.hexdigest()

    def contents(self) -> list[bytes]:
        """Hash each chip's pixels, so that copies can be found whatever their ids and labels."""
        return list(self._contents)

    @cached_property
    def _contents(self) -> tuple[bytes, ...]:
        shape = repr(self.images.shape[1:]).encode()
        return tuple(hashlib.sha256(shape + image.tobytes()).digest() for image in self.images)

    def brightness(self) -> tuple[NDArray, NDArray]:
        """Return each chip's label and mean."""
        means = [block.mean(axis=(1, 2, 3)) for block in blocks(self.images)]
        return self.labels, np.concatenate([np.zeros(0, np.float32), *means])

    def take(self, indices: ArrayLike | slice) -> Chips:
        """Pick chips by positions, a mask or a slice."""
        if isinstance(indices, slice):
            rows = np.arange(*indices.indices(len(self)))
        else:
            picked = np.asarray(indices)
            rows = np.arange(len(self))[picked if picked.size else []]
        images = self.images
        images = images.take(rows) if isinstance(images, StreamedImages) else images[rows]
        ids = tuple(self.ids[row] for row in rows.tolist())
        return Chips(images, self.labels[rows], ids, self.classes)

    def cropped(self, size: Size) -> Chips:
        """Keep the centre of each chip: a side, or a height and a width."""
        images, (height, width) = self.images, sides(size)
        present = images.shape[1], images.shape[2]
        if not (0 < height <= present[0] and 0 < width <= present[1]):
            raise InputError(f"Cannot crop {show_size(present)} px chips to {show_size(size)} px.")
        if (height, width) == present:
            return self
        if isinstance(images, StreamedImages):
            return replace(self, images=images.cropped((height, width)))
        return replace(self, images=images[:, *centre(present, (height, width))])

    def relabelled(self, classes: Sequence[str]) -> Chips:
        """Label the same chips by position in another list of classes, matched by name."""
        positions = np.zeros(len(self.classes), np.int32)
        for label in np.unique(self.labels):
            positions[label] = find_class(self.classes[label], classes)
        return replace(self, labels=positions[self.labels], classes=tuple(classes))


def hold_out(chips: Chips, share: float = 0.15) -> tuple[Chips, Chips]:
    """Carve `share` of each class out for validation, and return (rest, validation).

    Consecutive chips are a few degrees of azimuth apart and look alike, so the carve takes
    evenly spaced blocks, not random chips. Copies of an image all go where the first one does.
    A class of two or more chips, none of them copied, is in both parts.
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
    first_row: dict[bytes, int] = {}
    originals = np.array([first_row.setdefault(c, i) for i, c in enumerate(chips.contents())], int)
    held = held[originals]
    # Copies must not carry a whole class out of training.
    untrained = ~np.isin(chips.labels, chips.labels[~held])
    held &= ~np.isin(originals, originals[untrained])
    return chips.take(~held), chips.take(held)
