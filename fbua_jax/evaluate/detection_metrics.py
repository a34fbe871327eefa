"""Average precision by pycocotools, with what is needed for intervals over images."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import sparse

from fbua_jax.evaluate.metrics import Rate, wilson

SIZES = "", "small", "medium", "large"  # COCO's: all, under 32², to 96², and over, in file pixels
THRESHOLD = 0.4  # the score from which a detection counts for precision, recall and success
RESAMPLES = 400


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

    def success(self, clean: "Measures") -> Rate | None:
        """The share of the ships found in the clean images that is no longer found."""
        return ratio(self._by_image(clean.found & ~self.found), self._by_image(clean.found))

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


def measure(truths: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> Measures:
    """Score detections against the truth, as pycocotools does, but with no cap on their number.

    Args:
        truths: For each image, what `Scene.truth` gives, or [ships, 5]: corners and class.
        detections: For each image, [detections, 6]: corners, class and score, in the same pixels.
    """
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            _as_coco(truths, "area", "iscrowd"), _as_coco(detections, "score"), "bbox"
        )
        # Class 0 is always listed, so that no array below is empty.
        scorer.params.catIds = sorted({0, *scorer.cocoGt.getCatIds(), *scorer.cocoDt.getCatIds()})
        scorer.params.maxDets = [max(map(len, detections))]
        scorer.evaluate()
        scorer.accumulate()
    precision = np.ma.masked_less(scorer.eval["precision"][..., 0], 0)  # [IoU, recall, class, size]
    matches = np.array(scorer.evalImgs, object).reshape(-1, len(SIZES), len(truths))
    weights = resamplings(len(truths))
    figures = np.empty((len(SIZES), len(precision), len(weights)))
    for size in range(len(SIZES)):
        by_class = np.ma.masked_invalid([_resampled(row, weights) for row in matches[:, size]])
        figures[size] = by_class.mean(0).filled(np.nan)
    figures[..., 0] = precision.mean((1, 2)).T.filled(np.nan)
    owners = np.repeat(range(len(truths)), list(map(len, truths)))
    found = np.zeros(len(owners), bool)
    claims = np.array([(rows[:, 5] >= THRESHOLD).sum() for rows in detections])
    for image in filter(None, matches[:, 0].ravel()):
        confident = np.array(image["dtScores"]) >= THRESHOLD
        matched = image["dtMatches"][0, confident].astype(int)
        found[matched[matched > 0] - 1] = True
        claims[image["image_id"]] -= image["dtIgnore"][0, confident].sum()
    ships = np.array([not box["iscrowd"] for box in scorer.cocoGt.dataset["annotations"]], bool)
    curve = precision[0, ..., 0].mean(1).filled(0)
    return Measures(figures[:, 0], figures.mean(1), curve, found[ships], owners[ships], claims)


def _as_coco(images: Sequence[np.ndarray], *columns: str) -> COCO:
    """Build a COCO index of boxes. `columns` names those that may follow the corners and class.

    Not by `loadRes`, which raises on no detections. Ids start at 1, as 0 would count as a miss.
    """
    rows = [(image, row) for image, boxes in enumerate(images) for row in boxes.tolist()]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": kind} for kind in {int(row[4]) for _, row in rows}],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": int(kind),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "iscrowd": 0,
            }
            | dict(zip(columns, rest, strict=False))
            for number, (image, (left, top, right, bottom, kind, *rest)) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


def _resampled(matches: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[IoU, resamplings]: one class's AP from the library's matches, with images weighted."""
    images = [image for image in matches if image]
    ships = weights @ [(image["gtIgnore"] == 0).sum() if image else 0 for image in matches]
    if not ships.any():
        return np.full((10, len(weights)), np.nan)
    order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
    owners = np.concatenate([[i["image_id"]] * len(i["dtScores"]) for i in images])[order]
    hits, ignored = (np.hstack([i[k] for i in images])[:, order] for k in ("dtMatches", "dtIgnore"))
    ships[ships == 0] = np.nan
    pairs = zip(hits > 0, ignored == 0, strict=True)
    return np.array(
        [_area(hit[kept], owners[kept].astype(int), weights, ships) for hit, kept in pairs]
    )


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
