"""A universal perturbation from class scores alone.

Gradients are estimated by evolution strategies (Ilyas et al., Black-box Adversarial Attacks with
Limited Queries and Information, 2018), on coarse grids: few dimensions matter, so few queries do.
"""

from collections.abc import Callable

import jax
import numpy as np

from fbua_jax.attacks.controls import OFFSETS, control
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress, silent
from fbua_jax.errors import require
from fbua_jax.evaluate.metrics import margins

_MIN_QUERIES = 1000
_PAIRS = 64  # images a step; each is queried twice, along a direction of its own
_DRAWS, _STARTS = 10, 4
_STAGES = (6, 0.06), (12, 0.25), (24, 0.35)  # grid, and share of the queries; the first, a start
_JUDGES = 0.005  # share of the queries that judging one candidate takes
_PROBE, _FIRST_RATE, _LAST_RATE = 0.25, 0.25, 0.05  # shares of the budget


def check_queries(queries: int) -> None:
    require(queries >= _MIN_QUERIES, f"--queries must be {_MIN_QUERIES} or more; got {queries}.")


def query_search(
    predict: Callable[[np.ndarray], np.ndarray],
    images: np.ndarray,
    labels: np.ndarray,
    threat: Threat,
    queries: int,
    seed: int = 0,
    progress: Progress = silent,
) -> tuple[np.ndarray, int, bool]:
    """The perturbation, how many images were queried, and whether any answer showed a slope."""
    check_queries(queries)
    sloped = False
    rng, side, used = np.random.default_rng(seed), images.shape[1], 0
    judges = rng.permutation(len(images))[: min(int(_JUDGES * queries), 512)]

    def ask(rows: np.ndarray, deltas: np.ndarray) -> np.ndarray:
        nonlocal used
        progress(used, queries)
        used += len(rows)
        return margins(predict(np.clip(images[rows] + deltas, 0, 1)), labels[rows])

    scale = np.abs(ask(judges, np.zeros(1, np.float32))).mean() + 1e-12

    def merit(delta: np.ndarray) -> tuple[float, float]:
        own = ask(judges, delta)
        return (own < 0).mean(), -own.mean()

    def refine(delta: np.ndarray, grid: int, share: float) -> np.ndarray:
        nonlocal sloped
        pairs = min(_PAIRS, int(share * queries) // 2)
        heading = np.zeros((min(grid, side),) * 2 + (1,), np.float32)
        for rate in np.linspace(_FIRST_RATE, _LAST_RATE, int(share * queries) // (2 * pairs)):
            rows = rng.integers(len(images), size=pairs)
            coarse = rng.standard_normal((pairs, *heading.shape), np.float32)
            probes = _PROBE * threat.eps * np.asarray(resize(coarse, side))
            # A chip that is well fooled has no more to give, and one far from it little.
            up, down = (np.tanh(ask(rows, delta + way * probes) / scale * 2) for way in (1, -1))
            sloped = sloped or bool((up != down).any())
            heading = 0.8 * heading + np.tensordot(down - up, coarse, 1)
            move = resize(heading / (heading.std() + 1e-30), side)
            delta = np.asarray(threat.project(delta + np.float32(rate * threat.eps) * move))
        return delta

    names = [*OFFSETS, *["smooth"] * _DRAWS]
    keys = jax.random.split(jax.random.key(seed), len(names))
    drawn = [
        control(name, key, images.shape[1:], threat) for name, key in zip(names, keys, strict=True)
    ]
    starts = sorted(map(np.asarray, drawn), key=merit, reverse=True)[:_STARTS]
    best = max([starts[0], *[refine(start, *_STAGES[0]) for start in starts]], key=merit)
    for stage in _STAGES[1:]:
        best = max(refine(best, *stage), best, key=merit)
    return best, used, sloped
