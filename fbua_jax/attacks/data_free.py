"""Universal attacks that need no labels: they excite every layer of the network."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fbua_jax import objectives
from fbua_jax.attacks.gradient_uap import Optimizer, universal
from fbua_jax.core.devices import positions
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Info, Models, Shape, State
from fbua_jax.errors import require_known

Prior = Literal["none", "range", "data"]

_RANGE_MEAN, _RANGE_STD = 0.15, 0.15  # about those of simulated chips
_HALVING_PERIOD = 300


def fff(threat: Threat, optimizer: Optimizer = None) -> Attack:
    """Raise the mean activation of every layer on δ alone, and halve δ every 300 steps.

    Mopuri et al., Fast Feature Fool, 2017.
    """

    def due(state: State, saturated: Array, before: Array) -> Array:
        return (state.count > 0) & (state.count % _HALVING_PERIOD == 0)

    attack = _activation_attack(objectives.mean_activation, due, "none", threat, optimizer)
    return attack._replace(steps=2 * _HALVING_PERIOD)


def gd_uap(threat: Threat, optimizer: Optimizer = None, prior: Prior = "none") -> Attack:
    """Raise the norm of every layer's activations.

    Mopuri et al., Generalizable Data-Free Objective for Crafting Universal Adversarial
    Perturbations, 2019. δ is halved once most of it is at the budget and that share has settled.

    The network sees δ alone (`none`), on Gaussian images (`range`), or on the chips (`data`).
    """
    require_known("prior", prior, get_args(Prior))

    def due(state: State, saturated: Array, before: Array) -> Array:
        return (saturated > 0.5) & (jnp.abs(saturated - before) < 1e-5)

    return _activation_attack(objectives.euclidean, due, prior, threat, optimizer)._replace(
        steps=300
    )


def _activation_attack(
    strength: objectives.Strength,
    halving_due: Callable[[State, Array, Array], Array],
    prior: Prior,
    threat: Threat,
    optimizer: Optimizer,
) -> Attack:
    objective = objectives.spurious(strength, on_images=prior != "none")
    inner = universal(objective, threat, optimizer, random_start=True)

    def init(key: PRNGKeyArray, shape: Shape, eps: Any = None) -> State:
        state = inner.init(key, shape, eps)
        return replace(state, memory=(state.memory, jnp.zeros(())))

    def step(
        state: State, model: Models, batch: Batch, axis_name: str | None = None
    ) -> tuple[State, Info]:
        moments, before = state.memory
        saturated = jnp.mean(jnp.abs(state.delta) >= state.eps)
        # Halving before the update, not after, so that a run never ends on a halved δ.
        delta = jnp.where(halving_due(state, saturated, before), state.delta / 2, state.delta)
        if prior == "none":
            batch, axis_name = Batch(jnp.zeros_like(delta)[None], None), None
        elif prior == "range":
            batch = replace(batch, images=_gaussian_images(state, len(batch), axis_name))
        state, info = inner.step(
            replace(state, delta=delta, memory=moments), model, batch, axis_name
        )
        return replace(state, memory=(state.memory, saturated)), info

    return Attack(init, step, replicated=prior == "none")


def _gaussian_images(state: State, rows: int, axis_name: str | None) -> Array:
    def draw(position: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(state.key, state.count), position)
        return jnp.clip(_RANGE_MEAN + _RANGE_STD * jax.random.normal(key, state.delta.shape), 0, 1)

    return jax.vmap(draw)(positions(rows, axis_name))
