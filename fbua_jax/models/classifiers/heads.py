"""What AlexNet and VGG share: a wide dense head, and a smaller layout for small inputs."""

from functools import partial
from typing import Any

import flax.linen as nn
from jaxtyping import Array

from fbua_jax.core.types import Mode
from fbua_jax.models.layers import Dropout, narrowed, relu
from fbua_jax.models.ops import product


def is_small(images: Array) -> bool:
    """Whether the stock strides would shrink these images to a map under 3 × 3."""
    return min(images.shape[1:3]) < 192


class DenseHead(nn.Module):
    num_classes: int
    width: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = x.reshape(x.shape[0], -1)

        def times(x: Array, matrix: Array, *_: Any, **__: Any) -> Array:
            x = narrowed(x, mode)
            return product(x, matrix) if mode.tuned else x @ matrix.astype(x.dtype)

        dense = partial(nn.Dense, kernel_init=nn.initializers.normal(0.01))
        for _ in range(2):
            x = Dropout(0.5)(relu(dense(self.width, dot_general=times)(x)), mode)
        return dense(self.num_classes)(x)
