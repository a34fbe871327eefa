"""Training batches of chips."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fbua_jax.core.types import Batch
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.settings import Recipe

Draw = Callable[[np.random.Generator, np.ndarray], Batch]  # from rows [steps, batch]

_GAIN = 1.5
_OFFSET = 24 / 255


def chip_batches(chips: Chips, crop: int, recipe: Recipe) -> Draw:
    require(chips.images.shape[1] >= crop, f"The chips are smaller than the crop of {crop} px.")
    chips = chips.cropped(min(crop + 2 * recipe.shift, chips.images.shape[1]))

    def draw(rng: np.random.Generator, rows: np.ndarray) -> Batch:
        images = random_crops(rng, chips.images, rows, crop)
        images = random_brightness(rng, images) if recipe.brightness else images
        return Batch(images, chips.labels[rows])

    return draw


def random_crops(
    rng: np.random.Generator, images: np.ndarray, rows: np.ndarray, crop: int
) -> np.ndarray:
    """One square of side `crop` from each of `images[rows]`, anywhere within the image."""
    windows = sliding_window_view(images[..., 0], (crop, crop), axis=(1, 2))
    top, left = rng.integers(windows.shape[1], size=(2, *rows.shape))
    return windows[rows, top, left, ..., None]


def random_brightness(rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    gain, offset = rng.uniform(-1, 1, (2, *images.shape[:-3], 1, 1, 1)).astype(np.float32)
    return np.clip(images * _GAIN**gain + _OFFSET * offset, 0, 1)
