"""An image as its file or array stores it."""

from typing import NamedTuple

import numpy as np

from fbua_jax.errors import InputError

MAX_PIXELS = 8192 * 8192


class Raster(NamedTuple):
    """Stored values, and what their source says of how to read them."""

    values: np.ndarray
    """[h, w] or [h, w, bands], upright, of any depth."""
    origin: object
    """Names the image in a message."""
    white: float | None = None
    """The value that stands for white, if the source states one."""
    raw: bool = False
    """Whether these are the magnitudes of a Phoenix file."""
    lossy: bool = False
    """Whether compression may have tinted a grey image."""
    alpha: bool = False
    """Whether the last band is called alpha. TIFF writers also call a real band that."""
    remark: str = ""
    """What decoding left out."""


def check_size(origin: object, height: int, width: int, most: int = MAX_PIXELS) -> None:
    if height * width > most:
        raise too_large(origin, most)


def too_large(origin: object, most: int = MAX_PIXELS) -> InputError:
    return InputError(
        f"{origin} has over {most:,} pixels, the limit for an image. "
        "Cut it into smaller ones, or remove it."
    )


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is [c, h, w]: the channels are the shorter outer axis."""
    return shape[0] < shape[2] and shape[2] not in (1, 3)
