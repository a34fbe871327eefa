"""Test whether a model's gradient describes the model, or hides it.

Athalye et al., Obfuscated Gradients Give a False Sense of Security, 2018.
"""

import numpy as np

from fbua_jax.attacks.searching import Sample
from fbua_jax.attacks.white_box_step import BATCH, MARGIN, Run, method_for, step
from fbua_jax.core.devices import spread
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model
from fbua_jax.evaluate.classify import Predictor

_CHIPS, _DIRECTIONS = 16, 8
_LEAST_REACH = 4 / 255  # a smaller change drowns in the rounding of a low-precision model
_STRIDES = 1 / 16, 1 / 4, 1  # of the reach: a curved model needs a short one, a quantised a long
_AGREEMENT = 0.35  # four deviations above chance


def predicts_changes(
    model: Model, predict: Predictor, sample: Sample, threat: Threat, rng: np.random.Generator
) -> bool:
    """Whether the gradient tells how the margin really changes along random directions.

    Args:
        model: A frozen classifier.
        predict: Its true scores.
        sample: Chips that it gets right.
        threat: Its budget sets the scale of the test.
        rng: Draws the directions.
    """
    shape, reach = sample.images.shape[1:], max(threat.eps, _LEAST_REACH)
    method = method_for(MARGIN, None, shape, sample.gain, threat)

    def gradient(row: int, delta: np.ndarray) -> np.ndarray:
        # A whole batch of one chip: no second program, and a random model's draws average out.
        copies = np.full(BATCH, row)
        run, batch = Run(delta, 0 * delta), Batch(sample.images[copies], sample.labels[copies])
        return np.asarray(spread(step)(run, method, np.float32(0), model, batch)[1])

    rows = np.resize(sample.first(_CHIPS), _CHIPS)
    # Away from the clean chips, on which a model that rounds is flat whatever it hides.
    centres = [(rng.uniform(-reach, reach, shape) / 2).astype(np.float32) for _ in rows]
    slopes = [gradient(row, centre) for row, centre in zip(rows, centres, strict=True)]
    if not all(np.isfinite(slope).all() for slope in slopes):
        return False
    once, again = (sample.score(predict, rows, np.stack(centres))[0] for _ in range(2))
    # A random model's own noise would drown a random direction, so these lean along the gradient.
    lean = 0 if np.allclose(once, again, rtol=0, atol=1e-3) else 1

    def changes(row: int, centre: np.ndarray, slope: np.ndarray, stride: float) -> np.ndarray:
        """[2, directions]: the changes of one chip's margin, as predicted and as they are."""
        signs = rng.integers(2, size=(_DIRECTIONS, *shape), dtype=np.int8) * 2 - 1
        along = lean * np.multiply.outer(np.linspace(-1, 1, _DIRECTIONS), np.sign(slope))
        moves = np.float32(stride * reach * (signs + along))
        deltas = centre + np.concatenate([moves, -moves])
        up, down = np.split(np.clip(sample.images[row] + deltas, 0, 1), 2)
        real = sample.score(predict, np.full(len(deltas), row), deltas)[0].reshape(2, -1)
        return np.stack([np.tensordot(up - down, np.float64(slope), 3), real[0] - real[1]])

    def agrees(stride: float) -> bool:
        chips = zip(rows, centres, slopes, strict=True)
        pairs = np.hstack([changes(*chip, stride) for chip in chips])
        # The signs guard against one lucky outlier, and the sizes against rare, hidden jumps.
        return _cosine(*pairs) > _AGREEMENT and _cosine(*np.sign(pairs)) > _AGREEMENT

    return any(map(agrees, _STRIDES))


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300))
