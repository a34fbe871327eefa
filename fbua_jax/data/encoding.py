"""Chips as lossless files that `read` gives back exactly."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from fbua_jax.data.chips import Chips
from fbua_jax.data.files import is_image, is_phoenix
from fbua_jax.data.pixels import as_float, compact
from fbua_jax.data.streaming import blocks
from fbua_jax.errors import require

MAX_STEM = 60  # characters, which fit a file name at 4 bytes each


def class_folder(name: str) -> str:
    """Check that a class's name can be that of a folder which `read` sees."""
    require(
        name and not name.startswith(".") and not re.search(r"[/\\\0]", name),
        f"Class '{name}' cannot be a visible folder's name. Rename it.",
    )
    return name


def encode_chips(chips: Chips, scale: float | None = None) -> Iterator[tuple[str, bytes]]:
    """Yield each chip's path, `test/<class>/<name>`, and its file's content, in order.

    A chip of 8-bit levels in 1 or 3 channels becomes a PNG, and any other a float32 TIFF, in
    which white is `scale`.
    """
    taken: set[str] = set()
    for row, (image, label) in enumerate(zip(chips.images, chips.labels, strict=True)):
        path = f"test/{class_folder(chips.classes[label])}/{file_stem(chips.ids[row])}"
        path += f"~{row}" * (path.casefold() in taken)  # no stem holds a tilde
        taken.add(path.casefold())
        suffix, content = encode_image(image, scale or 1)
        yield path + suffix, content


def file_stem(name: str) -> str:
    """A safe name for an image's file, from its id."""
    file = PurePosixPath(name)
    stem = file.stem if is_image(file) or is_phoenix(file) else file.name
    return re.sub(r"[^\w.-]", "_", stem)[-MAX_STEM:].lstrip(".") or "chip"


def encode_image(image: np.ndarray, scale: float) -> tuple[str, bytes]:
    """The suffix and content of a lossless file of an image [h, w, c]."""
    levels, stream = compact(image), io.BytesIO()
    channels = image.shape[2]
    if levels.dtype == np.uint8 and channels in (1, 3):
        Image.fromarray(levels if channels == 3 else levels[..., 0]).save(stream, "png")
        return ".png", stream.getvalue()
    import tifffile

    image = as_float(image) * np.float32(scale)
    values, planes = (image[..., 0], None) if channels == 1 else (image, "contig")
    tifffile.imwrite(stream, values, photometric="minisblack", planarconfig=planes, metadata=None)
    return ".tif", stream.getvalue()


def write_arrays(chips: Chips, stream: IO[bytes]) -> None:
    """Write the chips, a block at a time, as the test split of an `.npz` file."""
    is_8_bit = all(compact(block).dtype == np.uint8 for block in blocks(chips.images))
    header = {"descr": "|u1" if is_8_bit else "<f4", "fortran_order": False}
    small = {"test_labels": chips.labels, "classes": chips.classes, "layout": "NHWC"}
    with zipfile.ZipFile(stream, "w") as archive:
        with archive.open("test_images.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header | {"shape": chips.images.shape})
            for block in blocks(chips.images):
                member.write((compact(block) if is_8_bit else block).tobytes())
        for key, values in small.items():
            with archive.open(f"{key}.npy", "w") as member:
                npy.write_array(member, np.asarray(values))


def encode_arrays(chips: Chips) -> bytes:
    """Return the content of an `.npz` file whose test split is these chips."""
    stream = io.BytesIO()
    write_arrays(chips, stream)
    return stream.getvalue()
