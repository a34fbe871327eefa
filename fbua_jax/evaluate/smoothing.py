"""Randomised smoothing: a radius within which no change alters the smoothed model's answer.

The smoothed model answers with the class that the plain one most often gives under Gaussian noise.
Cohen, Rosenfeld and Kolter, Certified Adversarial Robustness via Randomized Smoothing, 2019,
https://arxiv.org/abs/1902.02918.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import special

from fbua_jax.core.devices import tuned_jit
from fbua_jax.core.draws import normal, quick_key
from fbua_jax.evaluate.classify import Predictor, block_size, checked

ALPHA = 0.001  # the chance that one image's certificate is wrong
ABSTAINED = -3  # in place of a class
_CHOOSING = 100  # draws that choose the class, apart from those that are counted


def radius(hits: Any, draws: int, sigma: float, pixels: int) -> np.ndarray:
    """The root mean square that so many hits certify; negative where they show no majority."""
    lower = np.where(hits > 0, special.betaincinv(np.maximum(hits, 1), draws - hits + 1, ALPHA), 0)
    return sigma * special.ndtri(lower) / pixels**0.5  # `lower` is Clopper and Pearson's bound


def certify(
    predict: Predictor, image: np.ndarray, sigma: float, draws: int, key: PRNGKeyArray
) -> tuple[int, float]:
    """Give one image's smoothed class and its radius, or `ABSTAINED` and 0.

    Args:
        predict: The plain model. Its noisy images are not clipped to [0, 1].
        image: [h, w, c].
        sigma: The noise's deviation, in pixel units.
        draws: How many are counted.
        key: Of the noise.
    """
    total = _CHOOSING + draws
    calls = -(-total // block_size(image.shape))
    size = -(-total // calls)
    noisy = (np.array(_compiled()(key, call, image, sigma, size)) for call in range(calls))
    answers = np.concatenate([checked(predict(images)).argmax(-1) for images in noisy])
    answer = int(np.bincount(answers[:_CHOOSING]).argmax())
    found = float(radius((answers[_CHOOSING:total] == answer).sum(), draws, sigma, image.size))
    return (answer, found) if found > 0 else (ABSTAINED, 0)


@cache
def _compiled() -> Callable[..., Array]:
    return tuned_jit(_noisy, static_argnames="count")


def _noisy(key: PRNGKeyArray, call: int, image: Array, sigma: float, count: int) -> Array:
    key = jax.random.fold_in(quick_key(key), call)
    return image[None] + sigma * normal(key, (count, *image.shape))
