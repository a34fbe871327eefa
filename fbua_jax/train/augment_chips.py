"""Training batches of chips."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fbua_jax.core.types import Batch
from fbua_jax.data import Chips
from fbua_jax.data.fitting import centre
from fbua_jax.errors import require
from fbua_jax.presets import MARGIN
from fbua_jax.settings import Preprocessing, Recipe, Size, sides

Draw = Callable[[np.random.Generator, np.ndarray], Batch]  # from rows [steps, batch]

_GAIN = 1.5
_OFFSET = 24 / 255
_NOISE = 0.05  # the largest deviation


def chip_batches(chips: Chips, preprocessing: Preprocessing, recipe: Recipe) -> Draw:
    """Draw batches of shifted chips. Only the rows drawn are read, so `chips` may be streamed."""
    height, width, channels = preprocessing.shape
    _, rows_given, columns_given, channels_given = chips.images.shape
    require(
        rows_given >= height and columns_given >= width and channels_given == channels,
        f"The model trains on chips of shape [{height}, {width}, {channels}], or with a margin "
        f"around that; got {list(chips.images.shape[1:])}. Read them as the model takes them.",
    )
    margins = {rows_given - height, columns_given - width}
    require(
        preprocessing.fit == "crop" or (len(margins) == 1 and max(margins) <= 2 * MARGIN),
        f"The model takes chips brought to {height} × {width} px by --{preprocessing.fit}, but "
        f"these have {rows_given} × {columns_given}. Read them with `{preprocessing.fit}=`.",
    )
    framed = height + 2 * recipe.shift, width + 2 * recipe.shift
    present = min(rows_given, framed[0]), min(columns_given, framed[1])
    window, lacking = centre((rows_given, columns_given), present), np.subtract(framed, present)
    reflected = [(0, 0), *[(each - each // 2, each // 2) for each in lacking], (0, 0)]

    def draw(rng: np.random.Generator, rows: np.ndarray) -> Batch:
        images = chips.images[rows.ravel()][:, *window]
        images = np.pad(images, reflected, "reflect") if lacking.any() else images
        images = random_crops(rng, images, (height, width)).reshape(*rows.shape, height, width, -1)
        images = random_brightness(rng, images) if recipe.brightness else images
        images = random_noise(rng, images) if recipe.noise else images
        return Batch(images, chips.labels[rows])

    return draw


def random_crops(rng: np.random.Generator, images: np.ndarray, size: Size) -> np.ndarray:
    """One window of `size` from each image, anywhere within it."""
    windows = sliding_window_view(images, sides(size), axis=(1, 2))
    top, left = (rng.integers(offsets, size=len(images)) for offsets in windows.shape[1:3])
    return np.moveaxis(windows[np.arange(len(images)), top, left], 1, -1)


def random_brightness(rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    """Give each image a random gain and offset, the same on all its channels."""
    gain, offset = rng.uniform(-1, 1, (2, *images.shape[:-3], 1, 1, 1)).astype(np.float32)
    return np.clip(images * _GAIN**gain + _OFFSET * offset, 0, 1)


def random_noise(rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    """Add Gaussian noise, of another deviation to each image."""
    deviations = _NOISE * rng.random((*images.shape[:-3], 1, 1, 1), np.float32)
    return np.clip(images + deviations * rng.standard_normal(images.shape, np.float32), 0, 1)
