"""One universal attack whose objective and smoothness are arrays, so all variants compile once."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.attacks.controls import control
from fbua_jax.attacks.gradient_uap import mean_gradient
from fbua_jax.core.resizing import along_axes, blurring
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Delta, Info, Model, Models, State
from fbua_jax.losses import Losses

CROSS_ENTROPY, MARGIN = -2, -1  # any other goal is the class to send chips to
_MOMENTS = optax.scale_by_adam(b2=0.99)


class Variant(NamedTuple):
    goal: Any
    blur: Any  # [side, side], applied to the gradient along both axes
    rate: Any  # a share of the budget
    moments: Any


def begin(threat: Threat, key: PRNGKeyArray, side: int, goal: int, grid: int, start: str) -> State:
    """`start` names the control to begin from."""
    delta = control(start, key, (side, side, 1), threat)
    variant = Variant(np.int32(goal), blurring(grid, side), np.float32(0.25), _MOMENTS.init(delta))
    return State(delta, jnp.float32(threat.eps), key, jnp.int32(0), variant)


def slowed(state: State, factor: float) -> State:
    return replace(state, memory=state.memory._replace(rate=state.memory.rate / factor))


def step(
    norm: Any, state: State, model: Models, batch: Batch, axis_name: str | None = None
) -> tuple[State, Info]:
    goal, blur, rate, moments = state.memory

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        return _loss(model(batch.plus(delta[None])).logits, batch.labels, goal)

    loss, gradient = mean_gradient(objective, model, state.delta, batch, axis_name)
    blurred = along_axes(gradient, blur, blur)
    # Scaled, so that Adam's own epsilon cannot swallow the gradient of a saturated model.
    move, moments = _MOMENTS.update(blurred / (jnp.abs(blurred).mean() + 1e-30), moments)
    delta = Threat(norm=norm).project(state.delta - rate * state.eps * move, state.eps)
    memory = Variant(goal, blur, rate, moments)
    return replace(state, delta=delta, count=state.count + 1, memory=memory), Info(loss, gradient)


def _loss(logits: Array, labels: Array, goal: Array) -> Losses:
    """Each term is bounded below, so that fooled chips do not outweigh the rest."""
    classes = jnp.arange(logits.shape[-1])[None]
    own, every = classes == labels[:, None], jax.nn.logsumexp(logits, -1)
    right = jnp.where(own, logits, 0).sum(-1)
    margin = right - jnp.where(own, -jnp.inf, logits).max(-1)
    aimed = every - jnp.where(classes == goal, logits, 0).sum(-1)
    by_goal = [jnp.maximum(right - every, -9), jax.nn.softplus(margin)]
    return jnp.select([goal == CROSS_ENTROPY, goal == MARGIN], by_goal, aimed)
