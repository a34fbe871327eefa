"""ResNet50. He et al., Deep Residual Learning for Image Recognition, 2016."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Conv, activate, global_average, max_pool


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        y = Conv(self.width)(x, mode)
        y = Conv(self.width, 3, self.stride)(y, mode)
        # Starting each block as the identity shortens training from scratch.
        y = Conv(4 * self.width, activation=None, norm_scale=0)(y, mode)
        if x.shape != y.shape:
            x = Conv(4 * self.width, 1, self.stride, activation=None)(x, mode)
        return activate(x + y, mode)


class ResNet50(nn.Module):
    num_classes: int
    least_batch: ClassVar[int] = 8

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(64, 7, 2, pool=partial(max_pool, padding=1))(x, mode)
        for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
            for block in range(blocks):
                x = Bottleneck(width, 1 if block else stride)(x, mode)
        return nn.Dense(self.num_classes)(global_average(x))
