"""Defences: what the training loop does to each batch before it learns from it.

They see the model in inference form, so they use its running statistics and leave them alone.
Draws come from `batch.ids`, so the number of devices changes nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax import attacks
from fbua_jax.attacks.gradient import loss_gradient
from fbua_jax.core.devices import total
from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Batch, Delta, Images, Model, PerImage, Shape
from fbua_jax.settings import DefenceName

_GRIDS = 1, 4, 8, 16, 32  # and the pixels themselves; a grid of one is a flat offset
_RUNNING = 8
_SHARERS = 4


class Turn(NamedTuple):
    """What a defence is given for one batch."""

    key: PRNGKeyArray
    model: Model
    batch: Batch
    eps: Array
    memory: Any
    axis_name: str | None


class Defence(NamedTuple):
    disturb: Callable[[Turn], tuple[Images, Any]]  # the images to learn from, and the new memory
    cost: float  # of a step, in plain training steps
    memory: Callable[[Shape], Any] = lambda shape: None


def random_field(key: PRNGKeyArray, shape: Shape) -> Delta:
    """Within a budget of one: a mix of noise at several scales, mostly led by one or two."""
    height, width, channels = shape
    grids = *[(min(grid, height), min(grid, width)) for grid in _GRIDS], (height, width)
    ends = np.cumsum([len(grids), *np.prod(grids, 1) * channels])
    # One draw, as each takes a second to compile.
    mix, *noises = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    pairs = zip(noises, grids, strict=True)
    layers = [resize(noise.reshape(*grid, channels), (height, width)) for noise, grid in pairs]
    field = jnp.tensordot(jax.nn.softmax(2 * mix), jnp.stack(layers), 1)
    return jnp.clip(2 * field / jnp.sqrt((field**2).mean()), -1, 1)


def _fields(turn: Turn, groups: Array) -> Images:
    """One for each group, given for each of its rows. A third of them use the whole budget."""

    def draw(key: PRNGKeyArray) -> Delta:
        field_key, strength_key = jax.random.split(key)
        strength = jnp.minimum(1.5 * jax.random.uniform(strength_key), 1)
        return turn.eps * strength * random_field(field_key, turn.batch.images.shape[1:])

    return jax.vmap(draw)(replace(turn.batch, ids=groups).keys(turn.key))


def _slopes(turn: Turn, deltas: Images, groups: Array, count: int) -> Images:
    """For each of `count` groups, the sign of the gradient of its real rows on all devices."""
    batch = turn.batch
    each = loss_gradient(turn.model, batch, batch.plus(deltas))
    members = jax.nn.one_hot(groups, count).T * batch.weights[None]
    return jnp.sign(total(jnp.tensordot(members, each, 1), turn.axis_name))


def _smooth(turn: Turn) -> tuple[Images, None]:
    return turn.batch.plus(_fields(turn, turn.batch.ids)), None


def _universal(turn: Turn) -> tuple[Images, Images]:
    """Shafahi et al., Universal Adversarial Training, 2020, with several running δ."""
    groups = turn.batch.ids % _RUNNING
    slopes = _slopes(turn, turn.memory[groups], groups, _RUNNING)
    running = jnp.clip(turn.memory + turn.eps / 4 * slopes, -turn.eps, turn.eps)
    return turn.batch.plus(running[groups]), running


def _shared(turn: Turn) -> tuple[Images, None]:
    """Mummadi et al., Defending Against Universal Perturbations With Shared Adversarial Training,
    2019, with one step from a random field."""
    rows = len(turn.batch) * (lax.axis_size(turn.axis_name) if turn.axis_name else 1)
    groups = turn.batch.ids // _SHARERS
    start = _fields(turn, groups)
    slopes = _slopes(turn, start, groups, -(-rows // _SHARERS))
    return turn.batch.plus(jnp.clip(start + turn.eps * slopes[groups], -turn.eps, turn.eps)), None


def _each_by_itself(attack: PerImage, share: float) -> Callable[[Turn], tuple[Images, None]]:
    return lambda turn: (attack(turn.key, turn.model, turn.batch, share * turn.eps), None)


DEFENCES: dict[DefenceName, Defence] = {
    "none": Defence(lambda turn: (turn.batch.images, None), 1),
    "smooth": Defence(_smooth, 1.1),
    "universal": Defence(_universal, 1.7, lambda shape: np.zeros((_RUNNING, *shape), np.float32)),
    "shared": Defence(_shared, 1.8),
    "pgd": Defence(_each_by_itself(attacks.pgd(3), 0.5), 3),
    "noe": Defence(_each_by_itself(attacks.noe(2, 4, whole_budget=True), 1), 3.3),
}
