"""What a radar image suffers with no attacker: nine corruptions, each at five severities.

Pixels are read as magnitudes, with range down the rows and azimuth along them. They carry no
phase, so whatever a radar does coherently is done here to their power. The protocol is that of
Hendrycks and Dietterich, Benchmarking Neural Network Robustness to Common Corruptions and
Perturbations, 2019, https://arxiv.org/abs/1903.12261.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fbua_jax.core.draws import normal, quick_key, uniform
from fbua_jax.core.types import Batch, Images

type Image = Float[Array, "h w c"]

SEVERITIES = range(1, 6)
_CELL = 1.5  # pixels to a resolution cell, as in MSTAR
_APERTURE = np.linspace(-1, 1, 129, dtype=np.float32)
_LONGEST_SMEAR = 32  # pixels either way
_GAMMA_PER_DB = 1.04
_SHADOW = 0.1  # of the magnitude
_once = jax.lax.optimization_barrier  # or XLA computes it again for each pixel


class Corruption(NamedTuple):
    apply: Callable[[PRNGKeyArray, Image, Array], Image]  # a key, an image and the parameter
    parameter: str
    values: tuple[float, ...]  # by severity
    keeps_boxes: bool = True  # whether a scene's labels still hold


def _speckle(key: PRNGKeyArray, image: Image, looks: Array) -> Image:
    """Multiply the power by a gamma variable of mean one, drawn as Wilson and Hilferty do."""
    mean, deviation = _once((1 - 1 / (9 * looks), 1 / (3 * jnp.sqrt(looks))))
    root = jnp.maximum(mean + deviation * normal(key, image.shape), 0)
    return image * root * jnp.sqrt(root)


def _thermal_noise(key: PRNGKeyArray, image: Image, snr: Array) -> Image:
    """Add complex Gaussian noise, and take the magnitude."""
    deviation = _once(jnp.sqrt(jnp.mean(image**2) / 10 ** (snr / 10) / 2))
    real, imaginary = deviation * normal(key, (2, *image.shape))
    return jnp.sqrt((image + real) ** 2 + imaginary**2)


def _spread(power: Image, response: Callable[[np.ndarray], Array], axis: int) -> Image:
    """Convolve along an axis with a function of the distance in pixels."""
    places = np.arange(power.shape[axis])
    weights = _once(response(places))[jnp.abs(jnp.subtract.outer(places, places))]
    weights = _once(weights / weights.sum(1, keepdims=True))
    return jnp.moveaxis(jnp.tensordot(weights, power, (1, axis), precision="highest"), 0, axis)


def _resolution(key: PRNGKeyArray, image: Image, width: Array) -> Image:
    """Spread the power by a Gaussian of that full width at half maximum."""

    def response(distances: np.ndarray) -> Array:
        return 0.5 ** jnp.minimum((2 * distances / width) ** 2, 60)

    return jnp.sqrt(_spread(_spread(image**2, response, 0), response, 1))


def _defocus(key: PRNGKeyArray, image: Image, degrees: Array) -> Image:
    """Spread the power in azimuth by the response of an aperture with a quadratic phase error."""
    taper = 0.54 + 0.46 * np.cos(np.pi * _APERTURE)
    aperture = taper * jnp.exp(1j * jnp.deg2rad(degrees) * _APERTURE**2)

    def response(distances: np.ndarray) -> Array:
        waves = np.cos(np.pi / _CELL * np.outer(distances, _APERTURE))
        return jnp.abs((waves * aperture[None]).sum(1)) ** 2 * (distances <= _LONGEST_SMEAR)

    return jnp.sqrt(_spread(image**2, response, 1))


def _interference(key: PRNGKeyArray, image: Image, ratio: Array) -> Image:
    """Add the power of stripes that lie nearly along azimuth, 4 to 16 pixels apart."""
    spacing, tilt, phase = uniform(key, (3,))
    frequency = 2 * jnp.pi / (4 * 4**spacing)
    down = _once(jnp.exp(1j * (frequency * jnp.arange(len(image)) + 2 * jnp.pi * phase)))
    across = _once(jnp.exp(0.4j * (tilt - 0.5) * frequency * jnp.arange(image.shape[1])))
    stripes = jnp.maximum(1 + jnp.outer(down, across).real[..., None], 0)  # rounding can pass −1
    return jnp.sqrt(image**2 + _once(jnp.mean(image**2) * 10 ** (ratio / 10)) * stripes)


def _calibration(key: PRNGKeyArray, image: Image, error: Array) -> Image:
    """Change the gain by so many decibels and the gamma by 4% for each, either way."""
    gain, gamma = jnp.where(uniform(key, (2,)) < 0.5, -error, error)
    return _once(10 ** (gain / 20)) * jnp.exp(_once(_GAMMA_PER_DB**gamma) * jnp.log(image))


def _shift(key: PRNGKeyArray, image: Image, percent: Array) -> Image:
    """Move the image in a random direction by whole pixels, and fill in its reflection."""
    angle = 2 * jnp.pi * uniform(key, ())
    for axis, share in enumerate((jnp.sin(angle), jnp.cos(angle))):
        side = image.shape[axis]
        places = jnp.abs(jnp.arange(side) - jnp.rint(share * side * percent / 100).astype(int))
        image = jnp.take(image, side - 1 - jnp.abs(side - 1 - places), axis, mode="clip")
    return image


def _occlusion(key: PRNGKeyArray, image: Image, percent: Array) -> Image:
    """Cast a rectangular shadow, centred in the middle third of the image."""
    centre = (1 + uniform(key, (2,))) / 3
    rows, columns = (
        jnp.abs((jnp.arange(side) + 0.5) / side - middle) < jnp.sqrt(percent / 100) / 2
        for side, middle in zip(image.shape, centre, strict=False)
    )
    return jnp.where(rows[:, None, None] & columns[None, :, None], _SHADOW * image, image)


def _quantisation(key: PRNGKeyArray, image: Image, bits: Array) -> Image:
    steps = _once(2**bits - 1)
    return jnp.rint(image * steps) / steps


CORRUPTIONS = {
    "speckle": Corruption(_speckle, "looks", (16, 8, 4, 2, 1)),
    "thermal_noise": Corruption(_thermal_noise, "signal to noise, dB", (12, 9, 6, 3, 0)),
    "resolution": Corruption(_resolution, "width of the response, px", (2, 3, 4, 6, 8)),
    "defocus": Corruption(_defocus, "phase error, degrees", (180, 360, 540, 720, 1080)),
    "interference": Corruption(_interference, "interference to signal, dB", (-9, -6, -3, 0, 3)),
    "calibration": Corruption(_calibration, "gain error, dB", (1, 2, 3, 4.5, 6)),
    "shift": Corruption(_shift, "offset, % of the side", (3, 6, 9, 12, 15), keeps_boxes=False),
    "occlusion": Corruption(_occlusion, "area in shadow, %", (0.5, 1, 2, 3, 5), keeps_boxes=False),
    "quantisation": Corruption(_quantisation, "bits", (6, 5, 4, 3, 2)),
}


def corrupt_image(name: str, key: PRNGKeyArray, image: Image, severity: Any) -> Image:
    """Corrupt one image. A severity between two whole ones interpolates the parameter."""
    corruption = CORRUPTIONS[name]
    value = _once(jnp.interp(severity, np.float32(SEVERITIES), np.float32(corruption.values)))
    key = jax.random.fold_in(key, zlib.crc32(name.encode()))
    return corruption.apply(key, image, value).clip(0, 1)


def corrupt(name: str, key: PRNGKeyArray, batch: Batch, severity: Any) -> Images:
    """Corrupt a batch's images. Each image's draws come from its id, at every severity alike."""
    return jax.vmap(partial(corrupt_image, name), (0, 0, None))(
        batch.keys(quick_key(key)), batch.images, severity
    )
