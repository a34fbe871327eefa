"""Decoding one image file, at its own depth and with all its bands."""

import math
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fbua_jax.data import phoenix
from fbua_jax.data.files import is_phoenix
from fbua_jax.data.raster import MAX_PIXELS, Raster, check_size, has_channels_first, too_large
from fbua_jax.errors import InputError, require
from fbua_jax.settings import MAX_CHANNELS

_TIFF_MARKS = b"II", b"MM"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations
_ALPHAS = 1, 2  # TIFF's extra samples


def decode(file: Path, most: int = MAX_PIXELS) -> Raster:
    """Decode a JPEG, PNG, TIFF, BMP, PGM or Phoenix file. A TIFF may have `most` pixels."""
    if is_phoenix(file):
        header = phoenix.read_header(file)
        check_size(file, *header.shape)
        return Raster(phoenix.read_magnitudes(file, header), file, raw=True)
    try:
        # The warnings are about metadata, or about sizes that `check_size` refuses.
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
            is_tiff = stream.peek(2).startswith(_TIFF_MARKS)
            return _decode_tiff(stream, file, most) if is_tiff else _decode_picture(stream, file)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large(file) from error
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        unknown = isinstance(error, Image.UnidentifiedImageError)
        raise InputError(
            f"Cannot read {file} as an image: {'its format is unknown' if unknown else error}. "
            "Replace or remove the file."
        ) from error


def _decode_picture(stream: BinaryIO, file: Path) -> Raster:
    with Image.open(stream, formats=("JPEG", "PNG", "TIFF", "BMP", "PPM")) as image:
        check_size(file, image.height, image.width)
        codec, _, _, arguments = image.tile[0]
        if image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(arguments):
            return _decode_deep_png(image, file)
        peak: Any = arguments[-1] if codec.startswith("ppm") and image.mode != "1" else 0  # type: ignore[index]
        require(
            peak < 256 or image.mode == "I",
            f"{file} has several 16-bit channels. Save it as TIFF or PNG.",
        )
        ImageOps.exif_transpose(image, in_place=True)
        is_grey = image.mode in ("L", "F") or image.mode.startswith("I")
        values = np.asarray(image if is_grey else image.convert("RGB"))
        if peak > 255:  # Pillow stretches a 12-bit PGM to 16 bits, but --scale is in its own units
            return Raster(np.rint(values * (peak / 65535)).astype(np.uint16), file, white=peak)
        return Raster(values, file, lossy=image.format in ("JPEG", "MPO", "TIFF"))


def _decode_deep_png(image: Image.Image, file: Path) -> Raster:
    """Decode 16-bit colour, whose low byte Pillow would drop."""
    import imagecodecs

    values = imagecodecs.png_decode(file.read_bytes())
    values = values[..., : 3 if values.shape[2] > 2 else 1]
    return Raster(upright(values, image.getexif().get(ExifTags.Base.Orientation, 1)), file)


def _decode_tiff(stream: BinaryIO, file: Path, most: int) -> Raster:
    import tifffile

    with tifffile.TiffFile(stream) as tiff:
        if not tiff.pages:
            raise ValueError("it ends before its first page")
        page = tiff.pages.first
        if page.photometric > _RGB or page.bitspersample < 8:  # palettes, inks and the like
            return _decode_picture(stream, file)
        check_size(file, page.imagelength, page.imagewidth, most)
        # Arrays saved by tifffile, ImageJ or as OME have a page for each band, or for each row.
        is_stack = len(tiff.pages) > 1 and (tiff.is_shaped or tiff.is_imagej or tiff.is_ome)
        source: Any = tiff.series[0] if is_stack else page
        shape = source.shape
        first = len(shape) == 3 and (
            has_channels_first(shape) if "S" not in source.axes else source.axes[0] == "S"
        )
        bands = math.prod(shape[:1] if first else shape[2:])
        require(
            len(shape) <= 3 and bands <= MAX_CHANNELS,
            f"{file} holds an array of shape {list(shape)}. An image has a height, a width and "
            f"up to {MAX_CHANNELS} bands; save each image as its own file.",
        )
        check_size(file, math.prod(shape) // bands, 1, most)
        values = source.asarray()
        values = np.moveaxis(values, 0, 2) if first else values
        if page.photometric == _WHITE_IS_ZERO:
            require(
                values.dtype.kind == "u",
                f"{file} has white as zero, but no largest value. Save it with black as zero.",
            )
            values = (2**page.bitspersample - 1) - values
        has_more = not is_stack and any(not other.aspage().subfiletype for other in tiff.pages[1:2])
        return Raster(
            upright(values, page.tags.valueof("Orientation", 1)),
            file,
            lossy=page.compression == tifffile.COMPRESSION.JPEG,
            alpha=bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS and not is_stack,
            remark="have several pages, of which the first was read" if has_more else "",
        )


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
