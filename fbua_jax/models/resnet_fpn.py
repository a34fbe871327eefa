"""The default detector: three stages of ResNet18, a feature pyramid, and heads with no anchors.

He et al., Deep Residual Learning for Image Recognition, 2016. Lin et al., Feature Pyramid Networks
for Object Detection, 2017.
"""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.core.boxes import around
from fbua_jax.core.types import Mode, Output
from fbua_jax.models.layers import Conv, activate, max_pool

STEM = 64  # channels, at full width
_RARE = -6.0  # objectness starts at about the share of cells that hold a ship
_USUAL_SIDE = 4  # of a box, in cells
_REACH = 3.0  # the logarithm of the factor by which a side can differ from that

# A batch holds few scenes, of very unlike brightness, so running statistics average many.
Steady = partial(Conv, momentum=0.97)


class Block(nn.Module):
    features: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        y = Steady(self.features, 3, self.stride, name="conv1")(x, mode)
        y = Steady(self.features, 3, activation=None, norm_scale=0.2, name="conv2")(y, mode)
        if self.stride > 1:
            x = Steady(self.features, 1, self.stride, activation=None, name="shortcut")(x, mode)
        return activate(x + y, mode)


class ResNetFpn(nn.Module):
    num_classes: int
    width: float = 1.0  # of every layer, as a share of the published one
    fixed_stem: bool = False  # it has pretrained filters, whose gradient is not worth its cost
    detects: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Output:
        features, maps = max(round(STEM * self.width), 1), {}
        x = Steady(features, 7, 2, pool=partial(max_pool, padding=1), name="stem")(x, mode)
        if self.fixed_stem and mode.train:
            x = lax.stop_gradient(x)
        for stage in range(3):
            x = Block(features << stage, 2 if stage else 1, name=f"layer{stage + 1}_0")(x, mode)
            x = maps[4 << stage] = Block(features << stage, name=f"layer{stage + 1}_1")(x, mode)
        # ResNet18's own last stage holds three quarters of its weights; this one is narrow.
        x = Block(2 * features)(Block(2 * features, 2)(x, mode), mode)
        x, rows, cells = Steady(features)(x, mode), [], []
        for stride in 32, 16, 8:
            if stride in maps:
                x = Steady(features)(maps[stride], mode) + x.repeat(2, 1).repeat(2, 2)
                x = Steady(features, 3)(x, mode)
            head = nn.Dense(5 + self.num_classes, kernel_init=nn.initializers.normal(0.01))
            raw = head(Steady(features, 3)(x, mode))
            cells.append(_cells(raw.shape[1], raw.shape[2], stride))
            rows.append(raw.reshape(raw.shape[0], len(cells[-1]), raw.shape[3]))
        return _decode(jnp.concatenate(rows, 1), jnp.asarray(np.concatenate(cells)))


def _cells(rows: int, columns: int, stride: int) -> np.ndarray:
    """The centre and the stride of each cell of a map, row by row."""
    down, across = (np.indices((rows, columns)).reshape(2, -1) + 0.5) * stride
    return np.c_[across, down, np.full(rows * columns, stride)].astype(np.float32)


def _decode(raw: Array, cells: Array) -> Output:
    centre = cells[None, :, :2] + raw[..., :2] * cells[None, :, 2:]
    size = _USUAL_SIDE * cells[None, :, 2:] * jnp.exp(_REACH * jnp.tanh(raw[..., 2:4] / _REACH))
    logits = jnp.concatenate([raw[..., 4:5] + _RARE, raw[..., 5:]], -1)
    return Output(logits, (), around(centre, size), cells)
