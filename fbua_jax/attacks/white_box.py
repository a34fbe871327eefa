"""The strongest universal perturbation that many white-box attacks find.

A defence can hold against one attack and fall to the next. So every goal is tried on a full and a
coarse grid from five starts, the weaker runs are dropped in rounds, and the last go to a plateau.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import get_args

import jax
import numpy as np

from fbua_jax.attacks import white_box_step as goals
from fbua_jax.attacks.crafting import Crafted
from fbua_jax.core.devices import replicate, spread
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model, Progress, State, silent
from fbua_jax.data import Chips
from fbua_jax.evaluate.classify import predictor
from fbua_jax.evaluate.metrics import margins
from fbua_jax.settings import Norm

VERSION = 2
_STARTS = "uniform", "offset_up", "offset_down", "smooth", "smooth"
_COARSE, _BATCH, _MOST_TARGETS = 12, 32, 10
# Steps, chips a step, chips that judge, and runs kept.
_ROUNDS = (12, 16, 128, 24), (32, _BATCH, 256, 6), (96, _BATCH, 512, 2)
_SPELL, _MOST_SPELLS, _GAIN = 64, 12, 0.002
_STEPS = {norm: partial(goals.step, norm) for norm in get_args(Norm)}


def strongest(
    model: Model, chips: Chips, threat: Threat, seed: int = 0, progress: Progress = silent
) -> Crafted:
    """`chips` are ones that the model gets right."""
    model, rng, side = replicate(model), np.random.default_rng(seed), chips.images.shape[1]
    predict, step, judges = (
        predictor(model),
        spread(_STEPS[threat.norm]),
        rng.permutation(len(chips)),
    )
    targets = rng.permutation(len(chips.classes))[:_MOST_TARGETS].tolist()
    variants = list(
        product([goals.CROSS_ENTROPY, goals.MARGIN, *targets], (side, _COARSE), _STARTS)
    )
    keys = jax.random.split(jax.random.key(seed), len(variants))
    states = [goals.begin(threat, key, side, *own) for key, own in zip(keys, variants, strict=True)]
    done, pulled = 0, False
    planned = _ROUNDS[0][0] * len(states) + 2000

    def advance(state: State, steps: int, batch: int = _BATCH) -> State:
        nonlocal done, pulled
        progress(min(done, planned - 1), planned)
        for rows in rng.integers(len(chips), size=(steps, batch)):
            state.delta.block_until_ready()
            state, info = step(state, model, Batch(chips.images[rows], chips.labels[rows]))
        done, pulled = done + steps, pulled or bool(np.any(info.gradient))
        return state

    def judged(delta: np.ndarray, count: int) -> np.ndarray:
        rows = judges[:count]
        return margins(predict(np.clip(chips.images[rows] + delta, 0, 1)), chips.labels[rows])

    scale = judged(np.zeros(1, np.float32), 128).mean() + 1e-12

    def merit(state: State, count: int) -> float:
        """The share fooled, softened so that it ranks runs which fool nothing yet."""
        own = judged(np.asarray(state.delta), count)
        return float((own < 0).mean() - 0.1 * np.tanh(own / scale).mean())

    for steps, batch, count, kept in _ROUNDS:
        states = [goals.slowed(advance(state, steps, batch), 1.5) for state in states]
        states = sorted(states, key=partial(merit, count=count), reverse=True)[:kept]
    finished = [_to_plateau(state, advance, partial(merit, count=1024)) for state in states]
    delta = np.asarray(max(finished, key=lambda pair: pair[0])[1].delta)
    return Crafted(delta, done, pulled, float((judged(delta, 1024) < 0).mean()))


def _to_plateau(
    state: State, advance: Callable[[State, int], State], merit: Callable[[State], float]
) -> tuple[float, State]:
    """Halve the rate after a spell with no gain, and stop at the second."""
    best, stalls = (merit(state), state), 0
    for _ in range(_MOST_SPELLS):
        state = advance(state, _SPELL)
        reached = merit(state)
        if reached < best[0] + _GAIN:
            state, stalls = goals.slowed(state, 2), stalls + 1
        best = max(best, (reached, state), key=lambda pair: pair[0])
        if stalls == 2:
            break
    return best
