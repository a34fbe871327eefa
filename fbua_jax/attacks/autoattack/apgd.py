"""Auto-PGD: gradient ascent with momentum, whose step is halved when the loss stops rising."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.attacks.autoattack.search import Best, Flat, Search, chosen, unit
from fbua_jax.core.draws import normal, quick_key, uniform
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.settings import Norm

_MOMENTUM = 0.25
_RISING = 0.75  # the share of steps that must raise the loss for the step size to stay


class _Point(NamedTuple):
    images: Flat
    gradient: Flat
    loss: Array


class _Ascent(NamedTuple):
    images: Flat  # to be scored next
    previous: Flat
    highest: _Point
    size: Array  # of the step
    loss: Array  # at `previous`
    rises: Array  # of the loss, since the last checkpoint
    to_beat: Array  # the highest loss at that checkpoint, unless the step was halved there


def apgd_ce(steps: int = 100, norm: Norm = "linf") -> PerImage:
    """Auto-PGD on the cross-entropy."""
    return Partial(_program(steps, norm), 0)


def apgd_t(steps: int = 100, targets: int = 9, norm: Norm = "linf") -> PerImage:
    """Auto-PGD on the difference of logits ratio, towards each of the likeliest wrong classes."""
    return Partial(_program(steps, norm), targets)


@cache  # so that both attacks are one compiled program
def _program(steps: int, norm: Norm) -> Any:
    return partial(_apgd, steps, norm == "l2")


def periods(steps: int) -> np.ndarray:
    """For each step, the steps since the last checkpoint if it is one, and otherwise 0."""
    found, period = np.zeros(steps + 1, np.int32), max(22 * steps // 100, 1)
    while (at := found.sum() + period) <= steps:
        found[at] = period
        period = max(period - max(3 * steps // 100, 1), 6 * steps // 100, 1)
    return found


def _loss(search: Search, logits: Array, target: Array, is_targeted: Array) -> Array:
    # The log of the odds against the label rises with the cross-entropy, but does not saturate.
    wrong = jax.nn.logsumexp(jnp.where(search.is_label, -jnp.inf, logits), 1)
    ratio = search.lead(logits, target)
    if logits.shape[1] > 3:
        top = lax.top_k(logits, 4)[0]
        ratio /= top[:, 0] - top[:, 2:].mean(1) + 1e-12
    return jnp.where(is_targeted, ratio, wrong - logits.sum(1, where=search.is_label))


def _apgd(
    steps: int, l2: bool, targets: Any, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any
) -> Images:
    search, checkpoints = Search.of(model, batch, eps, l2), jnp.asarray(periods(steps))

    def step(target: Array, index: Array, best: Best, now: _Ascent) -> tuple[Best, _Ascent]:
        def total(images: Flat) -> tuple[Array, tuple[Array, Array]]:
            logits = search.scores(images)
            losses = _loss(search, logits, target, targets > 0)
            return losses.sum(), (losses, search.margins(logits))

        # The model sees what a file would hold, while small steps add up between the levels.
        seen = jnp.where(search.on_grid, jnp.rint(now.images * 255) / 255, now.images)
        gradient, (loss, margins) = jax.grad(total, has_aux=True)(seen)
        point = _Point(now.images, jnp.nan_to_num(gradient), loss)
        return search.kept(best, seen, margins), _moved(search, now, point, index, checkpoints)

    def run(rank: Array, target: Array, best: Best) -> Best:
        def draw(key: PRNGKeyArray) -> Array:
            key, shape = jax.random.fold_in(key, (targets > 0) + rank), search.clean.shape[1:]
            return normal(key, shape) if l2 else 2 * uniform(key, shape) - 1

        noise, lowest = jax.vmap(draw)(batch.keys(quick_key(key))), jnp.full(len(batch), -jnp.inf)
        images = search.project(search.clean + search.radius * (unit(noise) if l2 else noise))
        size, highest = jnp.full(len(batch), 2 * search.radius), _Point(images, noise, lowest)
        first = _Ascent(images, images, highest, size, -lowest, jnp.zeros(len(batch)), lowest)
        return search.repeat(steps + 1, partial(step, target), best, first)

    return search.for_each_target(jnp.maximum(targets, 1), run).images.reshape(batch.images.shape)


def _moved(search: Search, now: _Ascent, point: _Point, index: Array, periods: Array) -> _Ascent:
    """Take one step from `point`, or at a checkpoint that shows no progress, from the highest."""
    highest = chosen(point.loss > now.highest.loss, point, now.highest)
    rises, is_checkpoint = now.rises + (point.loss > now.loss), periods[index] > 0
    halves = is_checkpoint & ((rises <= _RISING * periods[index]) | (highest.loss <= now.to_beat))
    size = jnp.where(halves, now.size / 2, now.size)
    to_beat = jnp.where(is_checkpoint, jnp.where(halves, -jnp.inf, highest.loss), now.to_beat)
    images, gradient, _ = chosen(halves, highest, point)
    direction = unit(gradient) if search.l2 else jnp.sign(gradient)
    plain = search.project(images + size[:, None] * direction)
    momentum = _MOMENTUM * (index > 0)
    after = search.project((1 - momentum) * plain + momentum * (2 * images - now.previous))
    return _Ascent(after, images, highest, size, point.loss, rises * ~is_checkpoint, to_beat)
