"""Defences: what the training loop does to each batch before it learns from it.

They see the model in inference form, so they use its running statistics and leave them alone.
Draws come from `batch.ids`, so the number of devices changes nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax import attacks
from fbua_jax.attacks.gradient import loss_gradient
from fbua_jax.core.devices import total
from fbua_jax.core.draws import normal, quick_key, uniform
from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Attack, Batch, Delta, Images, Model, PerImage, Shape, State
from fbua_jax.errors import require, require_known
from fbua_jax.evaluate.corruptions import CORRUPTIONS, SEVERITIES, corrupt_image
from fbua_jax.settings import SIGMA, Hardening

_GRIDS = 1, 4, 8, 16, 32  # and the pixels themselves; a grid of one is a flat offset
_RUNNING_DELTAS = 8
_GROUP_SIZE = 4
_FIELD = 16 / 255  # the most that a field changes a pixel under `corruptions`, whatever the budget
_CORRUPTIONS_A_CHIP = 1.5  # on average
_ATTACK_COST = 3.0  # assumed for an attack that is used as a defence


class TrainStep(NamedTuple):
    """The arguments of a defence: one batch, with the model and the budget at that step."""

    key: PRNGKeyArray
    model: Model
    batch: Batch
    eps: Array
    memory: Any
    axis_name: str | None


class Defence(NamedTuple):
    """A pure function that perturbs each training batch, and the memory that it starts with."""

    perturb: Callable[[TrainStep], tuple[Images, Any]]  # the images to learn from, and new memory
    cost: float = _ATTACK_COST  # of a step, in plain training steps
    init: Callable[[PRNGKeyArray, Shape, float], Any] = lambda key, shape, eps: None
    time: float = 1.5  # that it trains for by default, in plain trainings


def random_field(key: PRNGKeyArray, shape: Shape) -> Delta:
    """Draw a mix of noise at several scales, mostly led by one or two, within a budget of one."""
    height, width, channels = shape
    grids = *[(min(grid, height), min(grid, width)) for grid in _GRIDS], (height, width)
    ends = np.cumsum([len(grids), *np.prod(grids, 1) * channels])
    # One draw, as each takes a second to compile.
    mix, *noises = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    pairs = zip(noises, grids, strict=True)
    layers = [resize(noise.reshape(*grid, channels), (height, width)) for noise, grid in pairs]
    field = jnp.tensordot(jax.nn.softmax(2 * mix), jnp.stack(layers), 1)
    return jnp.clip(2 * field / jnp.sqrt((field**2).mean()), -1, 1)


def _random_fields(step: TrainStep, groups: Array) -> Images:
    """Draw a field for each group, repeated for its rows. A third use the whole budget."""

    def draw(key: PRNGKeyArray) -> Delta:
        field_key, strength_key = jax.random.split(key)
        strength = jnp.minimum(1.5 * jax.random.uniform(strength_key), 1)
        return step.eps * strength * random_field(field_key, step.batch.images.shape[1:])

    return jax.vmap(draw)(replace(step.batch, ids=groups).keys(step.key))


def _gradient_signs(step: TrainStep, deltas: Images, groups: Array, count: int) -> Images:
    """For each of `count` groups, the sign of the gradient of its real rows on all devices."""
    batch = step.batch
    each = loss_gradient(step.model, batch, batch.plus(deltas))
    members = jax.nn.one_hot(groups, count).T * batch.weights[None]
    return jnp.sign(total(jnp.tensordot(members, each, 1), step.axis_name))


def _smooth(step: TrainStep) -> tuple[Images, None]:
    return step.batch.plus(_random_fields(step, step.batch.ids)), None


def _universal(step: TrainStep) -> tuple[Images, Images]:
    """Step several running δ on the batch, and add them.

    Shafahi et al., Universal Adversarial Training, 2020, which has one.
    """
    groups = step.batch.ids % _RUNNING_DELTAS
    signs = _gradient_signs(step, step.memory[groups], groups, _RUNNING_DELTAS)
    running = jnp.clip(step.memory + step.eps / 4 * signs, -step.eps, step.eps)
    return step.batch.plus(running[groups]), running


def _zero_deltas(key: PRNGKeyArray, shape: Shape, eps: float) -> np.ndarray:
    return np.zeros((_RUNNING_DELTAS, *shape), np.float32)


def _shared(step: TrainStep) -> tuple[Images, None]:
    """Give each few chips one δ, by a gradient step from a random field.

    Mummadi et al., Defending Against Universal Perturbations With Shared Adversarial Training,
    2019.
    """
    rows = len(step.batch) * (lax.axis_size(step.axis_name) if step.axis_name else 1)
    groups = step.batch.ids // _GROUP_SIZE
    start = _random_fields(step, groups)
    signs = _gradient_signs(step, start, groups, -(-rows // _GROUP_SIZE))
    return step.batch.plus(jnp.clip(start + step.eps * signs[groups], -step.eps, step.eps)), None


def _smoothing(sigma: float, step: TrainStep) -> tuple[Images, None]:
    """Add Gaussian noise, unclipped, as the certificate does. A quarter of the chips get less.

    Cohen et al., Certified Adversarial Robustness via Randomized Smoothing, 2019.
    """

    def noisy(key: PRNGKeyArray, image: Array) -> Array:
        strength = jnp.minimum(4 * uniform(jax.random.fold_in(key, 0), (1, 1, 1)), 1)
        return image + sigma * strength * normal(jax.random.fold_in(key, 1), image.shape)

    return jax.vmap(noisy)(step.batch.keys(quick_key(step.key)), step.batch.images), None


def _corruptions(left_out: tuple[str, ...], step: TrainStep) -> tuple[Images, None]:
    """Add a random field, then each corruption by chance, so that most chips get one or two.

    The fields and the mixtures are there for the kinds that training never meets.
    """
    names = [name for name in CORRUPTIONS if name not in left_out]

    def corrupted(key: PRNGKeyArray, image: Array) -> Array:
        chances, shares = uniform(key, (2, len(names)))
        for name, chance, share in zip(names, chances, shares, strict=True):
            changed = corrupt_image(name, key, image, 0.5 + len(SEVERITIES) * share)
            is_drawn = chance * len(names) < _CORRUPTIONS_A_CHIP
            image = lax.optimization_barrier(jnp.where(is_drawn, changed, image))
        return image

    field_key, key = jax.random.split(step.key)
    images, _ = _smooth(step._replace(key=field_key, eps=jnp.float32(_FIELD)))
    return jax.vmap(corrupted)(step.batch.keys(quick_key(key)), images), None


def _per_image(attack: PerImage, share: float) -> Callable[[TrainStep], tuple[Images, None]]:
    return lambda step: (attack(step.key, step.model, step.batch, share * step.eps), None)


DEFENCES: dict[str, Defence] = {
    "none": Defence(lambda step: (step.batch.images, None), 1),
    "smooth": Defence(_smooth, 1.1),
    "universal": Defence(_universal, 1.7, _zero_deltas),
    "shared": Defence(_shared, 1.8),
    "per_image": Defence(_per_image(attacks.pgd(4), 1), 3.7, time=5.5),
    "corruptions": Defence(partial(_corruptions, ()), 1.3, time=2),
    "smoothing": Defence(partial(_smoothing, SIGMA), 1),
    "pgd": Defence(_per_image(attacks.pgd(3), 0.5), 3),
    "noe": Defence(_per_image(attacks.noe(2, 4, whole_budget=True), 1), 3.3),
}


@cache  # one object for the same settings, so that its steps compile once
def _configured(name: str, sigma: float, left_out: tuple[str, ...]) -> Defence:
    require_known("defence", name, DEFENCES)
    for kind in left_out:
        require_known("corruption", kind, CORRUPTIONS)
    require(CORRUPTIONS.keys() - left_out, "--leave-out must leave a corruption to train on.")
    perturb = {
        "smoothing": partial(_smoothing, sigma),
        "corruptions": partial(_corruptions, left_out),
    }
    return DEFENCES[name]._replace(perturb=perturb.get(name, DEFENCES[name].perturb))


def named_defence(hardening: Hardening) -> Defence:
    """Look up a built-in defence, and give it its settings."""
    return _configured(hardening.defence, hardening.sigma, hardening.left_out)


def defence_epochs(name: str, plain: int) -> int:
    """The usual epochs under a defence, from those of plain training. An attack counts as `pgd`."""
    defence = DEFENCES.get(name, DEFENCES["pgd"])
    return round(plain * defence.time / defence.cost)


def defence_from(attack: PerImage | Attack) -> Defence:
    """Make any attack a defence. Its changes are clipped to the budget, whatever it returns."""
    return _from_universal(attack) if isinstance(attack, Attack) else _from_per_image(attack)


def _from_per_image(attack: PerImage) -> Defence:
    def perturb(step: TrainStep) -> tuple[Images, None]:
        clean = step.batch.images
        images = attack(step.key, step.model, _complete_batch(step), step.eps)
        require(
            images.shape == clean.shape,
            f"An attack must return images of shape {list(clean.shape)}; got {list(images.shape)}.",
        )
        return step.batch.plus(jnp.clip(images - clean, -step.eps, step.eps)), None

    return Defence(perturb)


def _from_universal(attack: Attack) -> Defence:
    """Carry the attack's state through training: take one step on each batch, then add δ."""

    def perturb(step: TrainStep) -> tuple[Images, State]:
        shape = step.batch.images.shape[1:]
        like = jax.eval_shape(lambda: attack.init(step.key, shape, step.eps))
        state = replace(_with_keys(step.memory, like), eps=step.eps)
        state, _ = attack.step(state, step.model, _complete_batch(step), step.axis_name)
        delta = jnp.clip(state.delta, -step.eps, step.eps)
        return step.batch.plus(delta[None]), _without_keys(state)

    return Defence(
        perturb, init=lambda key, shape, eps: _without_keys(attack.init(key, shape, eps))
    )


def _complete_batch(step: TrainStep) -> Batch:
    """The batch with all that crafting gives an attack. XLA drops what goes unused."""
    batch = step.batch
    return replace(batch, mask=batch.weights > 0, clean=step.model(batch.images).logits)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(state: State) -> State:
    """Turn random keys into plain numbers, which a checkpoint can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else jnp.asarray(x), state)


def _with_keys(state: State, like: State) -> State:
    return jax.tree.map(lambda x, y: jax.random.wrap_key_data(x) if _is_key(y) else x, state, like)
