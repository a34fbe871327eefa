"""The four disturbances of the FBUA paper's Table 5, on one [h, w, 1] array at a time."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

_WINDOW = 7
_SPECKLE_LIMIT = 2


def additive(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return x + 0.01 * rng.standard_normal(x.shape, np.float32)


def multiplicative(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Speckle: a unit exponential, truncated at 2, drawn by inverting its distribution."""
    return x * -np.log1p(np.expm1(np.float32(-_SPECKLE_LIMIT)) * rng.random(x.shape, np.float32))


def gaussian_filter(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return ndimage.gaussian_filter(x, 1, radius=_WINDOW // 2, axes=(0, 1))


def median_filter(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return ndimage.median_filter(x, _WINDOW, axes=(0, 1))


INTERFERENCES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    disturb.__name__: disturb
    for disturb in (additive, multiplicative, gaussian_filter, median_filter)
}
FILTERS = ("gaussian_filter", "median_filter")  # these draw nothing at random


def interfere(name: str, arrays: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray:
    """Disturb [n, h, w, 1], or one array for all rows. Each row has its own random numbers."""
    if len(arrays) == 1 and name in FILTERS:
        rows = rows[:1]
    arrays = np.broadcast_to(arrays, (len(rows), *arrays.shape[1:]))
    pairs = zip(arrays, rows, strict=True)
    return np.stack(
        [INTERFERENCES[name](x, np.random.default_rng([seed, row])) for x, row in pairs]
    )
