"""What the white-box and the query search share: their chips, starts and judging."""

from math import prod
from typing import NamedTuple, Self

import jax
import numpy as np

from fbua_jax.attacks.controls import control
from fbua_jax.attacks.smooth import layout
from fbua_jax.core.threat import Threat, is_eight_bit, whole_levels
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Predictor
from fbua_jax.evaluate.metrics import margins

_MOST_VALUES, _FEWEST_CHIPS = 2**27, 32  # a sample fits in half a gigabyte, if that many do
_BLOCK_VALUES = 2**22  # of the changed images held at once
_SOFTNESS = 0.1  # the weight of the margins beside the share fooled

_layout, _is_eight_bit, _whole_levels = map(jax.jit, (layout, is_eight_bit, whole_levels))


class Sample(NamedTuple):
    """Chips that a model gets right, in memory and in random order."""

    images: np.ndarray
    labels: np.ndarray
    margin: float  # their median margin, which is the unit of the model's scores

    @classmethod
    def draw(cls, predict: Predictor, chips: Chips, most: int, rng: np.random.Generator) -> Self:
        """Classify at most `most` random chips, and keep those that come out right."""
        most = min(most, max(_MOST_VALUES // prod(chips.images.shape[1:]), _FEWEST_CHIPS))
        rows = rng.permutation(len(chips))[:most]
        require(len(rows), "A search needs training chips, and there are none.")
        images, labels = np.asarray(chips.images[rows]), chips.labels[rows]
        scores = predict(images)
        require(not np.isnan(scores).any(), "A model gave NaN as a class score.")
        right = scores.argmax(-1) == labels
        require(
            right.any(),
            f"The model gets none of {len(rows)} training chips right, so there is nothing to "
            "fool. Check the class order, --scale, --mean, --std and --crop.",
        )
        margin = float(np.median(margins(scores, labels)[right]))
        return cls(images[right], labels[right], margin if 0 < margin < np.inf else 1.0)

    def margins(self, predict: Predictor, rows: np.ndarray, deltas: np.ndarray) -> np.ndarray:
        """The rows' margins, in units of the usual one, under one δ or one for each row."""
        size = max(_BLOCK_VALUES // self.images[0].size, 1)
        scores = []
        for first in range(0, len(rows), size):
            block = self.images[rows[first : first + size]]
            block += deltas[first : first + size] if deltas.ndim == block.ndim else deltas
            scores.append(predict(block.clip(0, 1, out=block)))
        return margins(np.concatenate(scores), self.labels[rows]) / self.margin

    def first(self, count: int) -> np.ndarray:
        return np.arange(min(count, len(self.labels)))

    def merit(self, predict: Predictor, delta: np.ndarray, count: int) -> float:
        """The share of `count` chips that δ fools, softened to rank those that fool none yet."""
        left = np.nan_to_num(self.margins(predict, self.first(count), delta), nan=np.inf)
        return float((left < 0).mean() - _SOFTNESS * np.tanh(left).mean())

    def fooled(self, predict: Predictor, delta: np.ndarray, count: int) -> float:
        return float((self.margins(predict, self.first(count), delta) < 0).mean())

    def starts(self, threat: Threat, seed: int, fields: int) -> list[np.ndarray]:
        """Perturbations to start from: both offsets, the shadow layout, and smooth fields."""
        shape, key = self.images.shape[1:], jax.random.key(seed)
        shadow = threat.eps * np.broadcast_to(_layout(self.images.mean(0)), shape)
        up = np.full(shape, threat.eps, np.float32)
        drawn = [
            control("smooth", jax.random.fold_in(key, n), shape, threat) for n in range(fields)
        ]
        return [up, -up, shadow, -shadow, *map(np.asarray, drawn)]

    def saveable(self, delta: np.ndarray, threat: Threat) -> np.ndarray:
        """δ in whole grey levels if the chips are 8-bit, so that its effect survives saving."""
        if threat.eps * 255 < 1 - 1e-3 or not _is_eight_bit(self.images[:_FEWEST_CHIPS]):
            return delta
        return np.asarray(_whole_levels(delta[None], threat.eps, threat.norm == "l2"))[0]
