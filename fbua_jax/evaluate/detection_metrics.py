"""Average precision as COCO defines it, with what is needed for intervals over images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fbua_jax.evaluate.matching import IOUS, Matches, match
from fbua_jax.evaluate.metrics import Rate, wilson

SIZES = "", "small", "medium", "large"  # COCO's: all, under 32², to 96², and over, in file pixels
THRESHOLD = 0.4  # the score from which a detection counts for precision, recall and success
RESAMPLES = 400
_RECALLS = np.linspace(0, 1, 101)


class Measures(NamedTuple):
    """How well detections match the truth.

    A row of figures is that of the images as they are, then of each resampling of them.
    """

    ap50: np.ndarray  # [sizes, 1 + resamples]; NaN for a size with no ships
    ap: np.ndarray  # the same, averaged over IoU thresholds from 0.5 to 0.95
    curve: np.ndarray  # precision at IoU 0.5 and recalls 0, 0.01, …, 1
    found: np.ndarray  # [ships]: whether each is detected
    owners: np.ndarray  # [ships]: the image that it is in
    claims: np.ndarray  # [images]: the number of detections, less those on crowds

    def precision(self) -> Rate | None:
        return ratio(self._by_image(self.found), self.claims)

    def recall(self) -> Rate | None:
        return ratio(self._by_image(self.found), self._by_image(np.ones_like(self.found)))

    @property
    def false_alarms(self) -> np.ndarray:
        """[images]: the detections that found no ship."""
        return self.claims - self._by_image(self.found)

    def lost(self, clean: "Measures") -> np.ndarray:
        """[images]: the ships that were found in the clean image, and no longer are."""
        return self._by_image(clean.found & ~self.found)

    def success(self, clean: "Measures") -> Rate | None:
        """The share of the ships found in the clean images that is no longer found."""
        return ratio(self.lost(clean), self._by_image(clean.found))

    def _by_image(self, ships: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, ships, len(self.claims))


def resamplings(images: int) -> np.ndarray:
    """How often each image is drawn. Always the same, so that differences are paired."""
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.vstack([np.ones(images), draws])


def summarised(figures: np.ndarray, n: int) -> Rate | None:
    """The first figure, with the central 95% of the rest."""
    if np.isnan(value := float(figures[0])):
        return None
    low, high = np.nanpercentile(figures, (2.5, 97.5)).tolist()
    return Rate(value, min(low, value), max(high, value), n)


def ratio(hits: np.ndarray, totals: np.ndarray) -> Rate | None:
    """The ratio of two counts by image, with an interval.

    Resampling gives no width at 0 or 1, so the interval is at least Wilson's.
    """
    weights = resamplings(len(hits))
    with np.errstate(invalid="ignore"):
        rate = summarised(weights @ hits / (weights @ totals), int(totals.sum()))
    if rate is None:
        return None
    least = wilson(rate.value, rate.n)
    return rate._replace(low=min(rate.low, least.low), high=max(rate.high, least.high))


def measure(
    truths: Sequence[np.ndarray], detections: Sequence[np.ndarray], threshold: float = THRESHOLD
) -> Measures:
    """Score detections against the truth, as pycocotools does, but with no cap on their number.

    Args:
        truths: For each image, what `Scene.truth` gives, or [ships, 5]: corners and class.
        detections: For each image, [detections, 6]: corners, class and score, in the same pixels.
        threshold: The score from which a detection counts as a find or a false alarm.
    """
    matches, weights = match(truths, detections), resamplings(len(truths))
    kinds = np.unique(matches.ship_classes)
    figures = np.full((max(len(kinds), 1), len(SIZES), len(IOUS), len(weights)), np.nan)
    curves = np.zeros((len(figures), len(_RECALLS)))
    for row, kind in enumerate(kinds):
        figures[row], curves[row] = _of_class(matches, kind, weights)
    means = np.ma.masked_invalid(figures).mean(0).filled(np.nan)
    counted = (matches.scores >= threshold) & ~matches.ignored[0, 0]
    claims = np.bincount(matches.images[counted], minlength=len(truths))
    found = matches.ship_scores >= threshold
    return Measures(means[:, 0], means.mean(1), curves.mean(0), found, matches.ship_images, claims)


def _of_class(matches: Matches, kind: float, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One class's AP [sizes, IoU, resamplings], and its curve at IoU 0.5."""
    figures, curve = np.full((len(SIZES), len(IOUS), len(weights)), np.nan), 0 * _RECALLS
    for size, counted in enumerate(matches.ship_counted & (matches.ship_classes == kind)):
        ships = weights[:, matches.ship_images[counted]].sum(1)
        ships[ships == 0] = np.nan
        for level in range(len(IOUS) if counted.any() else 0):
            kept = (matches.classes == kind) & ~matches.ignored[size, level]
            hit = matches.hits[size, level, kept]
            precisions = _precisions(hit, ships[0])
            figures[size, level] = _area(hit, matches.images[kept], weights, ships)
            figures[size, level, 0] = precisions.mean()
            curve = curve if size or level else precisions
    return figures, curve


def _precisions(hit: np.ndarray, ships: float) -> np.ndarray:
    """The best precision at each recall or above, for detections in order of score."""
    right = np.cumsum(hit)
    best_after = np.maximum.accumulate((right / np.arange(1, len(hit) + 1))[::-1])[::-1]
    return np.r_[best_after, 0][np.searchsorted(right / ships, _RECALLS)]


def _area(
    hit: np.ndarray, owners: np.ndarray, weights: np.ndarray, ships: np.ndarray
) -> np.ndarray:
    """The area under the precision-recall curve, for each resampling.

    Precision matters only at hits, so the detections between two are counted together.
    """
    stretch, shape = np.cumsum(hit) - hit, (weights.shape[1], hit.sum() + 1)
    counts = sparse.coo_array((np.ones(len(hit)), (owners, stretch)), shape)
    claimed, right = np.cumsum(weights @ counts, 1)[:, :-1], np.cumsum(weights[:, owners[hit]], 1)
    best_after = np.maximum.accumulate((right / np.maximum(claimed, 1))[:, ::-1], 1)[:, ::-1]
    levels = np.floor(100 * right / ships[:, None] + 1e-9) + 1
    return (np.diff(levels, prepend=0) * best_after).sum(1) / 101 + 0 * ships
