"""Convolution and pooling in the forms that XLA runs fastest on a CPU.

Each equals its `lax` counterpart in values and gradients. Arrays are NHWC, kernels HWIO.
"""

from fbua_jax.models.ops.dense import convolve
from fbua_jax.models.ops.depthwise import convolve_depthwise
from fbua_jax.models.ops.pooling import average_pool, max_pool

__all__ = ["average_pool", "convolve", "convolve_depthwise", "max_pool"]
