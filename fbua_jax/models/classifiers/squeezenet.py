"""SqueezeNet 1.1. Iandola et al., AlexNet-Level Accuracy with 50x Fewer Parameters, 2016."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Conv, Dropout, global_average, max_pool


class Fire(nn.Module):
    squeezed: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(self.squeezed, norm=False)(x, mode)
        branches = [Conv(4 * self.squeezed, size, norm=False)(x, mode) for size in (1, 3)]
        return jnp.concatenate(branches, -1)


class SqueezeNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        pool = partial(max_pool, ceil=True)
        x = Conv(64, 3, 2, padding=0, norm=False, pool=pool)(x, mode)
        for stage, fires in enumerate([(16, 16), (32, 32), (48, 48, 64, 64)]):
            if stage:
                x = pool(x, mode)
            for squeezed in fires:
                x = Fire(squeezed)(x, mode)
        # No ReLU on the class scores: with one, a class that starts below zero never learns.
        scores = Conv(self.num_classes, norm=False, activation=None)
        return global_average(scores(Dropout(0.5)(x, mode), mode))
