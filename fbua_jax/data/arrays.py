"""What arrays of images and labels mean, whether in a file or in memory."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.files import abridged
from fbua_jax.data.listing import text
from fbua_jax.data.raster import check_size, has_channels_first
from fbua_jax.errors import require
from fbua_jax.settings import MAX_CHANNELS

MAX_CLASSES = 100_000
ROLES = dict.fromkeys(("x", "image", "images", "img", "data"), "images")
ROLES |= dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels")


def channel_axis(shape: tuple[int, ...], origin: str, first: bool | None = None) -> int:
    """Check the shape of one image, and return the axis of its channels: 0, or 2 even if absent.

    Unless `first` says so, the channels are the shorter of the outer axes.
    """
    first = len(shape) == 3 and (has_channels_first(shape) if first is None else first)
    height, width, channels = (*shape[1:], shape[0]) if first else (*shape, 1, 1, 1)[:3]
    require(
        len(shape) in (2, 3) and min(shape) > 0 and channels <= MAX_CHANNELS,
        f"{origin}: an image must be [height, width], with up to {MAX_CHANNELS} channels before or "
        f"after, if any; got {list(shape)}.",
    )
    check_size(origin, height, width)
    return 0 if first else 2


def channels_last(image: NDArray, axis: int) -> NDArray:
    return image.transpose(1, 2, 0) if axis == 0 else image


def class_names(values: Any, origin: str) -> list[str]:
    """Convert names to text, and refuse one that is missing."""
    values = list(values)
    names = list(map(text, values))
    for value, name in zip(values, names, strict=True):
        require(
            value is not None and value == value and not re.fullmatch(r"\s*(null)?\s*", name, re.I),
            f"{origin} has a class with no name: {value!r}. Name it, or remove its images.",
        )
    return names


def flat_labels(labels: NDArray, count: int, origin: str) -> NDArray:
    """Convert `count` labels, which may be one-hot rows, to whole numbers or to names."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        require(
            np.allclose(labels.sum(1), 1), f"{origin}: rows of labels must be one-hot, or numbers."
        )
        labels = labels.argmax(1)
    require(
        labels.size == count,
        f"{origin}: n images need n labels; got {count:,} images and labels {list(labels.shape)}.",
    )
    labels = labels.ravel()
    if labels.dtype.kind not in "biuf" and not all(isinstance(v, int) for v in labels.tolist()):
        values = labels.tolist()
        distinct = list(dict.fromkeys(values))
        name_of = dict(zip(distinct, class_names(distinct, origin), strict=True))
        return np.array([name_of[value] for value in values], object)
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    wrong = labels[(whole != labels) | (whole < 0)]
    require(
        not len(wrong), f"{origin}: labels must be whole numbers from 0; got {abridged(wrong, 3)}."
    )
    return whole


def number_classes(
    labels: Mapping[str, NDArray], names: Mapping[str, Sequence[str] | None], origin: str
) -> tuple[list[str], dict[str, NDArray[np.int32]]]:
    """Find the classes of each split's `flat_labels`, and return them and positions in them.

    Where a split has `names`, numbers are positions in those. Otherwise each label is its own name.
    """
    named: dict[str, list[str]] = {}
    for split, values in labels.items():
        known = names[split]
        if known and values.dtype != object:
            require(
                values.max(initial=0) < len(known),
                f"{origin}: the {split} labels must be positions in the classes, 0 to "
                f"{len(known) - 1} ({abridged(known)}); got {values.max(initial=0)}.",
            )
            values = np.array(known, object)[values]
        named[split] = list(map(str, values.tolist()))
        strays = sorted({*named[split]} - {*known}) if known else []
        require(not strays, f"{origin}: the labels {abridged(strays)} are not among the classes.")
    stated = sorted(filter(None, names.values()), key=len, reverse=True)
    for known in stated:
        require(len({*known}) == len(known), f"{origin} names a class twice: {abridged(known)}.")
    used = {name for split in named.values() for name in split}
    rest = sorted(used, key=int) if all(map(str.isdecimal, used)) else sorted(used)
    classes = list(dict.fromkeys(name for known in [*stated, rest] for name in known))
    require(len(classes) <= MAX_CLASSES, f"{origin} has over {MAX_CLASSES:,} classes, the limit.")
    label_of = {name: label for label, name in enumerate(classes)}
    return classes, {s: np.array([label_of[n] for n in named[s]], np.int32) for s in named}
