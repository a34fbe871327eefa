"""Images too many for memory, kept in a temporary file and read a block at a time."""

import copy
import math
import os
import shutil
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fbua_jax.data.fitting import centre
from fbua_jax.data.pixels import Pixels, as_float, compact
from fbua_jax.errors import InputError

MAX_RESIDENT_BYTES = 2**30  # of one array of images, at 4 bytes a value
BLOCK_BYTES = 2**23

type ImageArray = NDArray[np.float32] | StreamedImages


def _temporary_folder() -> str:
    """Many systems keep /tmp in memory, but /var/tmp on disk."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if on_disk else tempfile.gettempdir()


class Spill:
    """Collects an unknown number of float32 images in a nameless file."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._file = tempfile.TemporaryFile(dir=_temporary_folder())  # noqa: SIM115

    def add(self, images: NDArray) -> None:
        self._file.write(images.astype(np.float32).tobytes())

    def mapped(self) -> NDArray[np.float32]:
        """End the collection, and give all of it as a memory map."""
        with self._file as file:
            if not file.tell():
                return np.empty((0, *self._shape), np.float32)
            return np.memmap(file, np.float32, "r").reshape(-1, *self._shape)


def mapped_bytes(arrays: Iterable[NDArray]) -> NDArray[np.uint8]:
    """The content of the arrays, one after another, as a memory map of a nameless file."""
    with tempfile.TemporaryFile(dir=_temporary_folder()) as file:
        for each in arrays:
            each.tofile(file)
        return np.memmap(file, np.uint8, "r")


class _Spool:
    """A nameless file of equally shaped images, each in 8 bits where that loses nothing."""

    def __init__(self, images: Iterable[Pixels], shape: tuple[int, ...], count: int) -> None:
        self.shape, self._offsets, self._lock = shape, array("q", [0]), threading.Lock()
        folder = _temporary_folder()
        advice = "Make room, or set TMPDIR to a folder on a larger disk."
        if (least := count * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{count:,} chips need at least {least / 2**30:,.1f} GiB in {folder}, where "
                f"{free / 2**30:,.1f} GiB are free. {advice}"
            )
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for image in images:
            record = compact(image).tobytes()
            self._offsets.append(self._offsets[-1] + len(record))
            try:
                while record:
                    record = record[self._file.write(record) :]
            except OSError as error:
                raise InputError(f"Cannot keep the chips in {folder}: {error}. {advice}") from error

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> NDArray:
        start, end = self._offsets[row : row + 2]
        # Not a memory map, whose pages would count as resident.
        with self._lock:
            self._file.seek(start)
            record = self._file.read(end - start)
        dtype = np.uint8 if len(record) == math.prod(self.shape) else np.float32
        return np.frombuffer(record, dtype).reshape(self.shape)


class StreamedImages:
    """Images [n, h, w, c] on disk. Indexing reads those asked for into a float32 array."""

    ndim = 4
    dtype = np.dtype(np.float32)

    def __init__(self, spool: _Spool) -> None:
        self._spool, self._rows = spool, np.arange(len(spool))
        self._window = tuple(range(side) for side in spool.shape[:2])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), *map(len, self._window), self._spool.shape[2]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        index, *within = index if isinstance(index, tuple) else (index,)
        if index is ... or index is None:
            raise IndexError("Streamed images are indexed by chip first, as in images[:100, ...].")
        rows = np.asarray(self._rows[index])
        window = tuple(slice(side.start, side.stop) for side in self._window)
        block = np.empty((*rows.shape, *self.shape[1:]), np.float32)
        for image, row in zip(block.reshape(-1, *self.shape[1:]), rows.flat, strict=True):
            image[...] = as_float(self._spool[row][window])
        return block[*[slice(None)] * rows.ndim, *within]

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return chain.from_iterable(blocks(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """Read every image into memory."""
        return np.asarray(self[:], dtype)

    def take(self, rows: NDArray[np.integer]) -> Self:
        """Select images without reading them."""
        view = copy.copy(self)
        view._rows = self._rows[rows]
        return view

    def cropped(self, size: tuple[int, int]) -> Self:
        """Select the centre of each image without reading it."""
        view = copy.copy(self)
        parts = centre(self.shape[1:], size)
        view._window = tuple(side[part] for side, part in zip(self._window, parts, strict=True))
        return view


def fits_memory(shape: Iterable[int]) -> bool:
    return 4 * math.prod(shape) <= MAX_RESIDENT_BYTES


def block_rows(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slice the first axis of an array of this shape into blocks of a few megabytes."""
    step = max(BLOCK_BYTES // max(4 * math.prod(shape[1:]), 1), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def blocks(images: ImageArray) -> Iterator[NDArray[np.float32]]:
    return (images[rows] for rows in block_rows(images.shape))


def collect(images: Iterator[Pixels], count: int) -> ImageArray:
    """Stack `count` images of one shape, at least one, in memory if they fit and else on disk."""
    first = next(images)
    images = chain([first], images)
    if not fits_memory((count, *first.shape)):
        return StreamedImages(_Spool(images, first.shape, count))
    stack = np.empty((count, *first.shape), np.float32)
    for row, image in zip(stack, images, strict=True):
        row[...] = as_float(image)
    return stack
