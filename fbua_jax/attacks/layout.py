"""Patterns that attacks start from, placed by where a mean chip has its shadow and target.

The layout's measures were chosen on development victims. Their unit is the distance from the
shadow's centre (0) to the target's (1), so they hold for any size of chip and direction of look.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.core.resizing import along_axes
from fbua_jax.core.types import Delta

_SHADOW, _TARGET = 0.94, 1.25  # a mean chip's brightness, as a share of its median
_SPECKLE = 1 / 30  # of the side: the blur that evens a mean chip out
_PATCH_CENTRE, _PATCH_REACH, _PATCH_HALF_WIDTH = 0.35, 0.8, 0.6
_FOREGROUND = 1.4  # where the stripes begin
_STRIPES = 22  # periods along a side
_STRIPED_FROM = 12 / 255  # fainter stripes move a model less than the brightness that they cost
_ON_TARGET = 0.5


def layout(chips: Delta, eps: Any) -> Delta:
    """From a sum of chips: a dark patch on bright ground, with stripes in front of the target.

    The patch covers the shadow and most of the target, and so gives both a false outline. The
    stripes are for models that ignore brightness. Values are ±1, but ±0.5 on the target. A channel
    that shows no shadow or no target is 0.
    """
    return jax.vmap(_of_channel, (2, 2, None), 2)(*_shadow_and_target(chips), eps)


def regions(chips: Delta) -> Delta:
    """From a sum of chips: −1 on their shadow, 1 on the ground, and 0 on the target."""
    shadow, target = _shadow_and_target(chips)
    return jnp.select([shadow > 0, target > 0], [-1.0, 0.0], 1.0)


def _shadow_and_target(chips: Delta) -> tuple[Delta, Delta]:
    """How far each pixel is darker than the shadow's threshold, and brighter than the target's."""
    even = along_axes(chips, *map(_gaussian_blur, chips.shape[:2]))
    ground = jnp.median(even, (0, 1), keepdims=True)  # each channel has its own brightness
    return jax.nn.relu(_SHADOW * ground - even), jax.nn.relu(even - _TARGET * ground)


def _of_channel(shadow: Array, target: Array, eps: Any) -> Array:
    pixels = np.indices(shadow.shape)
    first, last = (
        (pixels * weights[None]).sum((1, 2), keepdims=True) / (weights.sum() + 1e-30)
        for weights in (shadow, target)
    )
    squared = ((last - first) ** 2).sum()
    (down, across), (y, x) = (last - first) / jnp.maximum(squared, 1), pixels - first
    along, aside = y * down + x * across, x * down - y * across
    outside = ((along - _PATCH_CENTRE) / _PATCH_REACH) ** 4 + (aside / _PATCH_HALF_WIDTH) ** 4
    is_striped = (along > _FOREGROUND) & (eps >= _STRIPED_FROM)
    signs = jnp.select([outside < 1, is_striped], [-1.0, _stripes(*shadow.shape)], 1.0)
    is_found = shadow.any() & target.any() & (squared >= 1)
    return is_found * signs * jnp.where(target > 0, _ON_TARGET, 1)


def _stripes(height: int, width: int) -> np.ndarray:
    y, x = np.indices((height, width))
    periods = _STRIPES * (y - x) / min(height, width)
    return np.where((periods + 3 / 8) % 1 < 0.5, 1, -1).astype(np.float32)


def _gaussian_blur(side: int) -> np.ndarray:
    pixels = np.arange(side)
    weights = np.exp(-0.5 * ((pixels[:, None] - pixels) / (_SPECKLE * side)) ** 2)
    return weights / weights.sum(1, keepdims=True)
