"""Turning stored values into pixels: their scale and their channels."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fbua_jax.data import phoenix
from fbua_jax.data.decoding import decode
from fbua_jax.data.raster import Raster
from fbua_jax.errors import InputError, require
from fbua_jax.settings import MAX_CHANNELS

# [h, w, c]: 8-bit levels, or float32 in [0, 1].
type Pixels = NDArray[np.uint8] | NDArray[np.float32]
# A grey plane in [0, 1], and a remark on how it was converted: empty for plain 8-bit grey.
Decoded = tuple[NDArray[np.float32], str]

COLOUR_TOLERANCE = 8  # grey levels between channels that compression can explain


def check_scale(scale: float | None) -> None:
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(f"--scale is the magnitude shown as white, so above 0; got {scale:g}.")


def read_pixels(file: Path, scale: float | None) -> Decoded:
    """Read a file as one grey plane."""
    return _grey_plane(decode(file), scale)


def to_pixels(values: NDArray, origin: object, scale: float | None) -> Decoded:
    """Convert [h, w] or [h, w, bands], of any depth, to one grey plane."""
    return _grey_plane(Raster(values, origin), scale)


def _grey_plane(raster: Raster, scale: float | None) -> Decoded:
    pixels, scaling = scaled(raster, scale)
    pixels, conversion = with_channels(pixels, 1, raster)
    return as_float(pixels[..., 0]), conversion or raster.remark or scaling


def as_float(pixels: NDArray) -> NDArray[np.float32]:
    return pixels / np.float32(white_of(pixels)) if pixels.dtype.kind == "u" else pixels


def white_of(pixels: NDArray) -> int:
    """The value of white among levels of 8 or 16 bits, or among floats."""
    return int(np.iinfo(pixels.dtype).max) if pixels.dtype.kind == "u" else 1


def compact(pixels: NDArray) -> Pixels:
    """Return 8-bit levels if they hold these pixels exactly, and otherwise the pixels."""
    if pixels.dtype.kind == "u":
        return pixels
    levels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    return levels if np.array_equal(as_float(levels), pixels) else pixels


def scaled(raster: Raster, scale: float | None) -> tuple[Pixels, str]:
    """Bring stored values to the pixel range, and remark on how."""
    values, origin = np.atleast_3d(raster.values), raster.origin
    if not values.size or values.dtype.kind not in "uifc":
        raise InputError(f"{origin} holds no numbers.")
    if values.dtype == np.uint8:
        return values, "are 8-bit, so --scale does not apply to them" if scale else ""

    values = np.abs(values) if values.dtype.kind == "c" else values
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and high < np.inf):  # NaN fails both
        raise InputError(
            f"{origin} holds values from {low:g} to {high:g}; magnitudes must be finite and not "
            "negative. Fill any gaps, convert decibels to magnitudes, and leave any normalisation "
            "to the model, or to --mean and --std."
        )
    if scale:
        white, remark = scale, f"are scaled with white at {scale:g}"
        remark += " and saturate above it" if high > scale else ""
    elif raster.raw:
        white = phoenix.white_level(values)
        remark = "are raw and scaled one by one, like the public JPEGs; --scale sets one white"
    else:
        if values.dtype.kind != "f" and values.itemsize == 8:
            raise InputError(
                f"{origin} holds 64-bit integers, whose white is unknown. "
                "Pass it, as in --scale 255."
            )
        white = raster.white or (1 if values.dtype.kind == "f" else 65535)
        remark = f"are scaled with white at {white}; --scale sets another" * (raster.white != 1)
        if high > white:
            raise InputError(
                f"{origin} holds values up to {high:g}, outside [0, {white}]. Pass --scale with "
                f"the magnitude that stands for white, such as --scale {max(high, 255):g}."
            )
    if white != 1 or high > 1:
        values = np.minimum(values / np.float64(white), 1)
    return values.astype(np.float32, copy=False), remark


def count_channels(pixels: Pixels, raster: Raster) -> int:
    """Count an image's bands, taking an RGB copy of grey for one, and a plain alpha for none."""
    if raster.alpha and _is_mask(pixels[..., -1]):
        pixels = pixels[..., :-1]
    bands = pixels.shape[2]
    if bands > MAX_CHANNELS:
        raise InputError(f"{raster.origin} has {bands} channels; the limit is {MAX_CHANNELS}.")
    return 1 if bands == 3 and _is_grey(pixels, raster.lossy) else bands


def _is_mask(band: Pixels) -> bool:
    """Whether a band has one level, apart from where it is clear."""
    return bool(((band == 0) | (band == band.max())).all() and band.any())


def _is_grey(pixels: Pixels, lossy: bool) -> bool:
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    return np.ptp(planes, axis=0).max() <= COLOUR_TOLERANCE * (lossy and pixels.dtype == np.uint8)


def with_channels(pixels: Pixels, channels: int, raster: Raster) -> tuple[Pixels, str]:
    """Convert between grey and colour, and remark if colour was lost. Other bands never convert."""
    bands = pixels.shape[2]
    if bands == channels:
        return pixels, ""
    if raster.alpha and _is_mask(pixels[..., -1]):
        return with_channels(pixels[..., :-1], channels, raster._replace(alpha=False))
    if (bands, channels) == (1, 3):
        return pixels.repeat(3, 2), "are grey and were repeated in three channels"
    if channels == 1 and bands == 3 and (levels := compact(pixels)).dtype == np.uint8:
        remark = "" if _is_grey(levels, lossy=True) else "are in colour and were read as luminance"
        return np.asarray(Image.fromarray(levels).convert("L"))[..., None], remark
    require(
        channels == 1 and _is_grey(pixels, lossy=False),
        f"{raster.origin} has {show_channels(bands)}, but the images must have {channels}. Only "
        "grey and 8-bit colour convert into each other. Save the images with the bands needed.",
    )
    return pixels[..., :1], ""


def show_channels(count: int) -> str:
    return f"{count} channel{'s' * (count != 1)}"
