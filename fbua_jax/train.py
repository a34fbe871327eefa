"""The training loop."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.augment import random_brightness, random_crops
from fbua_jax.checkpoints import load_tree, save_tree
from fbua_jax.data import Chips
from fbua_jax.devices import is_leader, mesh, positions, replicate, shard, total, tuned_jit
from fbua_jax.errors import require
from fbua_jax.models import Network, network_of
from fbua_jax.settings import Recipe
from fbua_jax.types import Batch, Model, Progress, silent

VERSION = 1  # raise it when the same settings would train other weights
STEPS_PER_CALL = 16  # each call maps its working memory afresh, which costs as much as a step


class Training(NamedTuple):
    variables: Any
    optimizer: Any
    step: Array
    loss: Array


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    if recipe.optimizer == "sgd":
        drops = {steps // 2: 0.1, steps * 3 // 4: 0.1}
        descent = optax.sgd(optax.piecewise_constant_schedule(recipe.rate, drops), momentum=0.9)
        return optax.chain(optax.add_decayed_weights(recipe.decay), descent)
    rate = optax.warmup_cosine_decay_schedule(recipe.rate / 25, recipe.rate, steps // 8, steps)
    return optax.adamw(
        rate,
        b2=0.99,
        weight_decay=recipe.decay,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )


def start(model: Model, optimizer: optax.GradientTransformation) -> Training:
    moments = jax.jit(optimizer.init)(model.variables["params"])
    # Steps overwrite their state in place, so they get a copy of the caller's weights.
    fresh = Training(model.variables, moments, jnp.int32(0), jnp.float32(0))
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
        one_hot = jax.nn.one_hot(batch.labels, output.logits.shape[-1])
        losses = optax.softmax_cross_entropy(output.logits, optax.smooth_labels(one_hot, smoothing))
        return (losses * shares).sum(), statistics

    (loss, statistics), gradient = jax.value_and_grad(own_loss, has_aux=True)(variables["params"])
    loss, gradient = total((loss, gradient), axis_name)
    return loss, gradient, statistics


def compile_steps(
    network: Network, optimizer: optax.GradientTransformation, smoothing: float
) -> Callable[[Training, PRNGKeyArray, int, Batch], Training]:
    """Compile `steps(state, key, count, batches)`: a step on each of the first `count` batches."""

    def steps(
        state: Training, key: PRNGKeyArray, count: int, batches: Batch, axis_name: str | None
    ) -> Training:
        def step(index: int, state: Training) -> Training:
            batch = jax.tree.map(lambda x: x[index], batches)
            step_key = jax.random.fold_in(key, state.step)
            loss, gradient, statistics = gradients(
                network, smoothing, state.variables, step_key, batch, axis_name
            )
            params = state.variables["params"]
            updates, moments = optimizer.update(gradient, state.optimizer, params)
            changed = {"params": optax.apply_updates(params, updates), **statistics}
            return Training({**state.variables, **changed}, moments, state.step + 1, loss)

        return lax.fori_loop(0, count, step, state)

    compiled = tuned_jit(shard(steps, mesh(), axis=1), donate_argnums=0)
    return lambda state, *arguments: compiled(state, *replicate(arguments))


def train(
    model: Model,
    chips: Chips,
    recipe: Recipe,
    seed: int = 0,
    checkpoints: Path | None = None,
    progress: Progress = silent,
) -> Model:
    """Train on random crops of `chips`, going on from the last epoch kept in `checkpoints`."""
    network = network_of(model)
    require(not network.frozen, "A frozen model cannot be trained; load it with frozen=False.")
    crop = network.preprocessing.crop
    require(chips.images.shape[1] >= crop, f"The chips are smaller than the crop of {crop} px.")
    chips = chips.cropped(min(crop + 2 * recipe.shift, chips.images.shape[1]))
    per_epoch = -(-len(chips) // recipe.batch)
    optimizer = make_optimizer(recipe, per_epoch * recipe.epochs)
    state = _resume(start(model, optimizer), checkpoints)
    steps = compile_steps(network, optimizer, recipe.smoothing)
    key = jax.random.key(seed)
    for epoch in range(int(state.step) // per_epoch, recipe.epochs):
        for count, batches in _epoch(np.random.default_rng([seed, epoch]), chips, crop, recipe):
            progress(int(state.step), per_epoch * recipe.epochs)
            state = steps(state, key, count, batches)
        require(
            np.isfinite(state.loss),
            f"Training {network.architecture} diverged in epoch {epoch + 1}. "
            "`fbua train --rate` sets a lower learning rate.",
        )
        _keep(state, checkpoints)
    return replace(model, variables=state.variables, classes=chips.classes)


def _epoch(
    rng: np.random.Generator, chips: Chips, crop: int, recipe: Recipe
) -> Iterator[tuple[int, Batch]]:
    """Stacks of batches, and how many of each count. The last batch wraps around to stay full."""
    order = rng.permutation(len(chips))
    steps = -(-len(chips) // recipe.batch)
    for first in range(0, steps, STEPS_PER_CALL):
        places = first * recipe.batch + np.arange(STEPS_PER_CALL * recipe.batch)
        rows = order[places % len(order)].reshape(STEPS_PER_CALL, -1)
        images = random_crops(rng, chips.images, rows, crop)
        images = random_brightness(rng, images) if recipe.brightness else images
        yield min(STEPS_PER_CALL, steps - first), Batch(images, chips.labels[rows])


def _kept(folder: Path) -> list[Path]:
    # Orbax gives a checkpoint this name only once it is whole.
    return sorted(folder.glob("step-" + "[0-9]" * 9))


def _resume(fresh: Training, folder: Path | None) -> Training:
    kept = _kept(folder) if folder else []
    return replicate(load_tree(kept[-1], fresh)) if kept else fresh


def _keep(state: Training, folder: Path | None) -> None:
    if folder and is_leader():
        save_tree(folder / f"step-{int(state.step):09}", state)
        for older in _kept(folder)[:-1]:
            shutil.rmtree(older)
