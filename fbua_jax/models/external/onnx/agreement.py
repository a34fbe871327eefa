"""Check that the graph in JAX gives onnxruntime's scores."""

from collections.abc import Callable

import numpy as np

from fbua_jax.core.devices import true_float32, tuned_jit
from fbua_jax.core.types import Model
from fbua_jax.models.external.scores import GRADIENT_DRAWS, Activation

# As shares of the scores' spread. Where values are rounded, the order of a sum can change a level.
TOLERANCES = {"float32": 0.005, "float16": 0.05, "rounded": 0.25}
_DRAWS = 16


def disagreement(
    model: Model,
    predict: Callable[[np.ndarray], np.ndarray],
    images: np.ndarray,
    arithmetic: str,
    activation: Activation,
    random: bool,
) -> str:
    """How the two differ on `images`, as a phrase; nothing if they agree."""
    ours = np.asarray(_logits(model, images))
    draws = np.stack([predict(images) for _ in range(_DRAWS if random else 1)])
    theirs, noise = draws.mean(0), _rms(draws - draws.mean(0))
    if activation:  # probabilities near 0 and 1 have lost their logits' digits
        limit = 8 if arithmetic == "float32" else 3
        ours, theirs = ours.clip(-limit, limit), theirs.clip(-limit, limit)
    masked = np.isneginf(theirs) & np.isneginf(ours)
    ours, theirs = np.where(masked, 0, ours), np.where(masked, 0, theirs)
    error, spread = _rms(ours - theirs), _rms(theirs - theirs.mean(1, keepdims=True))
    chance = 3 * noise * (1 / GRADIENT_DRAWS + 1 / _DRAWS) ** 0.5
    if error <= TOLERANCES[arithmetic] * max(spread, 0.02 * _rms(theirs)) + chance + 1e-6:
        return ""
    return (
        f"in JAX its scores differ from onnxruntime's by {error:.2g}, "
        f"where their spread is {spread:.2g}"
    )


def _logits(model: Model, images: np.ndarray) -> np.ndarray:
    with true_float32():
        return tuned_jit(lambda model, images: model(images).logits)(model, images)


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))
