"""MobileNetV2. Sandler et al., Inverted Residuals and Linear Bottlenecks, 2018."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Conv, Dropout, global_average, relu6

# expansion, features, blocks, first stride
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class InvertedResidual(nn.Module):
    expansion: int
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        width = self.expansion * x.shape[-1]
        residual = self.stride == 1 and x.shape[-1] == self.features
        y = Conv(width, activation=relu6)(x, mode) if self.expansion > 1 else x
        y = Conv(width, 3, self.stride, depthwise=True, activation=relu6)(y, mode)
        y = Conv(self.features, activation=None, norm_scale=0 if residual else 1)(y, mode)
        return x + y if residual else y


class MobileNetV2(nn.Module):
    num_classes: int
    cached_pixels: ClassVar[int] = 2 * 224**2  # its expanded maps are large

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(32, 3, 2, activation=relu6)(x, mode)
        for expansion, features, blocks, stride in _STAGES:
            for block in range(blocks):
                x = InvertedResidual(expansion, features, 1 if block else stride)(x, mode)
        x = global_average(Conv(1280, activation=relu6)(x, mode))
        return nn.Dense(self.num_classes)(Dropout(0.2)(x, mode))
