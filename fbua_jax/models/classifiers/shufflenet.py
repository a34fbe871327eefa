"""ShuffleNetV2 1.0. Ma et al., Practical Guidelines for Efficient CNN Architecture Design, 2018."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Conv, global_average, max_pool


class ShuffleUnit(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        half = self.features // 2
        if self.stride == 1:
            kept, x = x[..., :half], x[..., half:]
        else:
            kept = Conv(x.shape[-1], 3, self.stride, depthwise=True, activation=None)(x, mode)
            kept = Conv(half)(kept, mode)
        x = Conv(half)(x, mode)
        x = Conv(half, 3, self.stride, depthwise=True, activation=None)(x, mode)
        x = Conv(half)(x, mode)
        return jnp.stack([kept, x], -1).reshape(*x.shape[:-1], self.features)


class ShuffleNetV2(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(24, 3, 2, pool=partial(max_pool, padding=1))(x, mode)
        for features, units in (116, 4), (232, 8), (464, 4):
            for unit in range(units):
                x = ShuffleUnit(features, 1 if unit else 2)(x, mode)
        return nn.Dense(self.num_classes)(global_average(Conv(1024)(x, mode)))
