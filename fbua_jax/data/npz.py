"""Chips in an `.npz` file, read a block at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fbua_jax.data import arrays
from fbua_jax.data.files import MAX_FILES, abridged
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.listing import Listing, Split, listed, text
from fbua_jax.data.loading import Rasters
from fbua_jax.data.raster import Raster
from fbua_jax.data.streaming import block_rows
from fbua_jax.errors import InputError, require, require_known

MAX_WHOLE_BYTES = 2**32  # of an array that cannot be read in blocks
_LAYOUTS = {"NHWC": False, "NCHW": True}  # whether the channels come first
_EXPECTED = (
    "Expected arrays such as train_images and train_labels, x_test and y_test, or images and "
    "labels, and if you like, classes."
)


def list_npz(file: Path, asked: Sequence[str] | None) -> Listing:
    """Read the labels, and the shapes of the images."""
    with _opened(file) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        stated = next((members.pop(k) for k in ("classes", "class_names") if k in members), None)
        names = stated and arrays.class_names(_whole(archive, stated).ravel().tolist(), str(file))
        first = None
        if "layout" in members:
            layout = text(_whole(archive, members.pop("layout")).item())
            require_known("layout", layout, _LAYOUTS)
            first = _LAYOUTS[layout]
        labels, rasters = {}, {}
        for split, roles in _take_pairs(file, members).items():
            origin = f"{file}, split {split}"
            with archive.open(roles["images"]) as stream:
                count, *shape = _header(stream)[0]
            require(count <= MAX_FILES, f"{origin} has over {MAX_FILES:,} images, the limit.")
            axis = arrays.channel_axis(tuple(shape), origin, first)
            labels[split] = arrays.flat_labels(_whole(archive, roles["labels"]), count, origin)
            rasters[split] = Rasters(count, partial(_rasters, file, roles["images"], split, axis))
    numbered = all(values.dtype != object for values in labels.values())
    if not names and numbered and asked and not all(map(str.isdecimal, asked)):
        names = list(asked)
    classes, labels = arrays.number_classes(labels, dict.fromkeys(labels, names or None), str(file))
    splits = {
        split: Split([f"{split}/{i}" for i in range(len(values))], values, rasters[split])
        for split, values in labels.items()
    }
    notes = [f"Left out the arrays {abridged(members)}."] if members else []
    return listed(file.stem, splits, classes, asked, notes)


def _take_pairs(file: Path, members: dict[str, str]) -> dict[str, dict[str, str]]:
    """Remove each split's images and labels from `members`, and return them."""
    found: dict[str, dict[str, str]] = {}
    for key in list(members):
        words = re.split(r"[\W_]+", key.casefold())
        roles = [arrays.ROLES[word] for word in words if word in arrays.ROLES]
        rest = "".join(word for word in words if word not in arrays.ROLES)
        if len(roles) == 1 and (split := split_named(rest) if rest else "all"):
            pair = found.setdefault(split, {})
            require(roles[0] not in pair, f"{file} holds two arrays of {split} {roles[0]}.")
            pair[roles[0]] = members.pop(key)
    require(
        found
        and all(len(pair) == 2 for pair in found.values())
        and ("all" not in found or len(found) == 1),
        f"{file} does not hold images and labels for each split. {_EXPECTED}",
    )
    return found


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {file} as arrays with no pickles: {error}.") from error


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an array's shape, whether it is in Fortran order, and its type."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
    if header[2].hasobject:
        raise ValueError("it holds Python objects")
    return header


def _whole(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    if archive.getinfo(member).file_size > MAX_WHOLE_BYTES:
        raise ValueError(
            f"{member} is over {MAX_WHOLE_BYTES // 2**30} GiB, the limit for labels and for "
            "images in Fortran order"
        )
    with archive.open(member) as stream:
        return npy.read_array(stream, allow_pickle=False)


def _rasters(file: Path, member: str, split: str, axis: int) -> Iterator[Raster]:
    with _opened(file) as archive, archive.open(member) as stream:
        shape, is_fortran, dtype = _header(stream)
        whole = _whole(archive, member) if is_fortran else None
        for rows in block_rows(shape):
            if whole is None:
                part = rows.stop - rows.start, *shape[1:]
                content = stream.read(math.prod(part) * dtype.itemsize)
                block = np.frombuffer(content, dtype).reshape(part)
            else:
                block = whole[rows]
            for row, image in enumerate(block, rows.start):
                yield Raster(arrays.channels_last(image, axis), f"{split}/{row} of {file.stem}")
