"""The training loop."""

import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fbua_jax.core.checkpoints import Checkpoints
from fbua_jax.core.devices import mesh, using
from fbua_jax.core.plugins import fingerprint
from fbua_jax.core.types import Attack, Batch, Model, PerImage, Progress, silent
from fbua_jax.data import Chips, Scenes
from fbua_jax.errors import InputError, require
from fbua_jax.models import Network, network_of
from fbua_jax.models.network import Unnamed
from fbua_jax.models.saved import weights_digest
from fbua_jax.settings import MAX_SEED, Hardening, Recipe, SceneRecipe
from fbua_jax.train.augment_chips import Draw, chip_batches
from fbua_jax.train.augment_scenes import scene_batches
from fbua_jax.train.defences import Defence, defence_from, named_defence
from fbua_jax.train.detector_defences import detector_defence
from fbua_jax.train.steps import DefenceState, TrainState, compile_steps, defended, schedule, start

STEPS_PER_CALL = 16  # starting a call can cost as much as a step
_SMALL_STATE = 2**26  # bytes, which are saved after every epoch
_SAVED_A_SECOND = 2**22  # bytes of a larger one, on average: 740 MB are saved every 3 minutes
_RAMP = 0.2  # the share of a hardening over which its budget grows from zero


def train(
    model: Model,
    images: Chips | Scenes,
    recipe: Recipe,
    seed: int = 0,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    hardening: Hardening | None = None,
    *,
    attack: PerImage | Attack | None = None,
) -> Model:
    """Train a model on random parts of `images`, and return the result as a new model.

    Args:
        model: One that is not frozen. If its classes have names, those of `images` are matched to
            them; a new model takes the names of `images`.
        images: Chips for a classifier, scenes for a detector. Random shifts use the chips' margin
            around the model's input, or a reflection where they have none.
        recipe: A `SceneRecipe` for a detector.
        seed: Of the order, the augmentation, dropout and the defence.
        checkpoints: A folder in which the latest epoch is kept; for a large model,
            only every few minutes. A later call goes on from there only if its weights,
            images, recipe, seed and hardening are the same.
        progress: Is told the steps done and the steps in all.
        hardening: The defence that perturbs each batch, and its budget: L-infinity, but a root
            mean square for a detector's own defences, which are `pgd`, `noe` and `none`.
        attack: Perturbs each batch in place of the defence that `hardening` names. A universal
            attack takes one step on each batch.
    """
    network = network_of(model)
    require(not network.frozen, "A frozen model cannot be trained; load it with frozen=False.")
    if network.one_device and mesh().size > 1:
        with using(mesh().local_devices[:1]):
            return train(
                model, images, recipe, seed, checkpoints, progress, hardening, attack=attack
            )
    require(len(images), "There are no images to train on.")
    images = _in_classes_of(model, images)
    draw, key = _augmentation(network, images, recipe), jax.random.key(seed)
    per_epoch = -(-len(images) // recipe.batch)
    rates = schedule(recipe, per_epoch * recipe.epochs).reshape(recipe.epochs, per_epoch)
    rates = np.pad(rates, ((0, 0), (0, -per_epoch % STEPS_PER_CALL)), constant_values=-1)
    sample = draw(np.random.default_rng(0), np.zeros((1, 2), int))
    sample = jax.tree.map(lambda x: np.zeros_like(x[0]), sample)
    defence, carried = _defence(network, hardening, attack, key, sample, per_epoch * recipe.epochs)
    state, saved = start(model, recipe, carried), None
    if checkpoints is not None:
        code = _defence_code(defence, network, state, sample) if defence and attack else ""
        settings = images.digest, recipe, seed, hardening, code
        saved = Checkpoints(Path(checkpoints), _run_digest(model, settings))
        state = saved.restore(state)
    steps, due = compile_steps(network, recipe, defence), 0.0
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
            np.isfinite(float(state.loss)),
            f"Training {network.architecture} diverged in epoch {epoch + 1}. "
            "--rate sets a lower learning rate.",
        )
        if saved and (time.monotonic() >= due or epoch + 1 == recipe.epochs):
            saved.save(state)
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
            due = time.monotonic() + size / _SAVED_A_SECOND * (size > _SMALL_STATE)
    return replace(model, variables=state.variables, classes=images.classes)


def _in_classes_of(model: Model, images: Chips | Scenes) -> Chips | Scenes:
    """Label the images by the model's classes, unless those are only numbers."""
    ours, theirs = model.classes, images.classes
    require(
        len(ours) == len(theirs),
        f"The model has {len(ours)} classes ({', '.join(ours)}), but the images have "
        f"{len(theirs)} ({', '.join(theirs)}). Read the data with the model's `classes`, or "
        "create a model for these.",
    )
    numbered = ours == tuple(map(str, range(len(ours)))) and set(ours) != set(theirs)
    keep_labels = ours == theirs or numbered or isinstance(ours, Unnamed)
    return images if keep_labels else images.relabelled(ours)


def _defence(
    network: Network,
    hardening: Hardening | None,
    attack: PerImage | Attack | None,
    key: PRNGKeyArray,
    sample: Batch,
    steps: int,
) -> tuple[Defence | None, DefenceState | None]:
    if hardening is None:
        require(attack is None, "Training under an attack needs its budget: pass `hardening` too.")
        return None, None
    if attack is not None:
        defence = defence_from(attack)
    else:
        defence = (
            detector_defence(hardening.defence) if network.detects else named_defence(hardening)
        )
    key = jax.random.fold_in(key, MAX_SEED)  # apart from the keys of the steps
    memory = defence.init(key, sample.images.shape[1:], hardening.eps)
    return defence, DefenceState(np.float32(hardening.eps), np.float32(_RAMP * steps), memory)


def _defence_code(defence: Defence, network: Network, state: TrainState, batch: Batch) -> str:
    """Hash what a defence computes and starts from, as its name may stand for any attack."""
    first = jax.device_get(state.defence)

    def defend(state: TrainState, key: PRNGKeyArray, batch: Batch) -> Any:
        return defended(defence, network, state, key, batch, None), first

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    return fingerprint(defend, shapes, jax.random.key(0), batch)


def _run_digest(model: Model, settings: tuple) -> str:
    """Hash the model that a run starts from, and its settings."""
    network = network_of(model)
    described = network.architecture, network.size, network.preprocessing, network.options
    content = repr((weights_digest(model), described, settings))
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _augmentation(network: Network, images: Chips | Scenes, recipe: Recipe) -> Draw:
    if network.detects and isinstance(images, Scenes) and isinstance(recipe, SceneRecipe):
        return scene_batches(images, recipe)
    if not network.detects and isinstance(images, Chips):
        return chip_batches(images, network.preprocessing, recipe)
    raise InputError("A classifier trains on Chips, and a detector on Scenes with a SceneRecipe.")
