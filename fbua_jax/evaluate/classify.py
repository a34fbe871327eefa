"""The evaluation loop. It needs only a predictor: images in, class scores out, never traced."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.devices import mesh, replicate, spread
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import perturb
from fbua_jax.core.types import Batch, Model, PerImage, Progress, silent
from fbua_jax.errors import require, require_pixels

ByRow = Callable[[Model, Batch], Array]  # its result has a row for each image
Predictor = Callable[[np.ndarray], np.ndarray]
Change = Callable[[np.ndarray, np.ndarray], np.ndarray]  # images and their rows, to new images

VERSION = 1  # raise it when the same models and perturbation would be measured differently
_BLOCK = 512  # images held at once, whatever the size of the data
_CALL_PIXELS = 32 * 88**2  # a device's work in one call, which outweighs starting it
_MOST_MICRO_BATCHES = 8  # a device in one call


def over_rows(function: ByRow, model: Model, batch: Batch, axis_name: str | None = None) -> Array:
    """`function` on the whole batch, computed in micro-batches."""
    rows = batch.map(lambda part: function(model, part), model.micro_batch)
    return rows if axis_name is None else lax.all_gather(rows, axis_name, tiled=True)


def call_size(model: Model, height: int, width: int) -> int:
    fitting = _CALL_PIXELS // (model.micro_batch * height * width)
    micro_batches = min(max(fitting, 1), _MOST_MICRO_BATCHES)
    return min(micro_batches * model.micro_batch * mesh().size, _BLOCK)


def runner(function: ByRow, model: Model) -> Callable[[Batch], np.ndarray]:
    """Run `function` over all devices. Calls are padded to one size, so it compiles once."""
    shared = replicate((function if isinstance(function, Partial) else Partial(function), model))
    compiled = spread(over_rows)

    def run(batch: Batch) -> np.ndarray:
        size = call_size(model, *batch.images.shape[1:3])
        calls = np.arange(len(batch) + -len(batch) % size).reshape(-1, size)
        parts = [compiled(*shared, _rows(batch, rows)) for rows in calls]
        return np.concatenate([part[:size] for part in jax.device_get(parts)])[: len(batch)]

    return run


def _rows(batch: Batch, rows: np.ndarray) -> Batch:
    return jax.tree.map(lambda x: np.take(x, rows, 0, mode="clip"), batch)


def attacking(attack: PerImage, key: PRNGKeyArray, eps: float) -> ByRow:
    """A per-image attack, ready for `runner`. Another key or budget compiles nothing."""
    return Partial(_attacked, attack if isinstance(attack, Partial) else Partial(attack), key, eps)


def _attacked(attack: PerImage, key: PRNGKeyArray, eps: float, model: Model, batch: Batch) -> Array:
    return attack(key, model, batch, eps)


def logits_of(model: Model, batch: Batch) -> Array:
    return model(batch.images).logits


def predictor(model: Model) -> Predictor:
    run = runner(logits_of, model)
    return lambda images: run(Batch(images, None))


def adding(delta: np.ndarray) -> Change:
    """Add δ and clip, after enlarging the images to its size."""
    return lambda images, rows: np.asarray(perturb(resize(images, len(delta)), delta))


def scores(
    predictors: Sequence[Predictor],
    images: np.ndarray,
    change: Change | None = None,
    progress: Progress = silent,
) -> list[np.ndarray]:
    """Each predictor's [n, classes] scores. The changed images are made once for all of them."""
    require(len(images), "There are no images to score.")
    require_pixels(images)
    blocks = []
    for first in range(0, len(images), _BLOCK):
        progress(first, len(images))
        block = images[first : first + _BLOCK]
        block = change(block, first + np.arange(len(block))) if change else block
        blocks.append([predict(block) for predict in predictors])
    joined = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
    require(not any(np.isnan(part).any() for part in joined), "A model gave NaN as a class score.")
    return joined
