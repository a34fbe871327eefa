"""The ground: its mean backscatter, the shadow on it, and speckle."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, PRNGKeyArray
from scipy.ndimage import gaussian_filter1d

from fbua_jax.simulate.radar import CROSS_RANGES, RANGES, SCENE, View
from fbua_jax.simulate.solids import blocked

CLUTTERS = ("grass", "mix", "road")

# Diffraction and the radar's own motion soften a shadow's edge, most along the grazing beam.
_PENUMBRA_RANGE, _PENUMBRA_ACROSS = (
    gaussian_filter1d(np.eye(SCENE), pixels, axis=0) for pixels in (2.0, 0.8)
)


class Terrain(NamedTuple):
    """Mean powers in the image, and spreads of the logarithm of power."""

    grass: float
    road: float
    noise: float
    tufts: float  # spread over about half a metre
    patches: float  # spread over about three metres
    plots: float  # spread from chip to chip


def shadow(
    solids: Float[Array, "parts faces 4"], view: View, shift: Float[Array, "2"]
) -> Bool[Array, "scene scene"]:
    """The pixels whose ground the radar cannot see, the vehicle's footprint among them."""
    ground_ranges = (RANGES - shift[1]) / -(view.along_ground @ view.to_radar)
    points = (
        ground_ranges[:, None, None] * view.along_ground
        + (CROSS_RANGES - shift[0])[None, :, None] * view.across
    )
    return blocked(solids, jnp.reshape(points, (-1, 3)), view.to_radar).reshape(SCENE, SCENE)


def illumination(shadowed: Bool[Array, "scene scene"]) -> Float[Array, "scene scene"]:
    """The share of the ground's power that survives a shadow with soft edges."""
    field = jnp.asarray(_PENUMBRA_RANGE) @ (1.0 - shadowed) @ jnp.asarray(_PENUMBRA_ACROSS.T)
    return field**2


def backscatter(key: PRNGKeyArray, terrain: Terrain) -> Float[Array, "clutters scene scene"]:
    """Mean power of grass, of a road through grass, and of road alone."""
    texture_key, road_key = jax.random.split(key)
    fine, coarse = SCENE // 3, SCENE // 16
    draws = jax.random.normal(texture_key, (len(CLUTTERS), fine + coarse, fine))
    shape = (len(CLUTTERS), SCENE, SCENE)
    tufts = jax.image.resize(draws[:, :fine], shape, "cubic")
    patches = jax.image.resize(draws[:, fine:, :coarse], shape, "cubic")

    turn, place, breadth = jax.random.uniform(road_key, (3,))
    heading, offset, half_width = 2 * jnp.pi * turn, 8 * place, 1.5 + 2 * breadth
    distance = jnp.cos(heading) * CROSS_RANGES[None, :] + jnp.sin(heading) * RANGES[:, None]
    verge = jnp.abs(distance - offset) - half_width + 0.5 * patches[1]
    grassy = jnp.clip(verge + 0.5, 0, 1)
    grassy = jnp.stack([jnp.ones_like(grassy), grassy, jnp.zeros_like(grassy)])

    texture = (0.8 + 0.2 * grassy) * (terrain.tufts * tufts + terrain.patches * patches)
    level = terrain.plots * draws[:, -1:, -1:]
    return (terrain.road + grassy * (terrain.grass - terrain.road)) * jnp.exp(level + texture)


def speckle(key: PRNGKeyArray, power: Float[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """Independent circular Gaussian reflectivities with the given mean power."""
    real, imaginary = jax.random.normal(key, (2, *power.shape)) * jnp.sqrt(power / 2)[None]
    return jax.lax.complex(real, imaginary)
