"""The crafting loop: run a universal attack over chips."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import NamedTuple

import jax
import numpy as np

from fbua_jax.core.devices import compile_step, replicate
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Delta, Models, Progress, Shape, members, silent
from fbua_jax.data import Chips, Scenes
from fbua_jax.data.tiles import tiled
from fbua_jax.errors import require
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
) -> Crafted:
    """Craft a δ for the chips as they are, or enlarged to `size`. It ends within `threat`."""
    settings, rng = settings or Crafting(), np.random.default_rng(seed)
    if settings.chips is not None:
        chips = chips.take(rng.permutation(len(chips))[: settings.chips])
    size = sides(size or (chips.images.shape[1], chips.images.shape[2]))
    shape = *size, chips.images.shape[3]
    model = replicate(model)
    predictors = [predictor(member) for member in members(model)]
    clean = scores(predictors, chips.images)
    right = np.argmax(clean, -1) == chips.labels
    require(
        right.any(),
        "The model gets none of the crafting chips right. Check the class order and --scale.",
    )

    def fooled(delta: np.ndarray) -> float:
        logits = scores(predictors, chips.images, adding(delta))
        return float((np.argmax(logits, -1) != chips.labels)[right].mean())

    def batch_of(rows: np.ndarray) -> Batch:
        cached = tuple(logits[rows] for logits in clean)
        logits = cached if isinstance(model, tuple) else cached[0]
        return Batch(
            resize(chips.images[rows % len(chips)], size),
            chips.labels[rows],
            rows >= 0,
            rows,
            logits,
        )

    def enough(done: int, delta: Delta) -> bool:
        if not attack.goal or done % -(-len(chips) // settings.batch):
            return False
        return fooled(np.asarray(delta)) >= attack.goal

    batches = map(batch_of, _batches(rng, chips.labels, settings.batch, attack.balance))
    steps = count_steps(attack, settings, len(chips))
    made = _run(attack, model, batches, steps, shape, threat, seed, progress, enough)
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
    steps = count_steps(attack, settings, len(scenes))
    return _run(attack, replicate(model), batches, steps, (side, side, 1), threat, seed, progress)


def _run(
    attack: Attack,
    model: Models,
    batches: Iterator[Batch],
    steps: int,
    shape: Shape,
    threat: Threat,
    seed: int,
    progress: Progress,
    enough: Callable[[int, Delta], bool] = lambda done, delta: False,
) -> Crafted:
    step = compile_step(attack.step)
    state = attack.init(jax.random.key(seed), shape, threat.eps)
    first, done, pulled = np.asarray(state.delta), 0, False
    for batch in islice(batches, steps):
        progress(done, steps)
        before, (state, info) = state, step(state, model, batch)
        before.delta.block_until_ready()  # stay one step ahead, so that batches do not pile up
        pulled = pulled or info.gradient is None or bool(np.any(info.gradient))
        done += 1
        if enough(done, state.delta):
            break
    last = np.asarray(state.delta)
    require(np.isfinite(last).all(), "The attack's perturbation became NaN. Check its objective.")
    return Crafted(np.asarray(threat.project(last)), done, bool(pulled and (last != first).any()))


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
