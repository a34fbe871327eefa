"""The ground: its mean backscatter, the shadow on it, and speckle."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float, PRNGKeyArray

from fbua_jax.simulate.radar import CROSS_RANGES, RANGES, SCENE, View
from fbua_jax.simulate.solids import blocked

CLUTTERS = ("grass", "mix", "road")


class Terrain(NamedTuple):
    """Mean powers in the image, and spreads of the logarithm of power."""

    grass: float
    road: float
    noise: float
    tufts: float  # spread over about half a metre
    patches: float  # spread over about three metres


def shadow(
    solids: Float[Array, "parts faces 4"], view: View, shift: Float[Array, "2"]
) -> Bool[Array, "scene scene"]:
    """The pixels whose ground the radar cannot see, the vehicle's footprint among them."""
    ground_ranges = (RANGES - shift[1]) / -(view.along_ground @ view.to_radar)
    points = (
        ground_ranges[:, None, None] * view.along_ground
        + (CROSS_RANGES - shift[0])[None, :, None] * view.across
    )
    return blocked(solids, points.reshape(-1, 3), view.to_radar).reshape(SCENE, SCENE)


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

    texture = (0.6 + 0.4 * grassy) * (terrain.tufts * tufts + terrain.patches * patches)
    return (terrain.road + grassy * (terrain.grass - terrain.road)) * jnp.exp(texture)


def speckle(key: PRNGKeyArray, power: Float[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """Independent circular Gaussian reflectivities with the given mean power."""
    real, imaginary = jax.random.normal(key, (2, *power.shape)) * jnp.sqrt(power / 2)[None]
    return jax.lax.complex(real, imaginary)
