"""AlexNet, ungrouped. Krizhevsky et al., ImageNet Classification with Deep Convolutional Neural
Networks, 2012."""

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.models.classifiers.heads import DenseHead, is_small
from fbua_jax.models.layers import Conv, max_pool
from fbua_jax.types import Mode


class AlexNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        small = is_small(x)
        x = max_pool(Conv(96, 11, 3 if small else 4, padding=2, norm=False)(x, mode), mode)
        x = max_pool(Conv(256, 5, norm=False)(x, mode), mode)
        for features in 384, 384, 256:
            x = Conv(features, 3, norm=False)(x, mode)
        x = max_pool(x, mode, ceil=small)
        return DenseHead(self.num_classes, 1024 if small else 4096)(x, mode)
