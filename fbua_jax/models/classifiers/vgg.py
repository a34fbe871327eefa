"""VGG11 with batch norm and a strided 7 × 7 stem. Simonyan and Zisserman, Very Deep Convolutional
Networks for Large-Scale Image Recognition, 2015."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from fbua_jax.core.resizing import along_axes
from fbua_jax.core.types import Mode
from fbua_jax.models.classifiers.heads import DenseHead, is_small
from fbua_jax.models.layers import Conv, max_pool


class VGG11(nn.Module):
    num_classes: int
    least_batch: ClassVar[int] = 16

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        small = is_small(x)
        halve = partial(max_pool, window=2, ceil=small)
        x = Conv(64, 7, 2, pool=halve)(x, mode)
        for features, pool in (128, halve), (256, None), (256, halve), (512, None), (512, halve):
            x = Conv(features, 3, bias=True, pool=pool)(x, mode)
        for _ in range(2):
            x = Conv(512, 3, bias=True)(x, mode)
        if not small:
            x = halve(x, mode)
            x = along_axes(x, _averaging(x.shape[1], 7), _averaging(x.shape[2], 7))
        return DenseHead(self.num_classes, 1024 if small else 4096)(x, mode)


def _averaging(before: int, after: int) -> np.ndarray:
    """[after, before]: along one axis, each cell is the mean of the pixels that it overlaps."""
    cells, pixels = np.arange(after)[:, None], np.arange(before)
    overlaps = (pixels >= cells * before // after) & (pixels * after < (cells + 1) * before)
    return (overlaps / overlaps.sum(1, keepdims=True)).astype(np.float32)
