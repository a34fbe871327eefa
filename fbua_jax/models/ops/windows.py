"""Sliding windows as slices, and their transpose, which XLA fuses into single loops."""

from collections.abc import Callable
from itertools import product

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]


def pad(x: Array, padding: Padding, value: float = 0) -> Array:
    """Pad height and width; a negative amount crops."""
    widths = [(0, 0), *padding, (0, 0)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(low, high, 0) for low, high in widths])


def unfused[T](x: T) -> T:
    """`x`, written to memory. A loop fused across reshapes divides its indices, and runs slowly."""
    return lax.optimization_barrier(x)


def taps(x: Array, window: Pair, stride: int = 1) -> list[Array]:
    """For each position in the window, row by row, the pixels that it meets as it slides."""
    n, height, width, channels = x.shape
    rows, columns = height - window[0] + 1, width - window[1] + 1
    return [
        lax.slice(x, (0, i, j, 0), (n, i + rows, j + columns, channels), (1, stride, stride, 1))
        for i, j in product(*map(range, window))
    ]


def taps_along(x: Array, axis: int, window: int, stride: int) -> list[Array]:
    """The `taps` of a window that slides along one axis."""
    reach = x.shape[axis] - window + 1
    return [lax.slice_in_dim(x, i, i + reach, stride, axis) for i in range(window)]


def phases(kernel: Array, stride: Pair) -> Array:
    """Split [kh, kw, ...] into the flipped stride-1 kernels of its transpose.

    The result is [kh / stride, kw / stride, row phase, column phase, ...], filled with zeros.
    """
    (kh, kw, *rest), (sh, sw) = kernel.shape, stride
    kernel = jnp.pad(kernel, [(0, -kh % sh), (0, -kw % sw)] + [(0, 0)] * len(rest))
    return kernel.reshape(-(-kh // sh), sh, -(-kw // sw), sw, *rest).swapaxes(1, 2)[::-1, ::-1]


def transposed(
    correlate: Callable[[Padding], Array], size: Pair, window: Pair, stride: Pair, padding: Padding
) -> Array:
    """The gradient of a windowed operation with respect to an input of `size`.

    `correlate` slides the `phases` over the output gradient, padded as it is told, and returns
    [n, rows, row phase, columns, column phase, channels]. No zeros are put between pixels.
    """
    needed, crops = [], []
    for length, k, s, (low, high) in zip(size, window, stride, padding, strict=True):
        first, last = low // s, (low + length - 1) // s
        outputs = (length + low + high - k) // s + 1
        needed.append((-(-k // s) - 1 - first, last + 1 - outputs))
        crops.append(slice(low % s, low % s + length))
    blocks = correlate((needed[0], needed[1]))
    n, rows, sh, columns, sw, channels = blocks.shape
    return blocks.reshape(n, rows * sh, columns * sw, channels)[:, crops[0], crops[1]]


def phase_taps(x: Array, kernel: Array) -> list[tuple[Array, Array]]:
    """Pair the taps of `x` with those of a per-channel `phases` kernel, ready to broadcast."""
    kh, kw, sh, sw, channels = kernel.shape
    weights = kernel.reshape(kh * kw, 1, 1, sh, 1, sw, channels)
    return [(tap[:, :, None, :, None], weights[i]) for i, tap in enumerate(taps(x, (kh, kw)))]
