"""Reading a folder of chips into a `Dataset`."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.arrays import list_arrays
from fbua_jax.data.chips import Chips
from fbua_jax.data.dataset import MAX_BYTES, Dataset, assemble
from fbua_jax.data.files import root_of
from fbua_jax.data.layout import survey
from fbua_jax.data.listing import Listing
from fbua_jax.data.pixels import check_scale
from fbua_jax.data.prepared import PREFIX, list_prepared
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Condition


def read(
    path: str | os.PathLike[str],
    *,
    crop: int = 88,
    margin: int = 0,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
    condition: Condition = "standard",
) -> Dataset[Chips]:
    """Read class folders, a tree of MSTAR's releases or of SAMPLE, an `.npz` file or `tfds:NAME`.

    Args:
        path: Where the chips are.
        crop: The side of the centre crop. Chips are never resized: in MSTAR their size depends
            on the class, so resizing would leak the label.
        margin: Further pixels on every side, as room for random crops. Where a chip ends too
            soon, it is reflected.
        scale: The raw magnitude that maps to white; brighter pixels saturate. By default 65535
            for 16-bit files, 1 for floats, and for Phoenix files a level set chip by chip.
        classes: The classes to read, in order. By default all of them, sorted by name.
        condition: Which chips of MSTAR's releases are the test split.
    """
    if crop < 1 or margin < 0:
        raise InputError(
            f"--crop must be 1 or more and the margin 0 or more; got {crop}, {margin}."
        )
    check_scale(scale)
    layout = _find(path, classes, condition)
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
        for image, entry in zip(images, rows, strict=True):
            pixels, remark = entry.read(scale)
            image[..., 0] = centre_of(pixels, crop, margin, entry.origin)
            remarks[remark] += 1
        labels = np.array([entry.label for entry in rows], np.int32)
        splits[split] = Chips(images, labels, tuple(entry.id for entry in rows), layout.classes)

    centre = slice(margin, margin + crop)

    def contents(chips: Chips) -> list[bytes]:
        return [hashlib.sha256(image[centre, centre].tobytes()).digest() for image in chips.images]

    return assemble(layout.name, splits, layout.notes, remarks, contents)


def _find(
    path: str | os.PathLike[str], classes: Sequence[str] | None, condition: Condition
) -> Listing:
    root, is_prepared = root_of(path), str(path).startswith(PREFIX)
    if not is_prepared and (root.is_dir() or root.suffix.lower() != ".npz"):
        return survey(root, classes, condition)
    require(condition == "standard", "--condition applies to the trees of MSTAR's releases.")
    return list_prepared(str(path), classes) if is_prepared else list_arrays(root, classes)


def centre_of(pixels: NDArray, crop: int, margin: int, file: str) -> NDArray[np.float32]:
    """The centre crop and its margin, reflected where the chip ends too soon."""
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
