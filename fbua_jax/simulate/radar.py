"""MSTAR's public radar settings, and the viewing geometry. Lengths are in metres."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, ScalarLike
from scipy.constants import speed_of_light

CENTRE_FREQUENCY = 9.6e9
BANDWIDTH = 591e6
PIXEL = 0.2
SCENE = 128  # pixels a side

# Spatial frequencies count two-way cycles per metre. The band is sampled just finely enough to
# span the scene, and the aperture is as wide as the band, for equal resolution on both axes.
CARRIER = 2 * CENTRE_FREQUENCY / speed_of_light
SAMPLES = round(2 * BANDWIDTH / speed_of_light * SCENE * PIXEL)
BAND = (np.arange(SAMPLES) - SAMPLES // 2) / (SCENE * PIXEL)

# The radar is below the picture, so range falls as the row number grows.
CROSS_RANGES = (np.arange(SCENE) - SCENE // 2) * PIXEL
RANGES = -CROSS_RANGES


class View(NamedTuple):
    """The radar's axes in a vehicle's frame, where x is forward, y left and z up."""

    across: Float[Array, "3"]
    along_ground: Float[Array, "3"]
    to_radar: Float[Array, "3"]


def view_from(azimuth: ScalarLike, depression: ScalarLike) -> View:
    """Angles are in radians. At azimuth 0 a vehicle points up the picture; it turns clockwise."""
    across = jnp.array([jnp.sin(azimuth), -jnp.cos(azimuth), 0])
    along_ground = jnp.array([jnp.cos(azimuth), jnp.sin(azimuth), 0])
    up = jnp.array([0, 0, 1])
    return View(across, along_ground, jnp.sin(depression) * up - jnp.cos(depression) * along_ground)
