"""One file to one grey array in [0, 1]."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fbua_jax.data import phoenix
from fbua_jax.data.files import is_phoenix
from fbua_jax.errors import InputError, require

# An image in [0, 1], and a remark on how it was converted: empty for plain 8-bit grey.
Decoded = tuple[NDArray[np.float32], str]

MAX_PIXELS = 8192 * 8192
COLOUR_TOLERANCE = 8  # grey levels between channels that compression can explain


def check_scale(scale: float | None) -> None:
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(f"--scale is the magnitude shown as white, so above 0; got {scale:g}.")


def read_pixels(file: Path, scale: float | None) -> Decoded:
    if not is_phoenix(file):
        return to_pixels(_decode(file), file, scale)
    header = phoenix.read_header(file)
    _check_size(file, *header.shape)
    return to_pixels(phoenix.read_magnitudes(file, header), file, scale, raw=True)


def to_pixels(values: NDArray, file: object, scale: float | None, raw: bool = False) -> Decoded:
    """From [h, w], or [h, w, 1 or 3], of any depth. `file` names them in a message."""
    require(values.size and values.dtype.kind in "uifc", f"{file} holds no numbers.")
    values = np.abs(values) if values.dtype.kind == "c" else values
    if values.ndim == 3 and (values.dtype != np.uint8 or values.shape[2] != 3):
        require(
            np.array_equal(values[..., 0], values[..., -1], equal_nan=True),
            f"{file} has channels that differ. Give one grey channel.",
        )
        values = values[..., 0]
    if values.dtype == np.uint8:
        remark = "are 8-bit, so --scale does not apply to them" if scale else ""
        if values.ndim == 3:
            planes = np.ascontiguousarray(values.transpose(2, 0, 1))
            if np.ptp(planes, axis=0).max() > COLOUR_TOLERANCE:
                remark = "are in colour and were read as luminance"
            values = np.asarray(Image.fromarray(values).convert("L"))
        return values / np.float32(255), remark

    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and high < np.inf):  # NaN fails both
        raise InputError(
            f"{file} holds values from {low:g} to {high:g}; magnitudes must be finite and not "
            "negative. Fill any gaps, and convert decibels to magnitudes."
        )
    if scale:
        white, remark = scale, f"are scaled with white at {scale:g}"
        remark += " and saturate above it" if high > scale else ""
    elif raw:
        white = phoenix.white_level(values)
        remark = "are raw and scaled one by one, like the public JPEGs; --scale sets one white"
    else:
        require(
            values.dtype.kind == "f" or values.itemsize < 8,
            f"{file} holds 64-bit integers, whose white is unknown. Pass it, as in --scale 255.",
        )
        white = 1 if values.dtype.kind == "f" else 65535
        remark = f"are scaled with white at {white}; --scale sets another"
        if high > white:
            raise InputError(
                f"{file} holds values up to {high:g}, outside [0, {white}]. Pass --scale with "
                f"the magnitude that stands for white, such as --scale {high:g}."
            )
    return np.minimum(values / np.float64(white), 1).astype(np.float32), remark


def _decode(file: Path) -> NDArray:
    """The upright image: [h, w] at its own depth, or [h, w, 3] in 8 bits."""
    try:
        # Pillow's warnings are about metadata, or about sizes that `_check_size` refuses.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=("JPEG", "PNG", "TIFF", "BMP", "PPM")) as image,
        ):
            _check_size(file, image.height, image.width)
            # Pillow has no 16-bit colour mode, and would drop the low byte without a word.
            if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):
                raise InputError(f"{file} has several 16-bit channels. Save it as 16-bit grey.")
            ImageOps.exif_transpose(image, in_place=True)
            is_grey = image.mode in ("L", "F") or image.mode.startswith("I")
            return np.asarray(image if is_grey else image.convert("RGB"))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(file) from error
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise InputError(
            f"Cannot read {file} as an image: {error}. Replace or remove the file."
        ) from error


def _check_size(file: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(file)


def _too_large(file: Path) -> InputError:
    return InputError(
        f"{file} has over {MAX_PIXELS:,} pixels, the limit for an image. "
        "Cut it into smaller ones, or remove it."
    )
