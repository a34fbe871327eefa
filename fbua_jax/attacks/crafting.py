"""The crafting loop: run a universal attack over chips."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched, count, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.core.devices import replicate, spread
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import (
    Attack,
    Batch,
    Delta,
    Models,
    Progress,
    Shape,
    State,
    members,
    silent,
)
from fbua_jax.data import Chips, Scenes
from fbua_jax.data.tiles import tiled
from fbua_jax.errors import require, require_pixels
from fbua_jax.evaluate.classify import adding, predictor, scores
from fbua_jax.evaluate.detect import letterbox
from fbua_jax.settings import Crafting, Size, sides


class Crafted(NamedTuple):
    """A universal perturbation, and how its search ended."""

    delta: np.ndarray
    steps: int
    moved: bool  # false: the attack failed, and δ is only its starting point
    fooled: float | None = None  # share of the crafting chips, of those that the models get right
    goal: float | None = None  # the share at which the attack would have stopped

    @property
    def warning(self) -> str | None:
        if not self.moved:
            return "failed: the perturbation never moved from its start"
        if self.goal is not None and (self.fooled or 0) < self.goal:
            return f"stopped at its limit, short of fooling {self.goal:.0%} of the crafting chips"
        return None


def craft(
    attack: Attack,
    model: Models,
    chips: Chips,
    threat: Threat,
    settings: Crafting | None = None,
    seed: int = 0,
    size: Size | None = None,
    progress: Progress = silent,
    together: int = 1,
    clean: Sequence[np.ndarray] | None = None,
) -> Crafted:
    """Craft a δ for the chips as they are, or enlarged to `size`. It ends within `threat`.

    Up to `together` steps run in one compiled call, which changes only the time that they take.
    Pass each model's logits on the chips as `clean`, if they are at hand.
    """
    settings, rng = settings or Crafting(), np.random.default_rng(seed)
    if settings.chips is not None:
        drawn = rng.permutation(len(chips))[: settings.chips]
        chips, clean = chips.take(drawn), clean and [logits[drawn] for logits in clean]
    size = sides(size or (chips.images.shape[1], chips.images.shape[2]))
    shape = *size, chips.images.shape[3]
    model = replicate(model)
    predictors = [predictor(member) for member in members(model)]
    known = clean or scores(predictors, chips.images)
    right = np.argmax(known, -1) == chips.labels
    require(
        right.any(),
        "The model gets none of the crafting chips right. Check the class order and --scale.",
    )

    def fooled(delta: np.ndarray) -> float:
        logits = scores(predictors, chips.images, adding(delta))
        return float((np.argmax(logits, -1) != chips.labels)[right].mean())

    def batch_of(rows: np.ndarray) -> Batch:
        cached = tuple(logits[rows] for logits in known)
        logits = cached if isinstance(model, tuple) else cached[0]
        return Batch(chips.images[rows % len(chips)], chips.labels[rows], rows >= 0, rows, logits)

    def enough(done: int, delta: Delta) -> bool:
        if not attack.goal or done % per_pass:
            return False
        return fooled(np.asarray(delta)) >= attack.goal

    per_pass = -(-len(chips) // settings.batch)
    steps = count_steps(attack, settings, len(chips))
    batches = map(batch_of, _batches(rng, chips.labels, settings.batch, attack.balance))
    passes = batched(range(steps), per_pass if attack.goal else steps, strict=False)
    counts = [len(call) for each in passes for call in batched(each, together, strict=False)]
    made = _run(attack, model, batches, counts, shape, threat, seed, progress, size, enough)
    return made._replace(fooled=fooled(made.delta), goal=attack.goal)


def craft_on_scenes(
    attack: Attack,
    model: Models,
    scenes: Scenes,
    threat: Threat,
    settings: Crafting,
    seed: int = 0,
    progress: Progress = silent,
) -> Crafted:
    """Craft a square δ against a detector. Scenes meet its top left."""
    scenes = tiled(scenes)
    rng, groups = np.random.default_rng(seed), list(scenes.by_canvas().items())
    side = max(max(canvas) for canvas, _ in groups)
    shares = [len(rows) / len(scenes) for _, rows in groups]

    def draw(_: int) -> Batch:
        canvas, alike = groups[rng.choice(len(groups), p=shares)]
        return letterbox(scenes, rng.choice(alike, settings.batch), canvas)

    batches = map(draw, count())
    counts = [1] * count_steps(attack, settings, len(scenes))  # their canvases differ
    return _run(attack, replicate(model), batches, counts, (side, side, 1), threat, seed, progress)


def _run(
    attack: Attack,
    model: Models,
    batches: Iterator[Batch],
    counts: Sequence[int],
    shape: Shape,
    threat: Threat,
    seed: int,
    progress: Progress,
    size: Size | None = None,
    enough: Callable[[int, Delta], bool] = lambda done, delta: False,
) -> Crafted:
    """Make a call for each of `counts`, of so many steps."""
    step: Any = attack.step  # a protocol, which the type checker does not know to be hashable
    steps, most = spread(steps_of(step, size), axis=1), max(counts)
    state = attack.init(jax.random.key(seed), shape, threat.eps)
    first, done, planned = np.asarray(state.delta), 0, sum(counts)
    pulled = jnp.bool(False)
    for taken in counts:
        progress(done, planned)
        drawn = list(islice(batches, taken))
        stacked = jax.tree.map(lambda *each: np.stack(each), *drawn, *drawn[:1] * (most - taken))
        require_pixels(stacked.images)
        before, (state, pulled) = state, steps(state, pulled, np.int32(taken), model, stacked)
        before.delta.block_until_ready()  # stay one call ahead, so that batches do not pile up
        done += taken
        if enough(done, state.delta):
            break
    last = np.asarray(state.delta)
    require(np.isfinite(last).all(), "The attack's perturbation became NaN. Check its objective.")
    return Crafted(np.asarray(threat.project(last)), done, bool(pulled and (last != first).any()))


@lru_cache(maxsize=8)  # one function for the same settings, so that it compiles once
def steps_of(step: Any, size: Size | None) -> Callable[..., tuple[State, Array]]:
    """A step on each of the first `count` batches, enlarged to `size`; and whether any gradient
    has yet been other than zero.
    """

    def steps(
        state: State, pulled: Array, count: Array, model: Models, batches: Batch, axis_name: Any
    ) -> tuple[State, Array]:
        def one(index: int, carry: tuple[State, Array]) -> tuple[State, Array]:
            batch = jax.tree.map(lambda x: x[index], batches)
            batch = replace(batch, images=resize(batch.images, size)) if size else batch
            state, info = step(carry[0], model, batch, axis_name=axis_name)
            return state, carry[1] | (info.gradient is None or jnp.any(info.gradient))

        start = state, pulled
        return one(0, start) if len(batches) == 1 else lax.fori_loop(0, count, one, start)

    return steps


def count_steps(attack: Attack, settings: Crafting, chips: int) -> int:
    """The most steps that the attack takes on so many chips."""
    return settings.steps or attack.steps or settings.epochs * -(-chips // settings.batch)


def _batches(
    rng: np.random.Generator, labels: np.ndarray, size: int, balance: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """Rows of shuffled batches, without end. −1 fills the last batch of each pass."""
    chosen = np.isin(labels, balance)
    groups = np.flatnonzero(chosen), np.flatnonzero(~chosen)
    require(
        not balance or all(map(len, groups)), "The chips must hold classes to move and to keep."
    )
    while balance:
        yield np.concatenate([rng.choice(group, size // 2) for group in groups])
    while True:
        order = np.pad(rng.permutation(len(labels)), (0, -len(labels) % size), constant_values=-1)
        yield from order.reshape(-1, size)
