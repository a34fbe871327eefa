"""DenseNet121 with no norm in its stem. Huang et al., Densely Connected Convolutional Networks,
2017."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import (
    BatchNorm,
    Conv,
    activate,
    batch_moments,
    global_average,
    max_pool,
)
from fbua_jax.models.ops import average_pool

_GROWTH = 32


class DenseLayer(nn.Module):
    @nn.compact
    def __call__(self, x: Array, moments: Array | None, mode: Mode) -> Array:
        y = Conv(4 * _GROWTH)(activate(BatchNorm()(x, mode, moments), mode), mode)
        return Conv(_GROWTH, 3, norm=False, bias=False, activation=None)(y, mode)


class Transition(nn.Module):
    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        # Averaging commutes with a 1 × 1 convolution, and is four times cheaper before it.
        x = average_pool(activate(BatchNorm()(x, mode), mode))
        return Conv(x.shape[-1] // 2, norm=False, bias=False, activation=None)(x, mode)


class DenseNet121(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(64, 7, 2, norm=False, bias=False, activation=None)(x, mode)
        x = max_pool(x, mode, padding=1)
        for block, layers in enumerate((6, 12, 24, 16)):
            if block:
                x = Transition()(x, mode)
            # Every later layer normalises the same channels, so each is measured only once.
            moments = batch_moments(x, mode) if mode.train else None
            for _ in range(layers):
                new = DenseLayer()(x, moments, mode)
                x = jnp.concatenate([x, new], -1)
                if moments is not None:
                    moments = jnp.concatenate([moments, batch_moments(new, mode)], -1)
        return nn.Dense(self.num_classes)(global_average(activate(BatchNorm()(x, mode), mode)))
