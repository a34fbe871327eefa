"""Convolution, pooling and activations in the forms that XLA runs fastest on a CPU.

Each equals its `lax` counterpart in values and gradients. Arrays are NHWC, kernels HWIO. A
convolution of bfloat16 images takes a float32 kernel, and gives float32 sums.
"""

from fbua_jax.models.ops import winograd
from fbua_jax.models.ops.convolution import convolve, winograd_tile
from fbua_jax.models.ops.depthwise import convolve_depthwise
from fbua_jax.models.ops.pooling import average_pool, max_pool
from fbua_jax.models.ops.products import product, widened
from fbua_jax.models.ops.rectifier import Rectifier, rectify
from fbua_jax.models.ops.smooth import recomputed, standardise

__all__ = [
    "Rectifier",
    "average_pool",
    "convolve",
    "convolve_depthwise",
    "max_pool",
    "product",
    "recomputed",
    "rectify",
    "standardise",
    "widened",
    "winograd",
    "winograd_tile",
]
