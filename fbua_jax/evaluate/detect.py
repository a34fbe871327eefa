"""Scenes through a detector, or through a per-image attack."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import batched, islice

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fbua_jax.core import boxes
from fbua_jax.core.canvas import OUTSIDE
from fbua_jax.core.devices import true_float32
from fbua_jax.core.threat import Threat, at_rms
from fbua_jax.core.types import Batch, Images, Model, Output, PerImage, Progress, silent
from fbua_jax.data import Scenes
from fbua_jax.data.pixels import as_float, white_of
from fbua_jax.data.tiles import tiled, tiles_of, window
from fbua_jax.errors import require
from fbua_jax.evaluate import classify, loop
from fbua_jax.evaluate.loop import ByRow, Change, runner
from fbua_jax.evaluate.merging import merged
from fbua_jax.models.freezing import in_float32

type Finder = Callable[[Scenes], list[np.ndarray]]  # each scene's corners, classes and scores

_LEVEL_ERROR = 1e-3  # of a grey level, from float32's rounding
_BLOCK = 64  # scenes held at once
_LARGE_CANVAS = 2**19  # pixels, above which a quarter as many are


def letterbox(scenes: Scenes, rows: Sequence[int] | np.ndarray, canvas: tuple[int, int]) -> Batch:
    """Put each scene at the top left of a black canvas."""
    images = np.full((len(rows), *canvas, 1), OUTSIDE if scenes.canvas else 0, np.float32)
    labels = scenes.no_boxes(len(rows))
    chosen = [scenes.items[row] for row in rows]
    for image, truth, scene in zip(images, labels, chosen, strict=True):
        image[: scene.image.shape[0], : scene.image.shape[1], 0] = scene.pixels
        truth[: len(scene.boxes)] = scene.boxes
    extent = np.array([scene.image.shape for scene in chosen], np.int32)
    return Batch(images, labels, ids=np.array([scene.key for scene in chosen]), extent=extent)


def _blocks(scenes: Scenes, progress: Progress) -> Iterator[tuple[np.ndarray, Batch]]:
    done = 0
    for canvas, alike in scenes.by_canvas().items():
        size = _BLOCK if math.prod(canvas) <= _LARGE_CANVAS else _BLOCK // 4
        for rows in np.split(_by_aspect(scenes, alike), range(size, len(alike), size)):
            progress(done, len(scenes))
            yield rows, letterbox(scenes, rows, canvas)
            done += len(rows)


def _by_aspect(scenes: Scenes, rows: Sequence[int]) -> np.ndarray:
    """Neighbours then have one shape once resized, and a module can run them together."""
    return np.array(sorted(rows, key=lambda row: np.divide(*scenes.items[row].image.shape)))


@cache  # one function for each limit, so that it compiles once
def detections(limit: int) -> Callable[[Model, Batch], Array]:
    """Find up to `limit` boxes on each canvas of a batch."""

    def on_batch(model: Model, batch: Batch) -> Array:
        with true_float32():
            output = model(batch.images)
        require(output.boxes is not None, "This needs a detector, but the model is a classifier.")
        rows = Output(output.logits, (), output.boxes)
        return jax.vmap(partial(boxes.detections, limit=limit))(rows, batch.extent)

    return on_batch


def detect(model: Model, scenes: Scenes, progress: Progress = silent) -> np.ndarray:
    """Detect ships in each scene.

    Returns [scenes, most_detections, 6]: corners, class and score, best first. Unused rows score 0.
    """
    limit = scenes.most_detections
    return stacked(found_in(scenes, finder(model, limit), progress), limit)


def stacked(found: Sequence[np.ndarray], least: int) -> np.ndarray:
    """[scenes, `least` or more, 6]: each scene's detections, and then rows that score 0."""
    rows = np.zeros((len(found), max(least, *map(len, found)), 6), np.float32)
    for row, each in zip(rows, found, strict=True):
        row[: len(each)] = each
    return rows


def finder(model: Model, limit: int) -> Finder:
    """Find up to `limit` boxes in each scene, with a detector of ours."""
    run = runner(detections(limit), in_float32(model), _BLOCK)

    def find(scenes: Scenes) -> list[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for rows, batch in _blocks(scenes, silent):
            found.update(zip(rows, run(replace(batch, labels=None, ids=None)), strict=True))
        return [found[row][found[row][:, 5] > 0] for row in range(len(scenes))]

    return find


def found_in(scenes: Scenes, find: Finder, progress: Progress = silent) -> list[np.ndarray]:
    """Each scene's detections. A large one is searched tile by tile, and its boxes are merged."""
    parts, found = tiled(scenes), dict[int, np.ndarray]()
    for rows in batched(_by_aspect(parts, range(len(parts))), _BLOCK, strict=False):
        progress(len(found), len(parts))
        block = replace(parts, items=tuple(parts.items[row] for row in rows))
        found.update(zip(rows, find(block), strict=True))
    each = (found[row] for row in range(len(parts)))
    regions = ([tile.region for tile in tiles_of(s.image.shape, s.tile)] for s in scenes.items)
    return [merged(of_scene, list(islice(each, len(of_scene)))) for of_scene in regions]


def changed(
    scenes: Scenes, change: Change, progress: Progress = silent, threat: Threat | None = None
) -> Scenes:
    """Apply a change to every scene, within any `threat`. Grey levels stay whole.

    A large scene is changed tile by tile, and takes the middle of each.
    """
    images = [np.empty(scene.image.shape, _kept_as(scene.image, threat)) for scene in scenes.items]
    places = [
        (scene.image, image, tile)
        for scene, image in zip(scenes.items, images, strict=True)
        for tile in tiles_of(image.shape, scene.tile)
    ]
    for rows, batch in _blocks(tiled(scenes), progress):
        for row, canvas in zip(rows, change(batch), strict=True):
            before, after, (region, core) = places[row]
            old, new = before[window(core)], canvas[..., 0][window(core, region)]
            after[window(core)] = _settled(old, new, threat, white_of(after))
    items = (replace(s, image=image) for s, image in zip(scenes.items, images, strict=True))
    return replace(scenes, items=tuple(items))


def _kept_as(image: np.ndarray, threat: Threat | None) -> np.dtype:
    """A budget of less than one grey level cannot be spent in whole ones."""
    return np.dtype(np.float32) if threat and threat.eps * white_of(image) < 1 else image.dtype


def _settled(old: np.ndarray, new: np.ndarray, threat: Threat | None, white: int) -> np.ndarray:
    """The new pixels within the budget: as floats, or as whole levels up to `white`."""
    require(np.isfinite(new).all(), "An attack turned a scene to NaN. Check its objective.")
    if not threat:
        return new if white == 1 else np.rint(new * white)
    start = as_float(old) if white == 1 else old
    change, eps = new.clip(0, 1) * np.float32(white) - start, threat.eps * white
    if threat.norm == "linf":
        most = eps if white == 1 else math.floor(eps + _LEVEL_ERROR)
        return start + (change if white == 1 else np.rint(change)).clip(-most, most)
    change *= min(eps / max(np.sqrt(np.mean(change**2)), 1e-30), 1)
    return start + (change if white == 1 else _rounded(change))


def _rounded(change: np.ndarray) -> np.ndarray:
    """Whole levels whose root mean square is just that of `change`, or less."""
    size = np.abs(change).ravel()
    levels = np.floor(size + _LEVEL_ERROR)
    # Equal remainders, as a step of one size leaves, are spread over the scene.
    ties = _LEVEL_ERROR * np.random.default_rng(0).random(len(size), np.float32)
    order = np.argsort(levels - size - ties)[: np.count_nonzero(size > levels + _LEVEL_ERROR)]
    spare = np.sum(size**2 - levels**2, dtype=float)
    levels[order[np.cumsum(2 * levels[order] + 1, dtype=float) <= spare]] += 1
    return np.sign(change) * levels.reshape(change.shape)


def attacking(attack: PerImage, model: Model, threat: Threat, seed: int = 0) -> Change:
    """Attack. Under `l2`, scale each change so that its RMS is the budget, once clipped."""
    bound = loop.attacking(attack, jax.random.key(seed), threat.eps)
    within = Partial(_at_rms, bound, threat.eps) if threat.norm == "l2" else bound
    return runner(within, model, _BLOCK)


def _at_rms(attack: ByRow, eps: float, model: Model, batch: Batch) -> Images:
    return at_rms(attack(model, batch) - batch.images, batch, eps)


def adding(delta: np.ndarray) -> Change:
    """Add the top left of one δ to every scene. It is repeated where the canvas is larger."""

    def change(batch: Batch) -> np.ndarray:
        _, height, width, _ = batch.images.shape
        repeated = delta[np.arange(height) % len(delta)][:, np.arange(width) % delta.shape[1]]
        return np.clip(batch.images + repeated[None], 0, 1)

    return change


def corrupting(name: str, severity: int, seed: int) -> Change:
    """Corrupt each scene. It is mirrored to fill its canvas, whose black would dim and blur it."""
    corrupt = classify.corrupting(name, severity, seed)

    def change(batch: Batch) -> np.ndarray:
        _, rows, columns, _ = batch.images.shape
        filled = [
            np.pad(image[:h, :w], ((0, rows - h), (0, columns - w), (0, 0)), "symmetric")
            for image, (h, w) in zip(batch.images, batch.extent, strict=True)
        ]
        return corrupt(Batch(np.stack(filled), None, ids=batch.ids))

    return change
