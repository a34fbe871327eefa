"""Search for the strongest universal perturbation with class scores alone.

Gradients are estimated by evolution strategies (Ilyas et al., Black-box Adversarial Attacks with
Limited Queries and Information, 2018), on coarse grids: few dimensions matter, so few queries do.
"""

from functools import partial

import numpy as np

from fbua_jax.attacks.crafting import Crafted
from fbua_jax.attacks.searching import Sample
from fbua_jax.core.resizing import interpolation
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress, silent
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Predictor
from fbua_jax.settings import Effort

QUERIES: dict[Effort, int] = {"quick": 10_000, "standard": 50_000, "thorough": 200_000}
_MIN_QUERIES = 1000
_PAIRS = 32  # chips a step; each is queried twice, along a direction of its own
_FIELDS, _STARTS = 8, 4
_STAGES = (6, 0.06), (12, 0.25), (24, 0.35)  # grid, and share of the queries; the first, a start
_SAMPLE, _JUDGES = 0.04, 0.005  # shares of the queries that find the chips, and judge one δ
_PROBE, _FIRST_RATE, _LAST_RATE = 0.25, 0.25, 0.05  # shares of the budget
_MOMENTUM = 0.8


class _Unguided(Crafted):
    """The result of a search on a model whose scores showed no slope."""

    @property
    def warning(self) -> str:
        return (
            "failed: small changes never moved the model's scores, as when it gives only labels, "
            "so a stronger perturbation is likely to exist"
        )


def check_queries(queries: int) -> None:
    require(queries >= _MIN_QUERIES, f"--queries must be {_MIN_QUERIES} or more; got {queries}.")


def query_search(
    predict: Predictor,
    chips: Chips,
    threat: Threat,
    effort: Effort = "standard",
    seed: int = 0,
    progress: Progress = silent,
    queries: int | None = None,
) -> Crafted:
    """Search for the universal perturbation that fools the most chips, without gradients.

    Args:
        predict: Takes images and returns class scores.
        chips: Training chips. A sample of those that the model gets right is used.
        threat: The budget.
        effort: Sets the number of queries, as in `QUERIES`.
        seed: Of the sample, the starts and the directions.
        progress: Told the queries used, and the most.
        queries: The most images to ask about, in place of the effort's number.

    Returns:
        δ, with the number of images asked about as `steps`. `moved` is false if no answer showed
        a slope, as when a model gives only labels.
    """
    queries = QUERIES[effort] if queries is None else queries
    check_queries(queries)
    rng, used, sloped = np.random.default_rng(seed), 0, False

    def ask(images: np.ndarray) -> np.ndarray:
        nonlocal used
        progress(used, queries)
        used += len(images)
        return predict(images)

    sample = Sample.draw(ask, chips, min(int(_SAMPLE * queries), 4096), rng)
    height, width, channels = shape = sample.images.shape[1:]
    if not threat.eps:
        return Crafted(np.zeros(shape, np.float32), used, True, 0.0)
    judges = min(int(_JUDGES * queries), 512)
    merit = partial(sample.merit, ask, count=judges)

    def refine(delta: np.ndarray, grid: int, share: float) -> np.ndarray:
        nonlocal sloped
        tall, wide = (interpolation(min(grid, side), side) for side in (height, width))

        def enlarged(coarse: np.ndarray) -> np.ndarray:
            return np.moveaxis(tall @ coarse @ wide.T, -3, -1)

        pairs = min(_PAIRS, int(share * queries) // 2)
        velocity = np.zeros((channels, tall.shape[1], wide.shape[1]), np.float32)
        for rate in np.linspace(_FIRST_RATE, _LAST_RATE, int(share * queries) // (2 * pairs)):
            rows = rng.integers(len(sample.labels), size=pairs)
            coarse = rng.standard_normal((pairs, *velocity.shape), np.float32)
            probes = enlarged(_PROBE * threat.eps * coarse)
            deltas = np.concatenate([delta + probes, delta - probes])
            (up, down), (right_up, right_down) = (
                part.reshape(2, -1) for part in sample.score(ask, np.tile(rows, 2), deltas)
            )
            sloped = sloped or bool(((up != down) & (up * down > 0)).any())  # not just a new label
            gains = right_down - right_up
            velocity = _MOMENTUM * velocity + np.tensordot(np.float32(gains), coarse, 1)
            move = enlarged(velocity / (np.sqrt((velocity**2).mean()) + 1e-30))
            delta = np.asarray(threat.project(delta + np.float32(rate * threat.eps) * move))
        return delta

    starts = sorted(sample.starts(threat, seed, _FIELDS), key=merit, reverse=True)[:_STARTS]
    best = max([starts[0], *[refine(start, *_STAGES[0]) for start in starts]], key=merit)
    for stage in _STAGES[1:]:
        best = max(refine(best, *stage), best, key=merit)
    delta = sample.saveable(best, threat)
    fooled = sample.fooled(ask, delta, judges)
    return (Crafted if sloped else _Unguided)(delta, used, sloped, fooled)
