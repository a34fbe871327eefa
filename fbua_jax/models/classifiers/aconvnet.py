"""AConvNet. Chen et al., Target Classification Using the Deep Convolutional Networks for SAR
Images, 2016."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Conv, Dropout, global_average, max_pool

PUBLISHED_SIZE = 88  # which its unpadded convolutions shrink to one pixel


class AConvNet(nn.Module):
    """Larger images leave a map of scores, which is averaged. Smaller ones are padded."""

    num_classes: int
    cached_pixels: ClassVar[int] = 4 * 88**2  # its first maps are at full size
    trains_in_parts: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        padding = 0 if min(x.shape[1:3]) >= PUBLISHED_SIZE else None
        conv = partial(Conv, padding=padding, norm=False)
        for features, size in (16, 5), (32, 5), (64, 6):
            x = conv(features, size, pool=partial(max_pool, window=2))(x, mode)
        x = Dropout(0.5)(conv(128, 5)(x, mode), mode)
        return global_average(conv(self.num_classes, 3, activation=None)(x, mode))
