"""The compiled part of training: its state, optimiser, gradients and steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.devices import positions, replicate, spread, total
from fbua_jax.core.types import Batch, Model
from fbua_jax.losses import task_loss
from fbua_jax.models import Network
from fbua_jax.settings import MAX_SEED, Recipe
from fbua_jax.train.defences import Defence, TrainStep


class DefenceState(NamedTuple):
    """What a defence carries through training."""

    eps: Any
    ramp: Any  # steps
    memory: Any


class TrainState(NamedTuple):
    """All that a checkpoint holds."""

    variables: Any
    optimizer: Any
    step: Array
    loss: Array
    defence: DefenceState | None = None


Steps = Callable[[TrainState, PRNGKeyArray, np.ndarray, Batch], TrainState]


def make_optimizer(kind: str, decay: float) -> optax.GradientTransformation:
    """Make the optimiser with a rate of one, so that a new schedule compiles nothing."""
    if kind == "sgd":
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(1.0, momentum=0.9))
    return optax.adamw(
        1.0,
        b2=0.99,
        weight_decay=decay,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )


def schedule(recipe: Recipe, steps: int) -> np.ndarray:
    """The learning rate of each step."""
    if recipe.optimizer == "sgd":
        drops = {steps // 2: 0.1, steps * 3 // 4: 0.1}
        rate = optax.piecewise_constant_schedule(recipe.rate, drops)
    else:
        rate = optax.warmup_cosine_decay_schedule(recipe.rate / 25, recipe.rate, steps // 8, steps)
    return np.asarray(rate(np.arange(steps)), np.float32)


def start(model: Model, recipe: Recipe, defence: DefenceState | None = None) -> TrainState:
    """Make the state before the first step, on every device."""
    optimizer = make_optimizer(recipe.optimizer, recipe.decay)
    shapes = jax.eval_shape(optimizer.init, model.variables["params"])
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    # Steps overwrite their state in place, so they get a copy of the caller's weights.
    fresh = TrainState(model.variables, moments, jnp.int32(0), jnp.float32(0), defence)
    return replicate(jax.tree.map(np.array, fresh))


def gradients(
    network: Network,
    smoothing: float,
    variables: Any,
    key: PRNGKeyArray,
    batch: Batch,
    axis_name: str | None = None,
) -> tuple[Array, Any, Any]:
    """The whole batch's mean loss, its gradient, and the new running statistics."""
    batch = replace(batch, ids=positions(len(batch), axis_name))
    rows = total(batch.weights.sum(), axis_name)

    def local_loss(params: Any, part: Batch) -> tuple[Array, Any]:
        output, statistics = network.train(
            {**variables, "params": params},
            part.images,
            weights=part.weights,
            keys=part.keys(key),
            axis_name=axis_name,
        )
        return (task_loss(output, part.labels, smoothing) * part.weights).sum() / rows, statistics

    slope = partial(jax.value_and_grad(local_loss, has_aux=True), variables["params"])
    if network.trains_in_parts:
        each = lax.map(slope, batch.chunked(network.micro_batch))
        (loss, statistics), gradient = jax.tree.map(lambda x: x.sum(0), each)
    else:
        (loss, statistics), gradient = slope(batch)
    loss, gradient = total((loss, gradient), axis_name)
    return loss, gradient, statistics


def defended(
    defence: Defence,
    network: Network,
    state: TrainState,
    key: PRNGKeyArray,
    batch: Batch,
    axis_name: str | None,
) -> tuple[Batch, DefenceState]:
    """Apply the defence to one batch, at the budget that the ramp has reached."""
    carried, model = state.defence, network.bind(state.variables, ())
    assert carried is not None
    eps = carried.eps * jnp.minimum((state.step + 1) / carried.ramp, 1)
    numbered = replace(batch, ids=positions(len(batch), axis_name))
    key = jax.random.fold_in(key, MAX_SEED)  # apart from the keys of dropout
    step = TrainStep(key, model, numbered, eps, carried.memory, axis_name)
    images, memory = defence.perturb(step)
    return replace(batch, images=images), carried._replace(memory=memory)


def compile_steps(network: Network, recipe: Recipe, defence: Defence | None = None) -> Steps:
    """Compile `steps(state, key, rates, batches)`: a step a batch, until a rate is negative."""
    return spread(steps_of(network, recipe, defence), axis=1, donate=True)


def steps_of(
    network: Network, recipe: Recipe, defence: Defence | None = None
) -> Callable[..., TrainState]:
    """Those steps as a pure function, which also takes an `axis_name`."""
    network = replace(network, precision=recipe.precision)
    return _steps(network, recipe.optimizer, recipe.decay, recipe.smoothing, defence)


@lru_cache(maxsize=4)  # one function for the same settings, so that it compiles once
def _steps(
    network: Network, kind: str, decay: float, smoothing: float, defence: Defence | None
) -> Callable[..., TrainState]:
    optimizer = make_optimizer(kind, decay)

    def steps(
        state: TrainState, key: PRNGKeyArray, rates: Array, batches: Batch, axis_name: str | None
    ) -> TrainState:
        def step(index: int, state: TrainState) -> TrainState:
            batch = jax.tree.map(lambda x: x[index], batches)
            step_key, carried = jax.random.fold_in(key, state.step), None
            if defence:
                batch, carried = defended(defence, network, state, step_key, batch, axis_name)
            loss, gradient, statistics = gradients(
                network, smoothing, state.variables, step_key, batch, axis_name
            )
            params = state.variables["params"]
            updates, moments = optimizer.update(gradient, state.optimizer, params)
            params = optax.tree.add_scale(params, rates[index], updates)
            variables = {**state.variables, "params": params, **statistics}
            return TrainState(variables, moments, state.step + 1, loss, carried)

        return lax.fori_loop(0, (rates >= 0).sum(), step, state)

    return steps
