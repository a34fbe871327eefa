"""Ordinary convolution. Both gradients are themselves plain NHWC convolutions.

Autodiff writes them with permuted axes, which XLA's CPU backend runs ten times slower in a loop.
"""

from functools import partial, reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.models.ops import winograd
from fbua_jax.models.ops.windows import Padding, Pair, pad, taps, transposed, unfused

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_LANES = 8  # an input with fewer channels leaves the vector units idle
_NO_PADDING = ((0, 0), (0, 0))


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Correlate `x` with a square `kernel`."""
    sides = ((padding, padding),) * 2
    if len(kernel) == 1 and not padding:
        return _product(taps(x, (1, 1), stride)[0], kernel[0, 0])
    if x.shape[-1] * 2 <= _LANES:
        return _convolve_narrow(x, kernel, stride, padding)
    if stride == 1 and winograd.pays(x.shape, kernel.shape, padding):
        return winograd.convolve(x, kernel, padding)
    return _convolve(x, kernel, (stride, stride), sides)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


@jax.custom_vjp
def _product(x: Array, matrix: Array) -> Array:
    return (_rows(x) @ matrix).reshape(*x.shape[:-1], -1)


def _product_backward(saved: tuple, g: Array) -> tuple[Array, Array]:
    # Autodiff would give the matrix's gradient transposed, and the optimiser a slow copy.
    x, matrix = saved
    return _product(g, matrix.T), _rows(x).T @ _rows(g)


_product.defvjp(lambda x, matrix: (_product(x, matrix), (x, matrix)), _product_backward)


def _convolve_narrow(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Treat runs of neighbouring columns as channels, under a banded kernel. No data moves."""
    n, height, width, channels = x.shape
    k, _, _, features = kernel.shape
    columns = (width + 2 * padding - k) // stride + 1
    usual = -(-_LANES // (stride * channels))
    # A last run that overhangs would put a slow pad into the gradient.
    outputs = next((own for own in (usual, -(-usual // 2), usual + 1) if columns % own == 0), usual)
    run = outputs * stride
    span = -(-(run - stride + k) // run)
    offset = np.arange(span * run)[:, None] - stride * np.arange(outputs)
    band = (offset[..., None] == np.arange(k)).astype(kernel.dtype)
    banded = jnp.einsum("pok,hkcf->hpcof", band, kernel)
    runs = -(-columns // outputs) + span - 1
    x = pad(x, ((padding, padding), (padding, runs * run - width - padding)))
    y = _convolve(
        x.reshape(n, height + 2 * padding, runs, run * channels),
        banded.reshape(k, span, run * channels, outputs * features),
        (stride, 1),
        _NO_PADDING,
    )
    return _unfused_gradient(y.reshape(n, y.shape[1], -1, features)[:, :, :columns])


@jax.custom_vjp
def _unfused_gradient(x: Array) -> Array:
    return x


_unfused_gradient.defvjp(lambda x: (x, None), lambda _, g: (unfused(g),))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: Array, kernel: Array, stride: Pair, padding: Padding) -> Array:
    return lax.conv_general_dilated(x, kernel, stride, padding, dimension_numbers=_LAYOUT)


def _forward(x: Array, kernel: Array, stride: Pair, padding: Padding) -> tuple[Array, tuple]:
    return _convolve(x, kernel, stride, padding), (x, kernel)


def _backward(stride: Pair, padding: Padding, saved: tuple, g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return (
        _input_gradient(g, kernel, x.shape[1:3], stride, padding),
        _kernel_gradient(g, x, kernel.shape[:2], stride, padding),
    )


_convolve.defvjp(_forward, _backward)


def _input_gradient(g: Array, kernel: Array, size: Pair, stride: Pair, padding: Padding) -> Array:
    """One product gives each tap's share, which is then shifted to where the tap read from.

    So the kernel is not rearranged, and no padding is multiplied.
    """
    (kh, kw, _, features), (sh, sw) = kernel.shape, stride
    shares = jnp.split(_product(g, kernel.reshape(-1, features).T), kh * kw, -1)
    last_row, last_column = (kh - 1) // sh, (kw - 1) // sw

    def correlate(sides: Padding) -> Array:
        (top, bottom), (left, right) = sides

        def shifted(i: int, j: int) -> Array:
            down, across = i // sh, j // sw
            rows = top - last_row + down, bottom - down
            return pad(shares[i * kw + j], (rows, (left - last_column + across, right - across)))

        def phase(row: int, column: int) -> Array:
            own = [shifted(i, j) for i in range(row, kh, sh) for j in range(column, kw, sw)]
            return reduce(add, own) if own else jnp.zeros_like(shifted(0, 0))

        rows = [jnp.stack([phase(i, j) for j in range(sw)], 3) for i in range(sh)]
        return unfused(jnp.stack(rows, 2))

    return transposed(correlate, size, (kh, kw), stride, padding)


def _kernel_gradient(g: Array, x: Array, window: Pair, stride: Pair, padding: Padding) -> Array:
    """Correlate the input with the output gradient, with images and channels changing roles."""
    sides = [
        (low, (g.shape[axis] - 1) * s + k - x.shape[axis] - low)
        for axis, k, s, (low, _) in zip((1, 2), window, stride, padding, strict=True)
    ]
    gradient = lax.conv_general_dilated(
        x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3), (1, 1), sides, None, stride, _LAYOUT
    )
    return gradient.transpose(1, 2, 0, 3)
