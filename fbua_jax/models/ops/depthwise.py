"""Depthwise convolution as shifted multiply-adds: XLA's grouped convolution is far slower."""

from functools import partial, reduce
from operator import add

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.models.ops.windows import Padding, pad, phase_taps, phases, taps, transposed


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_depthwise(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Correlate each channel of `x` with its own slice of a [k, k, 1, channels] `kernel`."""
    return _forward(x, kernel, stride, padding)[0]


def _taps(x: Array, k: int, stride: int, padding: int) -> list[Array]:
    return taps(pad(x, ((padding, padding),) * 2), (k, k), stride)


def _forward(x: Array, kernel: Array, stride: int, padding: int) -> tuple[Array, tuple]:
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    shifted = enumerate(_taps(x, len(kernel), stride, padding))
    return reduce(add, (tap * weights[i] for i, tap in shifted)), (x, kernel)


def _backward(stride: int, padding: int, saved: tuple, g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    k, strides = len(kernel), (stride, stride)

    def correlate(sides: Padding) -> Array:
        pairs = phase_taps(pad(g, sides), phases(kernel[:, :, 0], strides))
        return reduce(add, (tap * weight for tap, weight in pairs))

    dx = transposed(correlate, x.shape[1:3], (k, k), strides, ((padding, padding),) * 2)
    dw = jnp.stack([_inner(tap, g) for tap in _taps(x, k, stride, padding)])
    return dx.astype(x.dtype), dw.reshape(kernel.shape)


def _inner(a: Array, b: Array) -> Array:
    """Per-channel inner product.

    A reduction reads its operand from memory, so groups of images are first added in registers.
    The reversal keeps XLA from pulling those products back into the reduction.
    """
    groups = next(m for m in (8, 4, 2, 1) if len(a) % m == 0)
    parts = zip(jnp.split(a, groups), jnp.split(b, groups), strict=True)
    return reduce(add, (p * q for p, q in parts))[::-1].sum((0, 1, 2))


convolve_depthwise.defvjp(_forward, _backward)
