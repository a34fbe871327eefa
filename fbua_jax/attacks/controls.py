"""Perturbations made with no model at all. An attack has shown something only if it beats them."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat, rms
from fbua_jax.core.types import Batch, Delta, Images, Model, PerImage, Shape
from fbua_jax.errors import require_known

_COARSE_GRID = 8

# Each is drawn for a budget of one.
_PATTERNS = {
    "uniform": lambda key, shape: jax.random.uniform(key, shape, minval=-1, maxval=1),
    "gaussian": lambda key, shape: jax.random.normal(key, shape) / 3,
    "sign": lambda key, shape: jax.random.rademacher(key, shape, jnp.float32),
    "smooth": lambda key, shape: _smooth_field(key, shape),
    "offset_up": lambda key, shape: jnp.ones(shape),
    "offset_down": lambda key, shape: -jnp.ones(shape),
}
CONTROLS = tuple(_PATTERNS)
OFFSETS = ("offset_up", "offset_down")  # no seed changes these


def control(name: str, key: PRNGKeyArray, shape: Shape, threat: Threat) -> Delta:
    """Draw the named control. Under an L2 budget it is scaled to use all of it."""
    require_known("control", name, CONTROLS)
    pattern = _PATTERNS[name](key, shape)
    if threat.norm == "l2":
        pattern /= threat.measure(pattern)
    return threat.project(threat.eps * pattern)


@cache
def noise(name: str = "gaussian") -> PerImage:
    """A control as a per-image attack: drawn afresh for each image, to a root mean square of ε."""
    require_known("control", name, CONTROLS)

    def perturb(key: PRNGKeyArray, model: Model, batch: Batch, eps: Any) -> Images:
        _, height, width, channels = batch.images.shape
        square = max(height, width), max(height, width), channels
        drawn = jax.vmap(lambda key: _PATTERNS[name](key, square)[:height, :width])(batch.keys(key))
        return batch.plus(drawn * eps / rms(drawn, batch))

    return perturb


def _smooth_field(key: PRNGKeyArray, shape: Shape) -> Delta:
    height, width, channels = shape
    field = resize(jax.random.normal(key, (_COARSE_GRID, _COARSE_GRID, channels)), (height, width))
    # Most pixels end at the budget, as an attack's do; a fainter field would be a weak control.
    return jnp.clip(2 * field / field.std(), -1, 1)
