"""Square attack: a random search by the scores alone, which redraws one square at a time.

Andriushchenko et al., Square Attack: a Query-efficient Black-box Adversarial Attack via Random
Search, 2020, https://arxiv.org/abs/1912.00049.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fbua_jax.attacks.autoattack.search import Best, Flat, Search, chosen, unit
from fbua_jax.core.draws import quick_key, uniform
from fbua_jax.core.types import Batch, Images, Model, PerImage, Shape
from fbua_jax.settings import Norm

type Planes = Float[Array, "c h w"]

_FIRST_AREA = 0.8  # of the image
_HALVED_AFTER = 10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000  # queries
_TILES = 5  # a side, of the first change under L2
_PLACES = 5  # a query's draws: two corners and a transposition. Each channel's sign follows.


def square(queries: int = 5000, norm: Norm = "linf") -> PerImage:
    """Lower each image's margin with so many queries."""
    return partial(_square, queries, norm == "l2")


def _sides(queries: int, height: int, width: int, l2: bool) -> np.ndarray:
    areas = _FIRST_AREA / 2.0 ** np.searchsorted(_HALVED_AFTER, np.arange(queries))
    sides = np.rint(np.sqrt(areas * height * width)).astype(np.int32)
    return (np.maximum(sides, 3) | 1 if l2 else sides).clip(1, min(height, width))


def _signs(draws: Array) -> Array:
    return jnp.where(draws < 0.5, -1.0, 1.0)


def _window(shape: Shape, side: Array, draws: Array) -> tuple[Array, Array, Array]:
    """Rows and columns counted from a random square's corner, and the square's mask."""
    rows, columns = (
        jnp.arange(size) - (draw * (size - side + 1)).astype(int)
        for size, draw in zip(shape[1:], draws, strict=True)
    )
    rows, columns = rows[None, :, None], columns[None, None, :]
    return rows, columns, (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def _bumps(rows: Array, columns: Array, side: Any) -> Array:
    """The paper's pattern for L2: a peak in one half of a square, and a trough in the other."""
    is_upper = rows < side // 2
    middle = jnp.where(is_upper, side // 4, side // 2 + (side - side // 2) // 2)
    ring = jnp.maximum(abs(rows - middle), abs(columns - side // 2))
    # The sum of 1 / k² over the rings from this one out, by its integral.
    return jnp.where(is_upper, 1, -1) * (1 / (ring + 0.6) - 1 / (side // 2 + 1.6))


def _first_change(shape: Shape, l2: bool, key: PRNGKeyArray) -> Planes:
    """Vertical stripes, or under L2 tiles of the pattern, with random signs."""
    channels, height, width = shape
    signs = _signs(uniform(key, shape))
    if not l2:
        return jnp.broadcast_to(signs[:, :1], shape)
    side = max(min(height, width) // _TILES, 2)
    rows, columns = jnp.arange(height)[None, :, None], jnp.arange(width)[None, None, :]
    tiles = signs[jnp.arange(channels)[:, None, None], rows // side, columns // side]
    return unit(tiles * _bumps(rows % side, columns % side, side), None)


def _linf_proposal(side: Array, change: Planes, draws: Array) -> Planes:
    """Set a square to one sign in each channel; to the others, if that would change nothing."""
    inside, signs = _window(change.shape, side, draws[:2])[2], _signs(draws[_PLACES:, None, None])
    return jnp.where(inside, jnp.where((inside & (change != signs)).any(), signs, -signs), change)


def _l2_proposal(side: Array, change: Planes, draws: Array) -> Planes:
    """Empty one square, and spend its share and any unused budget on the pattern in another."""
    rows, columns, filled = _window(change.shape, side, draws[:2])
    either = filled | _window(change.shape, side, draws[2:4])[2]
    bumps = jnp.where(draws[4] < 0.5, _bumps(rows, columns, side), _bumps(columns, rows, side))
    pattern = _signs(draws[_PLACES:, None, None]) * unit(jnp.where(filled, bumps, 0), None)
    direction = unit(pattern + unit(change * filled, (1, 2)), (1, 2))
    unused = jnp.maximum(1 - (change**2).sum(), 0) / len(change)
    share = ((change * either) ** 2).sum((1, 2), keepdims=True) + unused
    return jnp.where(either, direction * jnp.sqrt(share), change)


def _square(
    queries: int, l2: bool, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any
) -> Images:
    search, (count, height, width, channels) = Search.of(model, batch, eps, l2), batch.images.shape
    sides = jnp.asarray(_sides(queries, height, width, l2))
    keys = jax.vmap(jax.random.split)(batch.keys(quick_key(key)))
    draws = jax.vmap(partial(uniform, shape=(queries, _PLACES + channels)))(keys[:, 0])
    propose = jax.vmap(_l2_proposal if l2 else _linf_proposal, (None, 0, 0))

    def applied(changes: Array) -> Flat:
        """Changes are in units of the budget."""
        deltas = search.radius * jnp.moveaxis(changes, 1, -1).reshape(count, -1)
        return (search.clean + deltas).clip(0, 1)

    def step(index: Array, best: Best, now: tuple[Array, Array]) -> tuple[Best, tuple]:
        changes = jnp.where(index > 0, propose(sides[index], now[0], draws[:, index]), now[0])
        margins = search.margins(search.scores(images := applied(changes)))
        if l2:  # what clipping has cut off can be spent elsewhere
            used = ((images - search.clean) / search.radius).reshape(batch.images.shape)
            changes = jnp.moveaxis(jnp.nan_to_num(used), -1, 1)
        return search.kept(best, images, margins), chosen(margins < now[1], (changes, margins), now)

    first = jax.vmap(partial(_first_change, (channels, height, width), l2))(keys[:, 1])
    found = search.repeat(queries, step, search.start, (first, jnp.full(count, jnp.inf)))
    return found.images.reshape(batch.images.shape)
