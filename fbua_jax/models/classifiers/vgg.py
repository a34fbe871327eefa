"""VGG11 with batch norm and a strided 7 × 7 stem. Simonyan and Zisserman, Very Deep Convolutional
Networks for Large-Scale Image Recognition, 2015."""

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from fbua_jax.models.classifiers.heads import DenseHead, is_small
from fbua_jax.models.layers import Conv, max_pool
from fbua_jax.threat import along_axes
from fbua_jax.types import Mode


class VGG11(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        small = is_small(x)
        x = Conv(64, 7, 2)(x, mode)
        for stage in (128,), (256, 256), (512, 512), (512, 512):
            x = max_pool(x, mode, window=2, ceil=small)
            for features in stage:
                x = Conv(features, 3, bias=True)(x, mode)
        if not small:
            x = _adaptive_average(max_pool(x, mode, window=2), 7)
        return DenseHead(self.num_classes, 1024 if small else 4096)(x, mode)


def _adaptive_average(x: Array, side: int) -> Array:
    """Each of side × side cells is the mean of the pixels that it overlaps."""
    length, cells, pixels = x.shape[1], np.arange(side)[:, None], np.arange(x.shape[1])
    overlaps = (pixels >= cells * length // side) & (pixels * side < (cells + 1) * length)
    shares = (overlaps / overlaps.sum(1, keepdims=True)).astype(x.dtype)
    return along_axes(x, shares, shares)
