"""Convolution of stride 1 with fewer multiplications. Lavin and Gray, Fast Algorithms for
Convolutional Neural Networks, 2016.

Square tiles of the image, and the kernel, are evaluated at as many points an axis as a tile has
pixels, multiplied there, and interpolated back. Each of those steps is one matrix product.
"""

from collections.abc import Iterator
from functools import cache, partial, reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.ops.windows import pad, unfused

_POINTS = {6: (0, 1, -1, 2, -0.5), 8: (0, 1, -1, 2, -2, 0.5, -0.5)}  # by tile; and infinity
_TILES = {3: 6, 4: 6, 5: 8, 6: 8}  # by kernel; larger tiles would round too coarsely
_MOVE = 16  # moving a number through memory takes as long as so many multiplications


def pays(shape: tuple[int, ...], kernel: tuple[int, ...], padding: int) -> bool:
    """Whether this should beat the direct form, by a count of the work in each."""
    (n, height, width, channels), k, features = shape, kernel[0], kernel[-1]
    if k not in _TILES:
        return False
    area, step = _TILES[k] ** 2, _TILES[k] - k + 1
    rows, columns = height + 2 * padding - k + 1, width + 2 * padding - k + 1
    tiles = n * -(-rows // step) * -(-columns // step)
    transforms = tiles * ((area + _MOVE) * channels + (step**2 + _MOVE) * features)
    own = area * ((tiles + k * k + 3 * _MOVE) * channels * features + transforms)
    # XLA's convolution runs below the rate of a product, the more so the smaller its kernel.
    return own < n * rows * columns * k * k * channels * features * (1.1 + 72 / (k * features))


@cache
def _evaluation(terms: int, tile: int) -> np.ndarray:
    """From `terms` × `terms` coefficients to values at the points."""
    axis = np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])
    return np.kron(axis, axis)


def _quarters(tile: int, step: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """A tile is a block and parts of those after it: how far off each is, and its places."""
    places = np.arange(tile**2).reshape(tile, tile)
    for i, j in np.ndindex(2 * (-(-tile // step),)):
        yield i, j, places[i * step :, j * step :][:step, :step]


@cache
def _interpolation(tile: int, step: int) -> np.ndarray:
    """From a tile's pixels, in the order of `_quarters`, to its values."""
    order = np.concatenate([places.ravel() for *_, places in _quarters(tile, step)])
    return np.linalg.inv(_evaluation(tile, tile)).T[:, order]


def _times(matrix: np.ndarray, x: Array) -> Array:
    """Apply `matrix` along the first axis."""
    return (matrix.astype(x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def _blocks(x: Array, step: int) -> Array:
    """As [row in a block, column in a block, n, blocks down, blocks across, channels]."""
    n, height, _, channels = x.shape
    return x.reshape(n, height // step, step, -1, step, channels).transpose(2, 4, 0, 1, 3, 5)


def _joined(blocks: Array) -> Array:
    step, _, n, down, across, _ = blocks.shape
    return blocks.transpose(2, 3, 0, 4, 1, 5).reshape(n, step * down, step * across, -1)


def _weights(kernel: Array) -> Array:
    k = len(kernel)
    return _times(_evaluation(k, _TILES[k]), kernel.reshape(k * k, *kernel.shape[2:]))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, padding: int) -> Array:
    return _forward(x, kernel, padding)[0]


def _forward(x: Array, kernel: Array, padding: int) -> tuple[Array, tuple]:
    (n, height, width, channels), k = x.shape, len(kernel)
    tile, rows, columns = _TILES[k], height + 2 * padding - k + 1, width + 2 * padding - k + 1
    step = tile - k + 1
    down, across, beyond = -(-rows // step), -(-columns // step), -(-tile // step) - 1
    below, right = (down + beyond) * step - height, (across + beyond) * step - width
    blocks = _blocks(pad(x, ((padding, below - padding), (padding, right - padding))), step)
    parts = [
        blocks[: len(places), : len(places.T), :, i : i + down, j : j + across]
        for i, j, places in _quarters(tile, step)
    ]
    pixels = jnp.concatenate([part.reshape(-1, n * down * across, channels) for part in parts])
    values = _times(_interpolation(tile, step), pixels)
    y = _times(_evaluation(step, tile).T, values @ _weights(kernel))
    return _joined(y.reshape(step, step, n, down, across, -1))[:, :rows, :columns], (values, kernel)


def _backward(padding: int, saved: tuple, g: Array) -> tuple[Array, Array]:
    """Each step of `_forward`, transposed. Both gradients share the first."""
    values, kernel = saved
    (_, rows, columns, features), k = g.shape, len(kernel)
    tile = _TILES[k]
    step = tile - k + 1
    blocks = unfused(_blocks(unfused(pad(g, ((0, -rows % step), (0, -columns % step)))), step))
    spread = _times(_evaluation(step, tile), blocks.reshape(step**2, -1, features))
    dk = _times(_evaluation(k, tile).T, values.swapaxes(1, 2) @ spread).reshape(kernel.shape)
    pixels = _times(
        _interpolation(tile, step).T, jnp.einsum("ptf,pcf->ptc", spread, _weights(kernel))
    )
    parts, first, beyond = [], 0, -(-tile // step) - 1
    for i, j, places in _quarters(tile, step):
        part = pixels[first : first + places.size].reshape(*places.shape, *blocks.shape[2:5], -1)
        widths = [(0, step - own) for own in places.shape]
        parts.append(jnp.pad(part, [*widths, (0, 0), (i, beyond - i), (j, beyond - j), (0, 0)]))
        first += places.size
    dx = _joined(reduce(add, parts))
    return dx[:, padding : rows + k - 1 - padding, padding : columns + k - 1 - padding], dk


convolve.defvjp(_forward, _backward)
