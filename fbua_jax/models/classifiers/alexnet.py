"""AlexNet, ungrouped. Krizhevsky et al., ImageNet Classification with Deep Convolutional Neural
Networks, 2012."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.classifiers.heads import DenseHead, is_small
from fbua_jax.models.layers import Conv, max_pool


class AlexNet(nn.Module):
    num_classes: int
    least_batch: ClassVar[int] = 16

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        small = is_small(x)
        x = Conv(96, 11, 3 if small else 4, padding=2, norm=False, pool=max_pool)(x, mode)
        x = Conv(256, 5, norm=False, pool=max_pool)(x, mode)
        for features in 384, 384, 256:
            x = Conv(features, 3, norm=False)(x, mode)
        x = max_pool(x, mode, ceil=small)
        return DenseHead(self.num_classes, 1024 if small else 4096)(x, mode)
