"""Scenes through a detector, or through a per-image attack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fbua_jax import evaluate
from fbua_jax.core import boxes
from fbua_jax.core.threat import at_rms
from fbua_jax.core.types import Batch, Images, Model, Output, PerImage, Progress, silent
from fbua_jax.data import Scenes
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import runner

Change = Callable[[Batch], np.ndarray]  # returns the batch's new images

VERSION = 1  # raise it when the same detector and attack would be measured differently
_BLOCK = 64  # scenes held at once


def letterbox(scenes: Scenes, rows: Sequence[int] | np.ndarray, canvas: tuple[int, int]) -> Batch:
    """Each scene at the top left of a black canvas."""
    images = np.zeros((len(rows), *canvas, 1), np.float32)
    labels = scenes.no_boxes(len(rows))
    chosen = [scenes.items[row] for row in rows]
    for image, own, scene in zip(images, labels, chosen, strict=True):
        image[: scene.image.shape[0], : scene.image.shape[1], 0] = scene.image
        own[: len(scene.boxes)] = scene.boxes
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
        output = model(batch.images)
        require(output.boxes is not None, "This needs a detector, but the model is a classifier.")
        rows = Output(output.logits, (), output.boxes)
        return jax.vmap(partial(boxes.detections, limit=limit))(rows, batch.extent)

    return detections


def detect(model: Model, scenes: Scenes, progress: Progress = silent) -> np.ndarray:
    """[scenes, most_detections, 6]: corners, class and score, best first. Unused rows score 0."""
    run = runner(_detections(scenes.most_detections), model)
    found = np.zeros((len(scenes), scenes.most_detections, 6), np.float32)
    for rows, batch in _blocks(scenes, progress):
        found[rows] = run(replace(batch, labels=None, ids=None))
    return found


def changed(scenes: Scenes, change: Change, progress: Progress = silent) -> Scenes:
    items = list(scenes.items)
    for rows, batch in _blocks(scenes, progress):
        for row, image, (height, width) in zip(rows, change(batch), batch.extent, strict=True):
            items[row] = replace(items[row], image=image[:height, :width, 0])
    return replace(scenes, items=tuple(items))


def attacking(attack: PerImage, model: Model, eps: float, seed: int = 0) -> Change:
    """Attack, and scale each change so that its root mean square is `eps` after clipping."""
    own = evaluate.attacking(attack, jax.random.key(seed), eps)
    return runner(Partial(_at_rms, own, eps), model)


def _at_rms(attack: evaluate.ByRow, eps: float, model: Model, batch: Batch) -> Images:
    images = attack(model, batch)
    require(
        images.shape == batch.images.shape,
        f"A per-image attack must return images of shape {batch.images.shape}; got {images.shape}.",
    )
    return at_rms(images - batch.images, batch, eps)


def adding(delta: np.ndarray) -> Change:
    """Add the top left of one δ to every scene, as it is."""
    return lambda b: np.clip(b.images + delta[None, : b.images.shape[1], : b.images.shape[2]], 0, 1)
