"""Rates with their intervals, and counts by class."""

from collections.abc import Iterable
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


def wilson(value: float, n: int) -> Rate:
    shrink = 1 + _Z**2 / n
    centre = (value + _Z**2 / (2 * n)) / shrink
    half = _Z * (value * (1 - value) / n + _Z**2 / (4 * n**2)) ** 0.5 / shrink
    return Rate(value, min(max(centre - half, 0), value), max(min(centre + half, 1), value), n)


def rate(hits: np.ndarray) -> Rate | None:
    """An empty set has no rate."""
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


def margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The label's score minus its best rival's: negative where the answer is wrong."""
    own = np.arange(logits.shape[1]) == labels[:, None]
    return logits[own] - np.where(own, -np.inf, logits).max(1)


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
