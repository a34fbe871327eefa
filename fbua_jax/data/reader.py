"""Reading a folder of chips into a `Dataset`."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.chips import Chips
from fbua_jax.data.dataset import MAX_BYTES, Dataset, assemble
from fbua_jax.data.files import root_of
from fbua_jax.data.layout import survey
from fbua_jax.data.pixels import check_scale, read_pixels
from fbua_jax.errors import InputError


def read(
    path: str | os.PathLike[str],
    *,
    crop: int = 88,
    margin: int = 0,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
) -> Dataset[Chips]:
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
    check_scale(scale)
    root = root_of(path)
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

    centre = slice(margin, margin + crop)

    def contents(chips: Chips) -> list[bytes]:
        return [hashlib.sha256(image[centre, centre].tobytes()).digest() for image in chips.images]

    return assemble(root.resolve().name, splits, layout.notes, remarks, contents)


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
