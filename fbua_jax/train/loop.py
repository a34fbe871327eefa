"""The training loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.checkpoints import keep, resume
from fbua_jax.core.devices import mesh, positions, replicate, shard, total, tuned_jit
from fbua_jax.core.types import Batch, Model, Progress, silent
from fbua_jax.data import Chips, Scenes
from fbua_jax.errors import InputError, require
from fbua_jax.losses import task_loss
from fbua_jax.models import Network, network_of
from fbua_jax.settings import MAX_SEED, Hardening, Recipe, SceneRecipe
from fbua_jax.train.augment_chips import Draw, chip_batches
from fbua_jax.train.augment_scenes import scene_batches
from fbua_jax.train.defences import DEFENCES, Defence, Turn

VERSION = 1  # raise it when the same settings would train other weights
STEPS_PER_CALL = 16  # starting a call can cost as much as a step
_RAMP = 0.2  # the share of a hardening over which its budget grows from zero


class Guard(NamedTuple):
    """What a defence carries through training."""

    eps: Any
    ramp: Any  # steps
    memory: Any


class Training(NamedTuple):
    variables: Any
    optimizer: Any
    step: Array
    loss: Array
    guard: Any = None


Steps = Callable[[Training, PRNGKeyArray, np.ndarray, Batch], Training]


def make_optimizer(kind: str, decay: float) -> optax.GradientTransformation:
    """With a rate of one. The schedule is an argument of the steps, so it compiles nothing."""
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


def start(model: Model, recipe: Recipe, guard: Guard | None = None) -> Training:
    optimizer = make_optimizer(recipe.optimizer, recipe.decay)
    shapes = jax.eval_shape(optimizer.init, model.variables["params"])
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    # Steps overwrite their state in place, so they get a copy of the caller's weights.
    fresh = Training(model.variables, moments, jnp.int32(0), jnp.float32(0), guard)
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
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, positions(len(batch), axis_name))
    shares = batch.weights / total(batch.weights.sum(), axis_name)

    def own_loss(params: Any) -> tuple[Array, Any]:
        output, statistics = network.train(
            {**variables, "params": params},
            batch.images,
            weights=batch.weights,
            keys=keys,
            axis_name=axis_name,
        )
        return (task_loss(output, batch.labels, smoothing) * shares).sum(), statistics

    (loss, statistics), gradient = jax.value_and_grad(own_loss, has_aux=True)(variables["params"])
    loss, gradient = total((loss, gradient), axis_name)
    return loss, gradient, statistics


def _defended(
    defence: Defence,
    network: Network,
    state: Training,
    key: PRNGKeyArray,
    batch: Batch,
    axis_name: str | None,
) -> tuple[Batch, Guard]:
    guard, model = state.guard, network.bind(state.variables, ())
    eps = guard.eps * jnp.minimum((state.step + 1) / guard.ramp, 1)
    numbered = replace(batch, ids=positions(len(batch), axis_name))
    key = jax.random.fold_in(key, MAX_SEED)  # apart from the keys of dropout
    images, memory = defence.disturb(Turn(key, model, numbered, eps, guard.memory, axis_name))
    return replace(batch, images=images), guard._replace(memory=memory)


def compile_steps(network: Network, recipe: Recipe, defence: Defence | None = None) -> Steps:
    """`steps(state, key, rates, batches)`: a step on each batch, until a rate is negative."""
    how = recipe.optimizer, recipe.decay, recipe.smoothing
    return _compile_steps(network, *how, defence, mesh())


@lru_cache(maxsize=4)
def _compile_steps(
    network: Network,
    kind: str,
    decay: float,
    smoothing: float,
    defence: Defence | None,
    devices: Mesh,
) -> Steps:
    optimizer = make_optimizer(kind, decay)

    def steps(
        state: Training, key: PRNGKeyArray, rates: Array, batches: Batch, axis_name: str | None
    ) -> Training:
        def step(index: int, state: Training) -> Training:
            batch = jax.tree.map(lambda x: x[index], batches)
            step_key, guard = jax.random.fold_in(key, state.step), None
            if defence:
                batch, guard = _defended(defence, network, state, step_key, batch, axis_name)
            loss, gradient, statistics = gradients(
                network, smoothing, state.variables, step_key, batch, axis_name
            )
            params = state.variables["params"]
            updates, moments = optimizer.update(gradient, state.optimizer, params)
            params = optax.tree.add_scale(params, rates[index], updates)
            variables = {**state.variables, "params": params, **statistics}
            return Training(variables, moments, state.step + 1, loss, guard)

        return lax.fori_loop(0, (rates >= 0).sum(), step, state)

    compiled = tuned_jit(shard(steps, devices, axis=1), donate_argnums=0)
    return lambda state, *arguments: compiled(state, *replicate(arguments))


def train(
    model: Model,
    images: Chips | Scenes,
    recipe: Recipe,
    seed: int = 0,
    checkpoints: Path | None = None,
    progress: Progress = silent,
    hardening: Hardening | None = None,
) -> Model:
    """Train on random parts of `images`, going on from the last epoch kept in `checkpoints`."""
    network = network_of(model)
    require(not network.frozen, "A frozen model cannot be trained; load it with frozen=False.")
    if network.one_device and mesh().size > 1:
        with jax.default_device(jax.local_devices()[0]):
            return train(model, images, recipe, seed, checkpoints, progress, hardening)
    draw = _augmentation(network, images, recipe)
    per_epoch = -(-len(images) // recipe.batch)
    rates = schedule(recipe, per_epoch * recipe.epochs).reshape(recipe.epochs, per_epoch)
    rates = np.pad(rates, ((0, 0), (0, -per_epoch % STEPS_PER_CALL)), constant_values=-1)
    defence, guard = _defence(network, hardening, per_epoch * recipe.epochs)
    state = resume(start(model, recipe, guard), checkpoints)
    steps, key = compile_steps(network, recipe, defence), jax.random.key(seed)
    for epoch in range(int(state.step) // per_epoch, recipe.epochs):
        rng = np.random.default_rng([seed, epoch])
        # The last batch wraps around to stay full.
        order = np.resize(rng.permutation(len(images)), (rates.shape[1], recipe.batch))
        for first in range(0, per_epoch, STEPS_PER_CALL):
            call = slice(first, first + STEPS_PER_CALL)
            batches = draw(rng, order[call])  # while the devices work on the call before
            progress(int(state.step), per_epoch * recipe.epochs)
            state = steps(state, key, rates[epoch, call], batches)
        require(
            np.isfinite(state.loss),
            f"Training {network.architecture} diverged in epoch {epoch + 1}. "
            "--rate sets a lower learning rate.",
        )
        keep(state, checkpoints)
    return replace(model, variables=state.variables, classes=images.classes)


def _defence(
    network: Network, hardening: Hardening | None, steps: int
) -> tuple[Defence | None, Guard | None]:
    if hardening is None:
        return None, None
    require(not network.detects, "These defences are for classifiers; see `fbua ships`.")
    defence = DEFENCES[hardening.defence]
    memory = defence.memory(network.preprocessing.shape)
    return defence, Guard(np.float32(hardening.eps), np.float32(_RAMP * steps), memory)


def _augmentation(network: Network, images: Chips | Scenes, recipe: Recipe) -> Draw:
    if network.detects and isinstance(images, Scenes) and isinstance(recipe, SceneRecipe):
        return scene_batches(images, recipe)
    if not network.detects and isinstance(images, Chips):
        return chip_batches(images, network.preprocessing, recipe)
    raise InputError("A classifier trains on Chips, and a detector on Scenes with a SceneRecipe.")
