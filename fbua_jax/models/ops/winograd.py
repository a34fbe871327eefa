"""Convolution of stride 1 with fewer multiplications. Lavin and Gray, Fast Algorithms for
Convolutional Neural Networks, 2016.

Tiles of 6 × 6 pixels and the kernel are evaluated at six points an axis, multiplied there, and
interpolated back. Each of those steps is one matrix product.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.ops.windows import pad

_POINTS = 0, 1, -1, 2, -0.5  # and infinity
_TILE = len(_POINTS) + 1
_AREA = _TILE**2
_MOVE = 24  # moving a number through memory takes as long as so many multiplications


def pays(shape: tuple[int, ...], kernel: tuple[int, ...], padding: int) -> bool:
    """Whether this should beat the direct form, by a count of the work in each."""
    (n, height, width, channels), k, features = shape, kernel[0], kernel[-1]
    if not 1 < k < _TILE:
        return False
    step, rows, columns = _TILE - k + 1, height + 2 * padding - k + 1, width + 2 * padding - k + 1
    tiles = n * -(-rows // step) * -(-columns // step)
    transforms = tiles * ((_AREA + _MOVE) * channels + (step**2 + _MOVE) * features)
    own = _AREA * ((tiles + k * k + 2 * _MOVE) * channels * features + transforms)
    # XLA's convolution runs below the rate of a product, the more so the smaller its kernel.
    return own < n * rows * columns * k * k * channels * features * (1.1 + 72 / (k * features))


@cache
def _evaluation(terms: int) -> np.ndarray:
    """From `terms` × `terms` coefficients to values at the points."""
    axis = np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
    return np.kron(axis, axis)


def _times(matrix: np.ndarray, x: Array) -> Array:
    """Apply `matrix` along the first axis."""
    return (matrix.astype(x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, padding: int) -> Array:
    return _forward(x, kernel, padding)[0]


def _blocks(x: Array, step: int) -> Array:
    """As [row in a block, column in a block, n, blocks down, blocks across, channels]."""
    n, height, _, channels = x.shape
    return x.reshape(n, height // step, step, -1, step, channels).transpose(2, 4, 0, 1, 3, 5)


def _tile_values(x: Array, step: int, down: int, across: int) -> Array:
    """A tile is a block and the first rows and columns of those after it."""
    blocks, places = _blocks(x, step), np.arange(_AREA).reshape(_TILE, _TILE)
    parts, order = [], []
    for i, j in np.ndindex(2 * (-(-_TILE // step),)):
        own = places[i * step :, j * step :][:step, :step]
        part = blocks[: own.shape[0], : own.shape[1], :, i : i + down, j : j + across]
        parts.append(part.reshape(own.size, -1, x.shape[-1]))
        order += own.ravel().tolist()
    return _times(np.linalg.inv(_evaluation(_TILE)).T[:, order], jnp.concatenate(parts))


def _forward(x: Array, kernel: Array, padding: int) -> tuple[Array, tuple]:
    (n, height, width, channels), k = x.shape, len(kernel)
    step, rows, columns = _TILE - k + 1, height + 2 * padding - k + 1, width + 2 * padding - k + 1
    down, across, beyond = -(-rows // step), -(-columns // step), -(-_TILE // step) - 1
    below, right = (down + beyond) * step - height, (across + beyond) * step - width
    x = pad(x, ((padding, below - padding), (padding, right - padding)))
    values = _tile_values(x, step, down, across)
    weights = _times(_evaluation(k), kernel.reshape(k * k, channels, -1))
    y = _times(_evaluation(step).T, values @ weights).reshape(step, step, n, down, across, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(n, step * down, step * across, -1)
    return y[:, :rows, :columns], (values, kernel)


def _backward(padding: int, saved: tuple, g: Array) -> tuple[Array, Array]:
    values, kernel = saved
    (_, rows, columns, features), k = g.shape, len(kernel)
    step = _TILE - k + 1
    blocks = _blocks(pad(g, ((0, -rows % step), (0, -columns % step))), step)
    products = values.swapaxes(1, 2) @ _times(
        _evaluation(step), blocks.reshape(step**2, -1, features)
    )
    return (
        convolve(g, kernel[::-1, ::-1].swapaxes(2, 3), k - 1 - padding),
        _times(_evaluation(k).T, products).reshape(kernel.shape),
    )


convolve.defvjp(_forward, _backward)
