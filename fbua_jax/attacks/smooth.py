"""The project's own attack: a fixed layout, which smooth steps fit to the substitutes."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from fbua_jax import objectives
from fbua_jax.attacks.controls import control
from fbua_jax.attacks.gradient_uap import initial_state, mean_gradient
from fbua_jax.attacks.layout import layout
from fbua_jax.core.devices import on_cpu, total
from fbua_jax.core.resizing import along_axes, blurring
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Delta, Info, Models, Shape, State, members

_STARTS = "offset_down", "offset_up", "smooth", "smooth"  # of δ on the target
_GRIDS, _STEPS_A_GRID = (12, 24), 16
_PULL = 1.0  # of the layout, beside a gradient whose root mean square is one
_RATE, _MOMENTUM = 0.3, 0.7


class _Runs(NamedTuple):
    deltas: Float[Array, "starts h w c"]
    velocities: Float[Array, "starts h w c"]
    losses: Float[Array, " starts"]  # the judge's, with older batches fading
    chips: Delta  # the sum of all seen


def smooth_uap(threat: Threat) -> Attack:
    """The cosine objective from several starts, coarse to fine, pulled towards `layout`.

    Of a tuple of models the last is not crafted on: it picks the winner among the starts.
    """

    def init(key: PRNGKeyArray, shape: Shape, eps: Any = None) -> State:
        state = initial_state(threat, key, shape, eps)
        starts = zip(_STARTS, jax.random.split(state.key, len(_STARTS)), strict=True)
        unit = replace(threat, eps=1)
        deltas = state.eps * jnp.stack([control(*start, shape, unit) for start in starts])
        runs = _Runs(deltas, jnp.zeros_like(deltas), jnp.zeros(len(deltas)), jnp.zeros(shape))
        return replace(state, memory=runs)

    def step(
        state: State, model: Models, batch: Batch, axis_name: str | None = None
    ) -> tuple[State, Info]:
        runs = state.memory
        chips = runs.chips + total(jnp.tensordot(batch.weights, batch.images, 1), axis_name)
        wanted, stage = layout(chips, state.eps), state.count // _STEPS_A_GRID
        down, across = (
            jnp.stack([blurring(grid, side) for grid in _GRIDS]).take(stage, 0, mode="clip")
            for side in state.delta.shape[:2]
        )

        def advance(run: tuple[Delta, Delta]) -> tuple[Delta, Delta, Array, Info]:
            delta, velocity = run
            delta = jnp.where((state.count == 0) & (abs(wanted) == 1), state.eps * wanted, delta)
            judged, loss, gradient = _losses_and_gradient(model, delta, batch, axis_name)
            slope, info = along_axes(gradient, down, across), Info(loss, gradient)
            slope /= jnp.sqrt((slope**2).mean()) + 1e-30
            velocity = _MOMENTUM * velocity + (1 - _MOMENTUM) * (_PULL * wanted - slope)
            move = _RATE * state.eps * jnp.clip(2 * velocity, -1, 1)
            return threat.project(delta + move, state.eps), velocity, judged, info

        # One vmap, except on a CPU, whose cache holds one start's activations.
        together = None if on_cpu() else len(_STARTS)
        deltas, velocities, judged, infos = lax.map(advance, runs[:2], batch_size=together)
        runs = _Runs(deltas, velocities, _MOMENTUM * runs.losses + judged, chips)
        delta, info = jax.tree.map(lambda x: x[runs.losses.argmin()], (deltas, infos))
        return replace(state, delta=delta, count=state.count + 1, memory=runs), info

    return Attack(init, step, steps=_STEPS_A_GRID * len(_GRIDS))


def _losses_and_gradient(
    model: Models, delta: Delta, batch: Batch, axis_name: str | None
) -> tuple[Array, Array, Delta]:
    """The judge's loss, and the loss and gradient of the others. A lone model is both."""

    def of(part: slice) -> tuple[Array, Delta]:
        clean = batch.clean[part] if isinstance(batch.clean, tuple) else batch.clean
        chosen, cached = members(model)[part], replace(batch, clean=clean)
        return mean_gradient(objectives.cosine, chosen, delta, cached, axis_name)

    if len(members(model)) == 1:
        loss, gradient = of(slice(None))
        return loss, loss, gradient
    return of(slice(-1, None))[0], *of(slice(-1))
