"""Reading a scene too large for floats: it is converted a strip at a time, to 8 or 16 bits."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin

from fbua_jax.data.decoding import decode, upright
from fbua_jax.data.pixels import as_float, scaled, with_channels
from fbua_jax.data.raster import Raster, too_large
from fbua_jax.errors import InputError

MAX_SCENE_PIXELS = 25_000**2
_STRIP_PIXELS = 2**22
# Unlike `Image.open`, these read the header of an image of any size.
_HEADERS = (
    PngImagePlugin.PngImageFile,
    JpegImagePlugin.JpegImageFile,
    BmpImagePlugin.BmpImageFile,
    PpmImagePlugin.PpmImageFile,
)


def count_pixels(file: Path) -> int:
    """Count an image's pixels from its header. A damaged file is left for the decoder to report."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if header := _header(file):
            return header.width * header.height
        import tifffile

        with tifffile.TiffFile(file) as tiff:
            return tiff.pages.first.imagewidth * tiff.pages.first.imagelength
    return 0


def _header(file: Path) -> Image.Image | None:
    for kind in _HEADERS:
        with suppress(SyntaxError), file.open("rb") as stream:  # Pillow's error for another format
            return kind(stream)
    return None


def read_levels(file: Path, scale: float | None) -> tuple[np.ndarray, str]:
    """Read a file as one grey plane of uint8 or uint16, with a remark on how it was converted."""
    if count_pixels(file) > MAX_SCENE_PIXELS:
        raise too_large(file, MAX_SCENE_PIXELS)
    header = _header(file)
    raster = _decoded(file, header) if header else decode(file, MAX_SCENE_PIXELS)
    values = raster.values[..., :-1] if raster.alpha else raster.values
    levels = np.empty(values.shape[:2], np.uint8 if values.dtype == np.uint8 else np.uint16)
    rows, remarks = max(_STRIP_PIXELS // values.shape[1], 1), {raster.remark}
    for top in range(0, len(values), rows):
        strip = raster._replace(values=values[top : top + rows], alpha=False)
        pixels, scaling = scaled(strip, scale)
        pixels, conversion = with_channels(pixels, 1, strip)
        is_plain = pixels.dtype == levels.dtype
        plane = pixels[..., 0]
        levels[top : top + rows] = plane if is_plain else np.rint(as_float(plane) * 65535)
        remarks |= {scaling, conversion}
    return levels, max(remarks, key=len)


def _decoded(file: Path, header: Image.Image) -> Raster:
    """Pillow refuses so many pixels, and would hold them twice."""
    import imagecodecs

    if header.format not in ("PNG", "JPEG"):
        raise InputError(f"{file} is too large for its format. Save it as TIFF, PNG or JPEG.")
    is_jpeg = header.format == "JPEG"
    try:
        values = (imagecodecs.jpeg_decode if is_jpeg else imagecodecs.png_decode)(file.read_bytes())
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot read {file} as an image: {error}. Replace the file.") from error
    values = upright(values, header.getexif().get(ExifTags.Base.Orientation, 1) if is_jpeg else 1)
    return Raster(values, file, lossy=is_jpeg, alpha=values.shape[2:] in ((2,), (4,)))
