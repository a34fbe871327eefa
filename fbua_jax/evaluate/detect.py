"""Scenes through a detector, or through a per-image attack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fbua_jax.core import boxes
from fbua_jax.core.devices import true_float32
from fbua_jax.core.threat import Threat, at_rms
from fbua_jax.core.types import Batch, Images, Model, Output, PerImage, Progress, silent
from fbua_jax.data import Scenes
from fbua_jax.errors import require
from fbua_jax.evaluate import loop
from fbua_jax.evaluate.loop import ByRow, Change, runner

_BLOCK = 64  # scenes held at once


def letterbox(scenes: Scenes, rows: Sequence[int] | np.ndarray, canvas: tuple[int, int]) -> Batch:
    """Put each scene at the top left of a black canvas."""
    images = np.zeros((len(rows), *canvas, 1), np.float32)
    labels = scenes.no_boxes(len(rows))
    chosen = [scenes.items[row] for row in rows]
    for image, truth, scene in zip(images, labels, chosen, strict=True):
        image[: scene.image.shape[0], : scene.image.shape[1], 0] = scene.image
        truth[: len(scene.boxes)] = scene.boxes
    extent = np.array([scene.image.shape for scene in chosen], np.int32)
    return Batch(images, labels, ids=np.array([scene.key for scene in chosen]), extent=extent)


def _blocks(scenes: Scenes, progress: Progress) -> Iterator[tuple[np.ndarray, Batch]]:
    done = 0
    for canvas, alike in scenes.by_canvas().items():
        for rows in np.split(np.array(alike), range(_BLOCK, len(alike), _BLOCK)):
            progress(done, len(scenes))
            yield rows, letterbox(scenes, rows, canvas)
            done += len(rows)


@cache  # one function for each limit, so that it compiles once
def _detections(limit: int) -> Callable[[Model, Batch], Array]:
    def detections(model: Model, batch: Batch) -> Array:
        with true_float32():
            output = model(batch.images)
        require(output.boxes is not None, "This needs a detector, but the model is a classifier.")
        rows = Output(output.logits, (), output.boxes)
        return jax.vmap(partial(boxes.detections, limit=limit))(rows, batch.extent)

    return detections


def detect(model: Model, scenes: Scenes, progress: Progress = silent) -> np.ndarray:
    """Detect ships in each scene.

    Returns [scenes, most_detections, 6]: corners, class and score, best first. Unused rows score 0.
    """
    run = runner(_detections(scenes.most_detections), model)
    found = np.zeros((len(scenes), scenes.most_detections, 6), np.float32)
    for rows, batch in _blocks(scenes, progress):
        found[rows] = run(replace(batch, labels=None, ids=None))
    return found


def changed(scenes: Scenes, change: Change, progress: Progress = silent) -> Scenes:
    """Apply a change to every scene."""
    items = list(scenes.items)
    for rows, batch in _blocks(scenes, progress):
        for row, image, (height, width) in zip(rows, change(batch), batch.extent, strict=True):
            items[row] = replace(items[row], image=image[:height, :width, 0])
    return replace(scenes, items=tuple(items))


def attacking(attack: PerImage, model: Model, threat: Threat, seed: int = 0) -> Change:
    """Attack, and scale each change so that its root mean square is the budget, once clipped."""
    bound = loop.attacking(attack, jax.random.key(seed), threat.eps)
    return runner(Partial(_at_rms, bound, threat.eps), model)


def _at_rms(attack: ByRow, eps: float, model: Model, batch: Batch) -> Images:
    return at_rms(attack(model, batch) - batch.images, batch, eps)


def adding(delta: np.ndarray) -> Change:
    """Add the top left of one δ to every scene, as it is."""
    return lambda b: np.clip(b.images + delta[None, : b.images.shape[1], : b.images.shape[2]], 0, 1)
