"""Conditions under which a perturbation is scored: the FBUA paper's interferences, and others."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Batch
from fbua_jax.evaluate.classify import adding
from fbua_jax.evaluate.loop import Change

MEAN_REMOVED = "mean removed"
ON_IMAGE = " on image"  # after an interference: it meets the whole image, not δ alone
MASKED, TRANSPOSED, REPEATED = "target masked", "transposed", "second draw"
_MASKED_SHARE = 0.6  # of each side: a vehicle and most of its shadow
_BRIGHTEST = 0.02  # of a chip's pixels, which stand for its target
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
    """SciPy's median filter, by NumPy's far faster sort."""
    padded = np.pad(x, [(_WINDOW // 2,)] * 2 + [(0,)], "symmetric")
    windows = sliding_window_view(padded, (_WINDOW, _WINDOW), (0, 1)).reshape(*x.shape, -1)
    return np.sort(windows)[..., _WINDOW**2 // 2].copy()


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


def _centre(images: np.ndarray) -> tuple[slice, slice]:
    edges = [max(round(side * (1 - _MASKED_SHARE) / 2), 1) for side in images.shape[1:3]]
    return slice(edges[0], -edges[0]), slice(edges[1], -edges[1])


def mask_target(images: np.ndarray) -> np.ndarray:
    """Fill the centre of each chip with clutter from its left edge."""
    masked, (rows, columns) = images.copy(), _centre(images)
    grown = (0, 0), (0, 0), (0, images.shape[2] - columns.start), (0, 0)
    masked[:, rows, columns] = np.pad(images[:, :, : columns.start], grown, "symmetric")[
        :, rows, columns
    ]
    return masked


def share_masked(images: np.ndarray) -> float:
    """How much of the targets `mask_target` covers, judged by each chip's brightest pixels."""
    grey = images.mean(3)
    bright = grey >= np.quantile(grey, 1 - _BRIGHTEST, (1, 2), keepdims=True)
    return float(bright[:, *_centre(images)].sum() / bright.sum())


def change_under(condition: str, delta: np.ndarray | None, seed: int) -> Change:
    """Add δ, if there is one. With an interference T, give x + T(δ) or T(x + δ), clipped."""
    name = condition.removesuffix(ON_IMAGE)

    def change(batch: Batch) -> np.ndarray:
        if delta is not None and condition in INTERFERENCES:
            enlarged = np.asarray(resize(batch.images, (len(delta), delta.shape[1])))
            return (enlarged + interfere(name, delta[None], batch.ids, seed)).clip(0, 1)
        images = batch.images if delta is None else adding(delta)(batch)
        if name in INTERFERENCES:
            return interfere(name, images, batch.ids, seed).clip(0, 1)
        if condition == TRANSPOSED:
            return images.swapaxes(1, 2)
        return mask_target(images) if condition == MASKED else images

    return change
