"""Reading a folder of chips into a `Dataset`."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.chips import Chips, Dataset
from fbua_jax.data.layout import survey
from fbua_jax.data.pixels import read_pixels
from fbua_jax.errors import InputError

MAX_BYTES = 16 * 2**30


def read(
    path: str | os.PathLike[str],
    *,
    crop: int = 88,
    margin: int = 0,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
) -> Dataset:
    """Read class folders or a tree of MSTAR's public releases.

    Args:
        path: The folder.
        crop: The side of the centre crop. Chips are never resized: in MSTAR their size depends
            on the class, so resizing would leak the label.
        margin: Further pixels on every side, as room for random crops. Where a chip ends too
            soon, it is reflected.
        scale: The raw magnitude that maps to white; brighter pixels saturate. By default 65535
            for 16-bit files, 1 for floats, and for Phoenix files a level set chip by chip.
        classes: The classes to read, in order. By default all of them, sorted by name.
    """
    if crop < 1 or margin < 0:
        raise InputError(
            f"--crop must be 1 or more and the margin 0 or more; got {crop}, {margin}."
        )
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(f"--scale is the magnitude shown as white, so above 0; got {scale:g}.")
    root = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on "~typo")
    layout = survey(root, classes)
    side = crop + 2 * margin
    count = sum(map(len, layout.splits.values()))
    if (size := 4 * count * side**2) > MAX_BYTES:
        raise InputError(
            f"{count:,} chips of {side} px need {size / 2**30:,.0f} GiB; the limit is "
            f"{MAX_BYTES // 2**30}. Use a smaller --crop or fewer chips."
        )

    splits = {}
    remarks: Counter[str] = Counter()
    for split, rows in layout.splits.items():
        images = np.empty((len(rows), side, side, 1), np.float32)
        for image, (file, _) in zip(images, rows, strict=True):
            pixels, remark = read_pixels(root / file, scale)
            image[..., 0] = _centre(pixels, crop, margin, root / file)
            remarks[remark] += 1
        labels = np.array([label for _, label in rows], np.int32)
        splits[split] = Chips(images, labels, tuple(str(file) for file, _ in rows), layout.classes)

    notes = [*layout.notes]
    notes += [f"{n:,} of {count:,} chips {remark}." for remark, n in remarks.items() if remark]
    if duplicates := _duplicates(splits, slice(margin, margin + crop)):
        notes.append(
            f"Duplicates across splits: {len(duplicates):,}, such as {' = '.join(duplicates[0])}. "
            "They are kept, and flatter any score on the held-out split."
        )
    return Dataset(root.resolve().name, layout.classes, splits, tuple(notes), duplicates)


def _centre(pixels: NDArray[np.float32], crop: int, margin: int, file: Path) -> NDArray[np.float32]:
    height, width = pixels.shape
    if min(height, width) < crop:
        raise InputError(
            f"{file} is {width} × {height} px, smaller than the {crop} px crop, and chips are "
            f"never resized. Pass --crop {min(height, width)} or less, or remove the file."
        )
    if min(height, width) < crop + 2 * margin:
        pixels = np.pad(pixels, margin, mode="reflect")
    side = crop + 2 * margin
    top, left = ((length - side) // 2 for length in pixels.shape)
    return pixels[top : top + side, left : left + side]


def _duplicates(splits: dict[str, Chips], centre: slice) -> tuple[tuple[str, str], ...]:
    """Chips whose crop is also in an earlier split. Pixels are compared, so formats may differ."""
    earlier: dict[bytes, str] = {}
    pairs = []
    for chips in splits.values():
        crops = [hashlib.sha256(image[centre, centre].tobytes()).digest() for image in chips.images]
        named = list(zip(crops, chips.ids, strict=True))
        pairs += [(earlier[crop], name) for crop, name in named if crop in earlier]
        earlier = dict(named) | earlier
    return tuple(pairs)
