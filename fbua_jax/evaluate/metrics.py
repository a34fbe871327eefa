"""Rates with their intervals, and counts by class."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


class Rate(NamedTuple):
    """A share of `n` images, with Wilson's 95% interval."""

    value: float
    low: float
    high: float
    n: int


type Rates = dict[tuple[str, str], Rate]  # by metric and condition


def wilson(value: float, n: int) -> Rate:
    """Give a share of `n` its 95% interval."""
    shrink = 1 + _Z**2 / n
    centre = (value + _Z**2 / (2 * n)) / shrink
    half = _Z * (value * (1 - value) / n + _Z**2 / (4 * n**2)) ** 0.5 / shrink
    return Rate(value, min(max(centre - half, 0), value), max(min(centre + half, 1), value), n)


def rate(hits: np.ndarray) -> Rate | None:
    """The share of true values. An empty set has no rate."""
    return wilson(float(hits.mean()), len(hits)) if len(hits) else None


def mean_rate(rates: Iterable[Rate | None]) -> Rate | None:
    """The mean of rates on the same images.

    Its interval is that of one rate. This is on the safe side: no quantity in [0, 1] varies more
    than a coin with the same mean.
    """
    known = [r for r in rates if r]
    if not known:
        return None
    return wilson(float(np.mean([r.value for r in known])), min(r.n for r in known))


def paired_difference(first: np.ndarray, second: np.ndarray) -> Rate:
    """The share of hits in `first` minus that in `second`, on the same images.

    The interval is that of Agresti and Min, Simple improved confidence intervals for comparing
    matched proportions, 2005, which has a width even where the two always agree. It is on the
    safe side for an image's mean of several hits.
    """
    changes, n = np.subtract(first, second, dtype=float), len(first) + 2
    gained, lost = (0.5 + np.maximum(each, 0).sum() for each in (changes, -changes))
    centre, half = (gained - lost) / n, _Z * (gained + lost - (gained - lost) ** 2 / n) ** 0.5 / n
    value = float(first.mean() - second.mean())
    return Rate(value, float(max(centre - half, -1)), float(min(centre + half, 1)), len(first))


def aimed_rates(
    labels: np.ndarray,
    answers: np.ndarray,
    classes: Sequence[str],
    target: int | None = None,
    move: Sequence[int] = (),
) -> Rates:
    """Count how far an attack met its aim, from the answers on chips that were right when clean."""
    fooled, aimed_at = answers != labels, np.isin(labels, move or labels)
    hits = {}
    if target is not None:
        hits["success", f"target {classes[target]}"] = (
            answers[aimed_at & (labels != target)] == target
        )
    if move:
        hits["fooling", "classes to move"] = fooled[aimed_at]
        hits["fooling", "classes to keep"] = fooled[~aimed_at]
    return known_rates(hits or {("fooling", ""): fooled})


def known_rates(hits: Mapping[tuple[str, str], np.ndarray]) -> Rates:
    """The rate of each set of hits that is not empty."""
    return {key: found for key, counted in hits.items() if (found := rate(counted))}


def margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The label's score minus its best rival's: negative where the answer is wrong."""
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    return logits[is_label] - np.where(is_label, -np.inf, logits).max(1)


def transfers(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """Counts of [true class, predicted class]. Predictions outside the classes are left out."""
    edges = np.arange(classes + 1) - 0.5
    return np.histogram2d(labels, predictions, (edges, edges))[0].astype(int)


def dominant_labels(counts: np.ndarray, share: float = 0.8) -> list[int]:
    """The fewest classes that receive `share` of the misclassified images, largest first."""
    received = counts.sum(0) - np.diag(counts)
    order = np.argsort(-received, kind="stable")
    before = np.cumsum(received[order]) - received[order]
    return order[before < share * received.sum()].tolist()


def balanced_subset(labels: np.ndarray, eligible: np.ndarray, per_class: int) -> np.ndarray:
    """Rows of up to `per_class` eligible images of each class, evenly spaced in file order."""
    picked = []
    for label in np.unique(labels):
        rows = np.flatnonzero(eligible & (labels == label))
        count = min(per_class, len(rows))
        picked.append(rows[np.arange(count) * len(rows) // max(count, 1)])
    return np.concatenate(picked)


def balanced_sample(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Rows of `count` random images, from the classes in turn for as long as each has any."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    turn = np.empty(len(labels), int)
    for label in np.unique(labels):
        of_class = labels[shuffled] == label
        turn[of_class] = np.arange(of_class.sum())
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:count]])
