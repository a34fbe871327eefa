"""Search for the strongest universal perturbation with a model's gradients."""

from functools import partial
from itertools import product

import numpy as np

from fbua_jax.attacks.crafting import Crafted
from fbua_jax.attacks.gradient_check import predicts_changes
from fbua_jax.attacks.searching import Sample
from fbua_jax.attacks.white_box_step import CROSS_ENTROPY, MARGIN, SOFT_MARGIN, Run, begin, step
from fbua_jax.core.devices import replicate, spread
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model, Progress, silent
from fbua_jax.data import Chips
from fbua_jax.evaluate.classify import predictor
from fbua_jax.settings import Effort

VERSION = 3
_BATCH, _COARSE = 16, 12
_ROUNDS = {  # steps, chips that judge, and runs kept
    "quick": ((8, 128, 2), (100, 512, 1)),
    "standard": ((24, 256, 6), (100, 512, 2), (800, 2048, 1)),
    "thorough": ((100, 256, 8), (300, 512, 3), (1600, 4096, 1)),
}


def white_box_search(
    model: Model,
    chips: Chips,
    threat: Threat,
    effort: Effort = "standard",
    seed: int = 0,
    progress: Progress = silent,
) -> Crafted:
    """Search for the universal perturbation that fools the most chips."""
    model, rng, rounds = replicate(model), np.random.default_rng(seed), _ROUNDS[effort]
    predict, compiled, done = predictor(model), spread(step), 0
    sample = Sample.draw(predict, chips, 4096, rng)
    if not threat.eps:
        return Crafted(np.zeros(sample.images.shape[1:], np.float32), 0, True, 0.0)
    start = partial(begin, threat=threat, margin=sample.margin)
    variants = product(
        sample.starts(threat, seed, 1), (CROSS_ENTROPY, SOFT_MARGIN), (None, _COARSE)
    )
    runs = [start(*variant) for variant in variants]

    def stepped(run: Run, rate: float, rows: np.ndarray) -> tuple[Run, np.ndarray]:
        return compiled(
            run, np.float32(rate), model, Batch(sample.images[rows], sample.labels[rows])
        )

    def advance(run: Run, steps: int) -> Run:
        nonlocal done
        progress(done, done + steps)
        for rate in np.linspace(0.25, 0.02, steps):
            run, _ = stepped(run, rate, rng.integers(len(sample.labels), size=_BATCH))
            run.delta.block_until_ready()
        done += steps
        return run

    def gradient(row: int, delta: np.ndarray) -> np.ndarray:
        return np.asarray(stepped(start(delta, MARGIN, None), 0, np.full(_BATCH, row))[1])

    honest = predicts_changes(gradient, predict, sample, threat.eps, rng)
    for steps, count, kept in rounds:
        runs = [advance(run, steps) for run in runs]
        runs = sorted(runs, key=lambda r: -sample.merit(predict, np.asarray(r.delta), count))[:kept]
    delta = sample.saveable(np.asarray(runs[0].delta), threat)
    return Crafted(delta, done, honest, sample.fooled(predict, delta, 1024))
