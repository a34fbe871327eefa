"""Training batches of chips."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fbua_jax.core.types import Batch
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.presets import MARGIN
from fbua_jax.settings import Preprocessing, Recipe, Size, sides

Draw = Callable[[np.random.Generator, np.ndarray], Batch]  # from rows [steps, batch]

_GAIN = 1.5
_OFFSET = 24 / 255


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
    down = _centre(rows_given, height, recipe.shift)
    across = _centre(columns_given, width, recipe.shift)

    def draw(rng: np.random.Generator, rows: np.ndarray) -> Batch:
        framed = np.asarray(chips.images[rows.ravel()])[:, down][:, :, across]
        images = random_crops(rng, framed, (height, width)).reshape(
            *rows.shape, *preprocessing.shape
        )
        images = random_brightness(rng, images) if recipe.brightness else images
        return Batch(images, chips.labels[rows])

    return draw


def _centre(length: int, side: int, margin: int) -> np.ndarray:
    """Along one axis, the central `side` pixels and a margin, reflected where the chip ends."""
    first = (length - side) // 2
    return np.pad(np.arange(length), margin, mode="reflect")[first : first + side + 2 * margin]


def random_crops(rng: np.random.Generator, images: np.ndarray, size: Size) -> np.ndarray:
    """One window of `size` from each image, anywhere within it."""
    windows = sliding_window_view(images, sides(size), axis=(1, 2))
    top, left = (rng.integers(offsets, size=len(images)) for offsets in windows.shape[1:3])
    return np.moveaxis(windows[np.arange(len(images)), top, left], 1, -1)


def random_brightness(rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    """Give each image a random gain and offset, the same on all its channels."""
    gain, offset = rng.uniform(-1, 1, (2, *images.shape[:-3], 1, 1, 1)).astype(np.float32)
    return np.clip(images * _GAIN**gain + _OFFSET * offset, 0, 1)
