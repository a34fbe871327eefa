"""Match detections to ships by COCO's rules.

Only boxes that overlap are compared, where pycocotools compares all, so that a scene may hold
thousands of each.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask

IOUS = np.linspace(0.5, 0.95, 10)
_AREAS = np.array([[0, np.inf], [0, 32**2], [32**2, 96**2], [96**2, np.inf]])  # by size
_PAIRS = 2**22  # whose IoU is held at once


class Matches(NamedTuple):
    """The detections of all images, best first; then their ships, in order, without the crowds."""

    images: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    hits: np.ndarray  # [sizes, IoU, detections]
    ignored: np.ndarray  # the same: on a crowd, or of another size
    ship_images: np.ndarray
    ship_classes: np.ndarray
    ship_counted: np.ndarray  # [sizes, ships]: whether it is of that size
    ship_scores: np.ndarray  # of the detection that finds it at IoU 0.5, or −1


def match(truths: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> Matches:
    """Give each detection in turn the ship that it overlaps most, of those still free."""
    truths = list(map(_with_areas, truths))
    truth, found = (np.concatenate(each, dtype=float) for each in (truths, detections))
    ship_images, images = (
        np.repeat(range(len(each)), list(map(len, each))) for each in (truths, detections)
    )
    order, crowd = np.argsort(-found[:, 5], kind="stable"), truth[:, 6] > 0
    near = _near(truths, detections)
    found, counted = found[order], _of_size(truth[:, 5]) & ~crowd
    choices = [(rank, near[row]) for rank, row in enumerate(order.tolist()) if row in near]
    chosen = np.full((len(_AREAS), len(IOUS), len(found)), -1)
    for size, level in np.ndindex(chosen.shape[:2]):
        is_counted, free, least = counted[size].tolist(), np.ones(len(truth), bool), IOUS[level]
        for rank, ships in choices:
            if fitting := [(is_counted[s], iou, s) for iou, s in ships if iou >= least and free[s]]:
                chosen[size, level, rank] = ship = max(fitting)[2]
                free[ship] = crowd[ship]
    hits = chosen >= 0
    on_others = ~np.take_along_axis(np.c_[counted, counted.any(1)][:, None], chosen, 2)
    ignored = np.where(hits, on_others, ~_of_size(_areas(found))[:, None])
    scores = np.full(len(truth), -1.0)
    scores[chosen[0, 0, hits[0, 0]]] = found[hits[0, 0], 5]
    of_ships = ship_images[~crowd], truth[~crowd, 4], counted[:, ~crowd], scores[~crowd]
    return Matches(images[order], found[:, 4], found[:, 5], hits, ignored, *of_ships)


def _near(truths: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> dict[int, list]:
    """For each detection that has any: the ships of its class that it overlaps, with the IoU."""
    near, first_ship, first = defaultdict(list), 0, 0
    for truth, found in zip(truths, detections, strict=True):
        step = max(_PAIRS // max(len(truth), 1), 1)
        for start in range(0, len(found) if len(truth) else 0, step):
            part = found[start : start + step]
            ious = mask.iou(_as_coco(part), _as_coco(truth), truth[:, 6].astype(np.uint8))
            for row, ship in np.argwhere(
                (ious >= IOUS[0]) & (part[:, 4:5] == truth[:, 4])
            ).tolist():
                near[first + start + row].append((float(ious[row, ship]), first_ship + ship))
        first_ship, first = first_ship + len(truth), first + len(found)
    return near


def _with_areas(truth: np.ndarray) -> np.ndarray:
    return truth if truth.shape[1] > 5 else np.c_[truth, _areas(truth), np.zeros(len(truth))]


def _areas(boxes: np.ndarray) -> np.ndarray:
    return _as_coco(boxes)[:, 2:].prod(1)


def _of_size(areas: np.ndarray) -> np.ndarray:
    return (_AREAS[:, :1] <= areas) & (areas <= _AREAS[:, 1:])


def _as_coco(boxes: np.ndarray) -> np.ndarray:
    corners = boxes[:, :4].astype(float)
    return np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]]
