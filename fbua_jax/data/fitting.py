"""Bringing a chip to one size: crop, resize or pad."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fbua_jax.data.pixels import Pixels, compact
from fbua_jax.errors import InputError, require
from fbua_jax.settings import MAX_SIZE, Filter, Preprocessing, show_size, sides


def centre(shape: Sequence[int], size: Sequence[int]) -> tuple[slice, slice]:
    """The rows and columns of the central `size` pixels of `shape`."""
    top, left = (shape[0] - size[0]) // 2, (shape[1] - size[1]) // 2
    return slice(top, top + size[0]), slice(left, left + size[1])


@dataclass(frozen=True)
class Fit:
    """A way to bring chips to one size, and a margin around it as room for random crops."""

    preprocessing: Preprocessing
    margin: int = 0

    def __post_init__(self) -> None:
        require(
            0 <= self.margin <= MAX_SIZE, f"The margin must be 0 to {MAX_SIZE}; got {self.margin}."
        )

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, with the margin."""
        height, width = sides(self.preprocessing.size)
        return height + 2 * self.margin, width + 2 * self.margin

    def accepts(self, shape: Sequence[int]) -> bool:
        """Whether a chip is large enough to crop, or small enough to pad."""
        height, width = sides(self.preprocessing.size)
        match self.preprocessing.fit:
            case "crop":
                return shape[0] >= height and shape[1] >= width
            case "pad":
                return shape[0] <= height and shape[1] <= width
        return True

    def __call__(self, pixels: NDArray) -> Pixels:
        """Fit one chip that it `accepts`. The margin is reflected where the chip ends."""
        size = sides(self.preprocessing.size)
        if self.preprocessing.resize and pixels.shape[:2] != size:
            pixels = _resized(compact(pixels), size, self.preprocessing.filter)
        elif self.preprocessing.pad:
            canvas = np.zeros((*size, pixels.shape[2]), pixels.dtype)
            canvas[centre(size, pixels.shape)] = pixels
            pixels = canvas
        height, width = self.size
        if pixels.shape[0] < height or pixels.shape[1] < width:
            pixels = np.pad(pixels, [(self.margin,) * 2] * 2 + [(0, 0)], mode="reflect")
        return pixels[centre(pixels.shape, (height, width))]

    def refusal(self, origin: object, shapes: Sequence[tuple[int, ...]], more: bool) -> InputError:
        """Explain that `origin`, the first of `shapes` that it does not accept, cannot be fitted.

        `more` says that there are further chips, which were not measured.
        """
        misfits = [shape for shape in shapes if not self.accepts(shape)]
        fit, size = self.preprocessing.fit, self.preprocessing.size
        flag = " ".join(map(str, size)) if isinstance(size, tuple) else size
        low, high = min(map(min, shapes)), max(map(max, shapes))
        return InputError(
            f"{origin} is {misfits[0][0]} × {misfits[0][1]} px (height × width), too "
            f"{'small to crop' if fit == 'crop' else 'large to pad'} to {show_size(size)} px. "
            f"Chips that do not fit: {len(misfits):,} of {'the first ' * more}{len(shapes):,}; "
            f"sides run from {low} to {high} px. Pass --resize {flag} to resample each whole "
            f"chip, --pad {high} to centre it on black, or --crop {low} to keep only its centre."
        )


def _resized(pixels: NDArray, size: tuple[int, int], filter: Filter) -> Pixels:
    """Resample band by band, as Pillow does for colour, so 8-bit levels round as they do there."""
    method = Image.Resampling[filter.upper()]
    bands = [Image.fromarray(band).resize(size[::-1], method) for band in pixels.transpose(2, 0, 1)]
    resized = np.stack([np.asarray(band) for band in bands], axis=2)
    # Bicubic and Lanczos overshoot.
    return resized if resized.dtype == np.uint8 else resized.clip(0, 1)
