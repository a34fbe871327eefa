"""What the white-box and the query search share: their chips, starts and judging."""

from math import prod
from typing import NamedTuple, Self

import jax
import numpy as np

from fbua_jax.attacks.controls import control
from fbua_jax.attacks.layout import regions
from fbua_jax.core.threat import Threat, is_eight_bit, whole_levels
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Predictor
from fbua_jax.evaluate.metrics import margins

_MOST_VALUES, _FEWEST_CHIPS = 2**27, 32  # a sample fits in half a gigabyte, if that many do
_BLOCK_VALUES = 2**22  # of the changed images held at once
_USUAL_MARGIN = 4.5  # scores are scaled to this, so that no model's softmax is saturated or flat
_NAN = "A model gave NaN as a class score."

_regions = jax.jit(regions)
_is_eight_bit = jax.jit(is_eight_bit)
_whole_levels = jax.jit(whole_levels)


class Sample(NamedTuple):
    """Chips that a model gets right, in memory and in random order."""

    images: np.ndarray
    labels: np.ndarray
    gain: float  # brings their median margin to the usual one
    rivals: list[int]  # all classes, those that most often come second first

    @classmethod
    def draw(cls, predict: Predictor, chips: Chips, most: int, rng: np.random.Generator) -> Self:
        """Classify at most `most` random chips, and keep those that come out right."""
        most = min(most, max(_MOST_VALUES // prod(chips.images.shape[1:]), _FEWEST_CHIPS))
        rows = rng.permutation(len(chips))[:most]
        require(len(rows), "A search needs training chips, and there are none.")
        images, labels = np.asarray(chips.images[rows]), chips.labels[rows]
        scores = predict(images)
        require(not np.isnan(scores).any(), _NAN)
        right = scores.argmax(-1) == labels
        require(
            right.any(),
            f"The model gets none of {len(rows)} training chips right, so there is nothing to "
            "fool. Check the class order, --scale, --mean, --std and --crop.",
        )
        margin = float(np.median(margins(scores, labels)[right]))
        seconds = np.bincount(np.argsort(scores[right])[:, -2], minlength=scores.shape[1])
        return cls(
            images[right],
            labels[right],
            _USUAL_MARGIN / margin if 0 < margin < np.inf else 1.0,
            np.argsort(-seconds, stable=True).tolist(),
        )

    def score(
        self, predict: Predictor, rows: np.ndarray, deltas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows' margins and their labels' probabilities, under one δ or one for each row."""
        size, parts = max(_BLOCK_VALUES // self.images[0].size, 1), []
        for first in range(0, len(rows), size):
            block = self.images[rows[first : first + size]]
            block += deltas[first : first + size] if deltas.ndim == block.ndim else deltas
            parts.append(predict(block.clip(0, 1, out=block)))
        scores, labels = self.gain * np.concatenate(parts, dtype=np.float64), self.labels[rows]
        require(not np.isnan(scores).any(), _NAN)
        right = scores[np.arange(len(rows)), labels]
        return margins(scores, labels), np.exp(right - np.logaddexp.reduce(scores, -1))

    def first(self, count: int) -> np.ndarray:
        return np.arange(min(count, len(self.labels)))

    def merit(self, predict: Predictor, delta: np.ndarray, count: int) -> float:
        """The share of `count` chips that δ fools, half of it counted in probabilities.

        A hardened model is seldom fooled on the chips that it was trained on, but how near they
        come tells how many new ones will be.
        """
        left, probabilities = self.score(predict, self.first(count), delta)
        return float((left < 0).mean() + 1 - probabilities.mean()) / 2

    def fooled(self, predict: Predictor, delta: np.ndarray, count: int) -> float:
        return float((self.score(predict, self.first(count), delta)[0] < 0).mean())

    def starts(self, threat: Threat, seed: int, fields: int) -> list[np.ndarray]:
        """Where to start: the shadow layout and offsets, each way, and smooth fields."""
        shape, key = self.images.shape[1:], jax.random.key(seed)
        shadow = threat.eps * np.broadcast_to(_regions(self.images.mean(0)), shape)
        up = np.full(shape, threat.eps, np.float32)
        drawn = [
            control("smooth", jax.random.fold_in(key, n), shape, threat) for n in range(fields)
        ]
        return [shadow, -shadow, up, -up, *map(np.asarray, drawn)]

    def saveable(self, delta: np.ndarray, threat: Threat) -> np.ndarray:
        """δ in whole grey levels if the chips are 8-bit, so that its effect survives saving."""
        if threat.eps * 255 < 1 - 1e-3 or not _is_eight_bit(self.images[:_FEWEST_CHIPS]):
            return delta
        return np.asarray(_whole_levels(delta[None], threat.eps, threat.norm == "l2"))[0]
