"""YOLOv3. Redmon and Farhadi, YOLOv3: An Incremental Improvement, 2018."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.core.boxes import around
from fbua_jax.core.types import Mode, Model, Output
from fbua_jax.models.layers import Conv, leaky_relu

STRIDES = 8, 16, 32
_PER_CELL = 3
_RARE = -6.0  # objectness starts at about the share of priors that hold a ship
_REACH = 8.0  # a box's sides are within this factor of its anchor's

Leaky = partial(Conv, activation=leaky_relu)


class Darknet53(nn.Module):
    stem: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> list[Array]:
        x, maps = Leaky(self.stem, 3)(x, mode), []
        for blocks in 1, 2, 8, 8, 4:
            channels = x.shape[-1]
            x = Leaky(2 * channels, 3, 2)(x, mode)
            for _ in range(blocks):
                # Starting each block near the identity shortens training from scratch.
                x += Leaky(2 * channels, 3, norm_scale=0.2)(Leaky(channels)(x, mode), mode)
            maps.append(x)
        return maps[-len(STRIDES) :]


class YoloV3(nn.Module):
    num_classes: int
    width: float = 1.0  # of every layer, as a share of the published one
    detects: ClassVar[bool] = True
    least_batch: ClassVar[int] = 4

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Output:
        anchors = self.variable("anchors", "sides", jnp.ones, (len(STRIDES), _PER_CELL, 2)).value
        *finer, x = Darknet53(max(round(32 * self.width), 1))(x, mode)
        heads = []
        for level in reversed(range(len(STRIDES))):
            if level < len(finer):
                x = Leaky(x.shape[-1] // 2)(x, mode).repeat(2, 1).repeat(2, 2)
                half, x = x.shape[-1], jnp.concatenate([x, finer[level]], -1)
            else:
                half = x.shape[-1] // 2
            for size in 1, 3, 1, 3, 1:
                x = Leaky(half if size == 1 else 2 * half, size)(x, mode)
            head = Conv(_PER_CELL * (5 + self.num_classes), norm=False, activation=None)
            raw = head(Leaky(2 * half, 3)(x, mode), mode)
            heads.append(with_priors(raw, anchors[level], STRIDES[level]))
        raws, priors = zip(*heads, strict=True)
        return decode(jnp.concatenate(raws, 1), jnp.concatenate(priors))


def with_priors(raw: Array, anchors: Array, stride: int) -> tuple[Array, Array]:
    """A head's map as one row for each cell and anchor, and those rows' priors."""
    n, rows, columns, _ = raw.shape
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
    centres = (cells.repeat(_PER_CELL, 0) + 0.5) * stride
    priors = jnp.c_[centres, jnp.tile(anchors, (len(cells), 1)), np.full(len(centres), stride)]
    return raw.reshape(n, len(priors), -1), priors


def decode(raw: Array, priors: Array) -> Output:
    """A centre reaches a whole cell either way, so that neighbouring cells can answer too."""
    moves = jnp.tanh(raw[..., :4] / 2)
    centre = priors[None, :, :2] + moves[..., :2] * priors[None, :, 4:]
    size = priors[None, :, 2:4] * jnp.exp(moves[..., 2:] * np.log(_REACH))
    return Output(raw[..., 4:].at[..., 0].add(_RARE), (), around(centre, size), priors)


def cluster_anchors(sides: np.ndarray, count: int, rounds: int = 50) -> np.ndarray:
    """k-means on widths and heights with IoU as the likeness, smallest anchor first."""
    by_area = sides[np.argsort(sides.prod(1), kind="stable")]
    anchors = by_area[(2 * np.arange(count) + 1) * len(sides) // (2 * count)].astype(float)
    for _ in range(rounds):
        shared = np.minimum(sides[:, None], anchors[None]).prod(-1)
        nearest = (shared / (sides.prod(1)[:, None] + anchors.prod(1)[None] - shared)).argmax(1)
        for anchor in np.unique(nearest):
            anchors[anchor] = np.median(sides[nearest == anchor], 0)
    return anchors[np.argsort(anchors.prod(1))]


def with_anchors(model: Model, sides: np.ndarray) -> Model:
    """The same detector, with anchors clustered from the widths and heights of training boxes."""
    anchors = cluster_anchors(sides, len(STRIDES) * _PER_CELL).reshape(len(STRIDES), -1, 2)
    return replace(model, variables={**model.variables, "anchors": {"sides": np.float32(anchors)}})
