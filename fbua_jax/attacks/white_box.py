"""Search for the strongest universal perturbation with a model's gradients.

What an attack reaches depends mostly on the class that it sends chips to, which is settled in its
first steps. So many short runs come first, the weaker are dropped in rounds, and the best goes on
while it gains.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from fbua_jax.attacks.crafting import Crafted
from fbua_jax.attacks.gradient_check import predicts_changes
from fbua_jax.attacks.searching import Sample
from fbua_jax.attacks.white_box_step import (
    BATCH,
    CROSS_ENTROPY,
    SOFT_ACCURACY,
    Run,
    method_for,
    step,
)
from fbua_jax.core.devices import replicate, spread
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model, Progress, silent
from fbua_jax.data import Chips
from fbua_jax.evaluate.classify import predictor
from fbua_jax.settings import Effort


class _Round(NamedTuple):
    runs: int  # the best so many go on
    steps: int
    judges: int  # chips that rank the results


class _Plan(NamedTuple):
    chips: int
    fields: int  # random smooth starts
    target_starts: int  # starts from which each target class is tried
    first_steps: int
    first_judges: int
    rounds: tuple[_Round, ...]
    repeats: int  # the most times that the last round runs again


_PLANS: dict[Effort, _Plan] = {
    "quick": _Plan(1024, 0, 1, 10, 128, (_Round(2, 30, 256), _Round(1, 150, 256)), 0),
    "standard": _Plan(
        4096, 3, 1, 32, 256, (_Round(6, 100, 1024), _Round(2, 300, 2048), _Round(1, 400, 2048)), 3
    ),
    "thorough": _Plan(
        8192, 8, 3, 48, 512, (_Round(16, 150, 1024), _Round(4, 500, 4096), _Round(1, 800, 4096)), 6
    ),
}
_COARSE, _MOST_TARGETS = 24, 10
_COARSE_RATES, _FINE_RATES, _LATER_RATES = (0.6, 0.35), (0.35, 0.1), (0.2, 0.01)  # of the budget
_LEAST_GAIN = 0.002  # of the chips


class _Misled(Crafted):
    """The result of a search on a model that hides its gradient."""

    @property
    def warning(self) -> str:
        return (
            "failed: the model's gradient is zero or does not predict its scores, as when it "
            "rounds its input, so a stronger perturbation is likely to exist"
        )


def white_box_search(
    model: Model,
    chips: Chips,
    threat: Threat,
    effort: Effort = "standard",
    seed: int = 0,
    progress: Progress = silent,
) -> Crafted:
    """Search for the universal perturbation that fools the most chips.

    Args:
        model: A frozen classifier.
        chips: Training chips. A sample of those that the model gets right is used.
        threat: The budget.
        effort: How many runs are tried, and for how long.
        seed: Of the sample, the starts and the batches.
        progress: Told the steps done, and those planned.

    Returns:
        δ, in whole grey levels if the chips are 8-bit. `moved` is false if the model's gradient
        does not predict how its scores change: a stronger δ is then likely to exist.
    """
    model, rng, plan = replicate(model), np.random.default_rng(seed), _PLANS[effort]
    predict, compiled = predictor(model), spread(step)
    sample = Sample.draw(predict, chips, plan.chips, rng)
    shape = sample.images.shape[1:]
    zero = np.zeros(shape, np.float32)
    if not threat.eps:
        return Crafted(zero, 0, True, 0.0)
    starts = [zero, *sample.starts(threat, seed, plan.fields)]
    trials = [
        *product(starts, [CROSS_ENTROPY]),
        *product(starts[: plan.target_starts], sample.rivals[:_MOST_TARGETS]),
    ]
    done = 0
    planned = plan.first_steps * len(trials) + sum(r.runs * r.steps for r in plan.rounds)

    def batch(rows: np.ndarray) -> Batch:
        return Batch(sample.images[rows], sample.labels[rows])

    def descend(
        delta: np.ndarray, loss: int, grid: int | None, rates: tuple[float, float], steps: int
    ) -> np.ndarray:
        nonlocal done
        run, method = (
            Run(delta, zero),
            replicate(method_for(loss, grid, shape, sample.gain, threat)),
        )
        for rate in np.linspace(*rates, steps, dtype=np.float32):
            progress(min(done, planned - 1), planned)
            rows = rng.integers(len(sample.labels), size=BATCH)
            before, (run, _) = run, compiled(run, method, rate, model, batch(rows))
            np.asarray(before.delta)  # stay one step ahead, so that batches do not pile up
            done += 1
        return np.asarray(run.delta)

    def coarse_to_fine(start: np.ndarray, loss: int) -> np.ndarray:
        coarse = descend(start, loss, _COARSE, _COARSE_RATES, plan.first_steps // 2)
        return descend(coarse, loss, None, _FINE_RATES, plan.first_steps // 2)

    def ranked(deltas: list[np.ndarray], judges: int) -> list[tuple[float, np.ndarray]]:
        merits = [sample.merit(predict, delta, judges) for delta in deltas]
        return sorted(zip(merits, deltas, strict=True), key=lambda pair: -pair[0])

    honest = predicts_changes(model, predict, sample, threat, rng)
    ranking = ranked([coarse_to_fine(*trial) for trial in trials], plan.first_judges)
    for number, (runs, steps, judges) in enumerate(
        plan.rounds + plan.rounds[-1:] * plan.repeats, 1
    ):
        leader = ranking[0][1]  # it stays in, as a softened loss can give up a narrow success
        to_beat = sample.merit(predict, leader, judges)
        kept = [delta for _, delta in ranking[:runs]]
        ranking = ranked(
            [descend(d, SOFT_ACCURACY, None, _LATER_RATES, steps) for d in kept], judges
        )
        gain = ranking[0][0] - to_beat
        if gain < 0:
            ranking.insert(0, (to_beat, leader))
        if number >= len(plan.rounds) and gain < _LEAST_GAIN:
            break
    best = sample.saveable(ranking[0][1], threat)
    return (Crafted if honest else _Misled)(
        best, done, honest, sample.fooled(predict, best, judges)
    )
