"""The project's own attack. What transfers between SAR classifiers is smooth."""

import jax
import jax.numpy as jnp
import optax

from fbua_jax import objectives
from fbua_jax.attacks.descent import universal
from fbua_jax.threat import Threat, resize
from fbua_jax.types import Attack, Batch, Delta, Model

_RATE = 0.02


def smooth_uap(threat: Threat, grid: int = 16) -> Attack:
    """The cosine objective, with its gradient blurred to what a `grid` × `grid` image can hold.

    The objective sees δ without its mean, so a flat change of brightness earns nothing.
    """

    def objective(model: Model, delta: Delta, batch: Batch) -> objectives.Losses:
        return objectives.cosine(model, delta - delta.mean(), batch)

    def blur(gradient: Delta, delta: Delta) -> Delta:
        def enlarge(coarse: Delta) -> Delta:
            return resize(coarse, len(gradient))

        cells = min(grid, len(gradient))
        shrink = jax.linear_transpose(enlarge, jnp.zeros((cells, cells, gradient.shape[-1])))
        return enlarge(shrink(gradient)[0] / shrink(jnp.ones_like(gradient))[0])

    optimizer = optax.chain(optax.stateless(blur), optax.adam(_RATE))
    return universal(objective, threat, optimizer, random_start=True)
