"""Augmentation for training. It runs on the host, so the number of devices cannot change it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_GAIN = 1.5
_OFFSET = 24 / 255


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
