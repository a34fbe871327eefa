"""Image formation. In the far field, back-projection is a Fourier sum along each axis."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Complex, PRNGKeyArray, ScalarLike, UInt8

from fbua_jax.simulate.radar import BAND, CROSS_RANGES, SAMPLES

PHASE_NOISE = 0.15  # radians, from pulse to pulse


@cache
def _focus() -> np.ndarray:
    """Weights and sums one axis of a phase history, so that a unit point has a unit peak."""
    window = scipy.signal.windows.taylor(SAMPLES, nbar=4, sll=35)  # imported here: it takes seconds
    return np.exp(2j * np.pi * np.outer(CROSS_RANGES, BAND)) * window / window.sum()


@cache
def _spread() -> np.ndarray:
    """Measures one axis of a grid of points and focuses it, keeping the power of white noise.

    It is real because the window is symmetric.
    """
    spread = (_focus() @ np.exp(-2j * np.pi * np.outer(BAND, CROSS_RANGES))).real
    return spread / np.linalg.norm(spread[0])


def with_phase_noise(
    key: PRNGKeyArray, history: Complex[Array, "frequency angle"]
) -> Complex[Array, "frequency angle"]:
    """What motion compensation leaves behind. It smears bright returns across the picture."""
    return history * jnp.exp(1j * PHASE_NOISE * jax.random.normal(key, (1, history.shape[1])))


def form_image(history: Complex[Array, "frequency angle"]) -> Complex[Array, "scene scene"]:
    """Focus a phase history with Taylor weighting."""
    # Conjugating negates the coordinate: range runs against the row number.
    return jnp.asarray(_focus().conj()) @ history @ jnp.asarray(_focus().T)


def image_of_ground(ground: Complex[Array, "*n scene scene"]) -> Complex[Array, "*n scene scene"]:
    """The image of one scatterer a pixel, with no need to go through its phase history."""
    spread = jnp.asarray(_spread())
    return jax.lax.complex(spread @ ground.real @ spread, spread @ ground.imag @ spread)


def display(
    image: Complex[Array, "*n scene scene"], white: ScalarLike
) -> UInt8[Array, "*n scene scene"]:
    """Grey levels linear in magnitude, saturating `white` deviations above each image's mean."""
    magnitude = jnp.sqrt(image.real**2 + image.imag**2)
    mean, deviation = (f(magnitude, (-2, -1), keepdims=True) for f in (jnp.mean, jnp.std))
    return jnp.round(255 * jnp.minimum(magnitude / (mean + white * deviation), 1)).astype(jnp.uint8)
