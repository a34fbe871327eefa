"""Ordinary convolution, with gradients written by hand.

Autodiff writes them with permuted axes, which XLA's CPU backend runs ten times slower in a loop.
"""

from functools import partial, reduce
from operator import add

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fbua_jax.models.ops import winograd
from fbua_jax.models.ops.products import input_gradient, product, widened
from fbua_jax.models.ops.windows import Padding, Pair, pad, taps, taps_along, transposed, unfused

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_LONGEST_LOOP = 5  # over one channel, a wider kernel is faster as a matrix product
_FEW_CHANNELS = 4  # as an image has; they are too few to fill a vector


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Correlate `x` with a square `kernel`."""
    if len(kernel) == stride > 1 and not padding and x.shape[-1] > 1:
        return product(_patches(x, stride), lax.collapse(kernel, 0, 3))
    if tile := winograd_tile(x, kernel, stride, padding):
        return winograd.convolve(x, winograd.transform(kernel, tile), len(kernel), padding)
    if len(kernel) == 1 and not padding:
        return product(taps(x, (1, 1), stride)[0], kernel[0, 0])
    return _convolve(x, kernel, stride, ((padding, padding),) * 2)


def _patches(x: Array, side: int) -> Array:
    """Cut `x` into squares, whose pixels become channels."""
    n, height, width, channels = x.shape
    rows, columns = height // side, width // side
    strips = x[:, : rows * side, : columns * side].reshape(n, rows, side, columns, side * channels)
    return unfused(unfused(strips).swapaxes(2, 3)).reshape(n, rows, columns, -1)


def winograd_tile(
    x: Array, kernel: Array, stride: int, padding: int, frozen: bool = False
) -> int | None:
    """None where Winograd's form does not apply, or does not pay."""
    applies = stride == 1 and len(kernel) > 1 and x.shape[-1] > 1
    coarse = x.dtype == jnp.bfloat16
    return winograd.best_tile(x.shape, kernel.shape, padding, frozen, coarse) if applies else None


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    if x.dtype == jnp.bfloat16:  # a CPU has XLA's own form only in float32
        k = len(kernel)
        windows = jnp.concatenate(taps(unfused(pad(x, padding)), (k, k), stride), -1)
        return product(unfused(windows), lax.collapse(kernel, 0, 3))
    if x.shape[-1] > _FEW_CHANNELS:
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, _LAYOUT)
    return _convolve_image(unfused(pad(x, padding)), kernel, stride)


def _convolve_image(x: Array, kernel: Array, stride: int) -> Array:
    k, weights = len(kernel), kernel.reshape(-1, kernel.shape[-1])
    if k <= _LONGEST_LOOP and x.shape[-1] == 1:
        shifted = enumerate(taps(x, (k, k), stride))
        return unfused(reduce(add, (tap * weights[i] for i, tap in shifted)))
    for axis in 2, 1:  # each window's pixels become channels
        x = unfused(jnp.concatenate(taps_along(x, axis, k, stride), -1))
    return product(x, weights)


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple]:
    return _convolve(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: Padding, saved: tuple, g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return (
        _input_gradient(g.astype(x.dtype), kernel, x.shape[1:3], stride, padding).astype(x.dtype),
        _kernel_gradient(g, widened(x), len(kernel), stride, padding),
    )


_convolve.defvjp(_forward, _backward)


def _input_gradient(g: Array, kernel: Array, size: Pair, stride: int, padding: Padding) -> Array:
    """One product gives each tap's share, which is then shifted to where the tap read from.

    So the kernel is not rearranged, and no padding is multiplied.
    """
    k, _, channels, features = kernel.shape
    matrix, last = kernel.reshape(-1, features), (k - 1) // stride
    if planar := channels <= _FEW_CHANNELS:  # or the shifts would gather single numbers
        planes = unfused(_planes(g.reshape(-1, features), matrix))
        shares = list(planes.reshape(k * k, -1, *g.shape[1:3], 1))
    else:
        shares = jnp.split(input_gradient(g, matrix), k * k, -1)

    def correlate(sides: Padding) -> Array:
        (top, bottom), (left, right) = sides

        def shifted(i: int, j: int) -> Array:
            down, across = i // stride, j // stride
            rows = top - last + down, bottom - down
            return pad(shares[i * k + j], (rows, (left - last + across, right - across)))

        def phase(row: int, column: int) -> Array:
            parts = [shifted(i, j) for i in range(row, k, stride) for j in range(column, k, stride)]
            return reduce(add, parts) if parts else jnp.zeros_like(shifted(0, 0))

        rows = [jnp.stack([phase(i, j) for j in range(stride)], 3) for i in range(stride)]
        return unfused(jnp.stack(rows, 2))

    dx = transposed(correlate, size, (k, k), (stride, stride), padding)
    return jnp.moveaxis(dx.reshape(channels, len(g), *size), 0, -1) if planar else dx


def _planes(rows: Array, matrix: Array) -> Array:
    """`matrix @ rows.T`. Under `vmap` that would copy `rows`, so a smaller result is turned."""
    if 2 * len(matrix) < rows.shape[1]:
        return unfused(input_gradient(rows, matrix)).T.astype(matrix.dtype)
    return jnp.einsum("tf,rf->tr", matrix, rows)


def _kernel_gradient(g: Array, x: Array, k: int, stride: int, padding: Padding) -> Array:
    """Correlate the input with the output gradient, with images and channels changing roles."""
    if x.shape[-1] == 1:
        planes = unfused(jnp.stack(taps(unfused(pad(x, padding)), (k, k), stride)))
        return (planes.reshape(k * k, -1) @ g.reshape(-1, g.shape[-1])).reshape(k, k, 1, -1)
    sides = [
        (low, (g.shape[axis] - 1) * stride + k - x.shape[axis] - low)
        for axis, (low, _) in enumerate(padding, 1)
    ]
    # Or the loop that made `x` would be run again inside the transpose, one number at a time.
    swapped = unfused(x).transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3)
    gradient = lax.conv_general_dilated(*swapped, (1, 1), sides, None, (stride,) * 2, _LAYOUT)
    return gradient.transpose(1, 2, 0, 3)
