"""Convolution of stride 1 with fewer multiplications. Lavin and Gray, Fast Algorithms for
Convolutional Neural Networks, 2016.

Square tiles of the image, and the kernel, are evaluated at as many points an axis as a tile has
pixels, multiplied there, and interpolated back.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import starmap
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.models.ops.products import times, times_transposed, transposed_times, widened
from fbua_jax.models.ops.windows import pad, taps_along, unfused

_POINTS = 0, 1, -1, 2, -0.5, -2, 0.5  # and infinity; more would round too coarsely
_COARSE_TILE = 6
# Measured costs, in multiplications of a matrix product.
_PIXEL = 24  # to transform one value of an image
_READ = 12  # to fetch one weight
_WEIGHT = 80  # to transform one weight
_START = 5e6  # to start the several loops


def best_tile(
    shape: tuple[int, ...],
    kernel: tuple[int, ...],
    padding: int,
    frozen: bool = False,
    coarse: bool = False,
) -> int | None:
    """The side of the tiles that take least work, or None if the direct form takes less.

    With `coarse` numbers, tiles are smaller: each further point multiplies the rounding errors.
    """
    (n, height, width, channels), k, features = shape, kernel[0], kernel[-1]
    rows, columns = height + 2 * padding - k + 1, width + 2 * padding - k + 1
    pixel = _PIXEL * (2 if coarse else 1)  # their products cost half as much

    def work(tile: int | None) -> float:
        if tile is None:
            # XLA's convolution runs below the rate of a product, the more so the fewer its outputs.
            return (n * rows * columns + _READ) * k * k * channels * (features + 16)
        tiles = n * -(-rows // (tile - k + 1)) * -(-columns // (tile - k + 1))
        products = (tiles + _READ + (0 if frozen else _WEIGHT)) * channels * features
        return _START + tile**2 * (products + pixel * tiles * (channels + features))

    return min([None, *range(k + 2, 1 + (_COARSE_TILE if coarse else len(_POINTS) + 1))], key=work)


def transform(kernel: Array, tile: int) -> Array:
    """A kernel's values at the points: [tile, tile, channels, features]."""
    along = _evaluation(len(kernel), tile)
    flat = np.kron(along, along).astype(kernel.dtype) @ kernel.reshape(len(kernel) ** 2, -1)
    return flat.reshape(tile, tile, *kernel.shape[2:])


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(x: Array, weights: Array, k: int, padding: int) -> Array:
    """Correlate `x` with the k × k kernel whose `transform` is `weights`."""
    return _forward(x, weights, k, padding)[0]


@partial(jax.jit, static_argnums=(2, 3))  # so that layers of one shape are traced once
def _forward(x: Array, weights: Array, k: int, padding: int) -> tuple[Array, tuple]:
    pixels, outputs, step = _matrices(len(weights), k)
    values = _to_points(pixels, x, step, padding)
    products = times(_by_point(values), _by_point(weights)).reshape(*values.shape[:-1], -1)
    rows, columns = (length + 2 * padding - k + 1 for length in x.shape[1:3])
    return _from_points(outputs, products, step)[:, :rows, :columns], (values, weights)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(k: int, padding: int, saved: tuple, g: Array) -> tuple[Array, Array]:
    """Each step of `_forward`, transposed. Both gradients share the first."""
    values, weights = saved
    pixels, outputs, step = _matrices(len(weights), k)
    spread = _by_point(_to_points(outputs, g.astype(values.dtype), step, 0))
    products = times_transposed(spread, _by_point(weights)).reshape(values.shape)
    bottom, right = (length + k - 1 - padding for length in g.shape[1:3])
    dx = _from_points(pixels, products, step)[:, padding:bottom, padding:right]
    dw = transposed_times(_by_point(values), spread).reshape(weights.shape)
    return dx.astype(values.dtype), dw.astype(weights.dtype)


convolve.defvjp(_forward, _backward)


def _matrices(tile: int, k: int) -> tuple[np.ndarray, np.ndarray, int]:
    """To the points, from a tile's pixels and from its outputs; and the step between tiles."""
    step = tile - k + 1
    return np.linalg.inv(_evaluation(tile, tile)).T, _evaluation(step, tile), step


def _evaluation(terms: int, tile: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS[: tile - 1], terms, increasing=True), np.eye(terms)[-1]])


def _by_point(x: Array) -> Array:
    return x.reshape(len(x) ** 2, -1, x.shape[-1])


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int, dtype: Any = None) -> Array:
    """`matrix` times a vector of arrays, along a new `axis`. As a loop, it transposes for free."""
    parts = list(map(widened, parts))
    columns = matrix.T.astype(parts[0].dtype).reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    pairs = zip(parts, columns, strict=True)
    mixed = reduce(add, (jnp.expand_dims(part, axis) * column for part, column in pairs))
    return unfused(mixed.astype(dtype or mixed.dtype))


def _to_points(matrix: np.ndarray, x: Array, step: int, padding: int) -> Array:
    """Tiles that start `step` apart, as [point down, point across, n, down, across, channels]."""
    side = matrix.shape[1]
    rows, columns = ((padding, padding + (side - n - 2 * padding) % step) for n in x.shape[1:3])
    strips = _mix(matrix, taps_along(unfused(pad(x, (rows, columns))), 1, side, step), 2)
    across = [jnp.moveaxis(tap, 2, 0) for tap in taps_along(strips, 3, side, step)]
    return _mix(matrix, across, 1, x.dtype)


def _from_points(matrix: np.ndarray, values: Array, step: int) -> Array:
    """The transpose of `_to_points`."""
    strips = _joined(_mix(matrix.T, jnp.unstack(values, axis=1), 4), 3, step)
    return _joined(_mix(matrix.T, jnp.unstack(strips), 2), 1, step)


def _joined(tiles: Array, axis: int, step: int) -> Array:
    """Lay out the tiles along `axis`, whose pixels are along the next. Overlaps add up."""
    blocks = jnp.split(tiles, np.arange(step, tiles.shape[axis + 1], step), axis + 1)

    def shifted(by: int, block: Array) -> Array:
        widths = [(0, 0)] * block.ndim
        widths[axis : axis + 2] = (by, len(blocks) - 1 - by), (0, step - block.shape[axis + 1])
        return jnp.pad(block, widths)

    if len(blocks) > 1:
        tiles = unfused(reduce(add, starmap(shifted, enumerate(blocks))))
    return lax.collapse(tiles, axis, axis + 2)
