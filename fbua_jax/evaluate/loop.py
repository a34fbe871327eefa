"""Run a function of a model over any number of images, on all devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.devices import mesh, replicate, spread
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.errors import require

type ByRow = Callable[[Model, Batch], Array]  # its result has a row for each image
type Change = Callable[[Batch], np.ndarray]  # returns the batch's new images

BLOCK = 512  # images held at once, whatever the size of the data
_CALL_PIXELS = 32 * 88**2  # a device's work in one call, which outweighs starting it
_MOST_MICRO_BATCHES = 8  # a device in one call


def over_rows(function: ByRow, model: Model, batch: Batch, axis_name: str | None = None) -> Array:
    """Apply `function` to the whole batch, a micro-batch at a time."""
    rows = batch.map(lambda part: function(model, part), model.micro_batch)
    return rows if axis_name is None else lax.all_gather(rows, axis_name, tiled=True)


def call_size(model: Model, height: int, width: int) -> int:
    """How many images of that size go into one compiled call."""
    fitting = _CALL_PIXELS // (model.micro_batch * height * width)
    micro_batches = min(max(fitting, 1), _MOST_MICRO_BATCHES)
    return min(micro_batches * model.micro_batch * mesh().size, BLOCK)


def runner(function: ByRow, model: Model, block: int = BLOCK) -> Callable[[Batch], np.ndarray]:
    """Compile `function` for all devices, and for batches of up to about `block` images.

    Calls are padded to one size, so it compiles once.
    """
    copies_on = cache(lambda devices: replicate((_as_leaves(function), model)))
    compiled = spread(over_rows)

    def run(batch: Batch) -> np.ndarray:
        size, shared = min(call_size(model, *batch.images.shape[1:3]), block), copies_on(mesh())
        # Micro-batches are dealt to the devices in turn, so that they share the padding too.
        dealt = np.argsort(np.arange(size) // model.micro_batch % mesh().size, stable=True)
        calls = np.arange(len(batch) + -len(batch) % size).reshape(-1, size)[:, dealt]
        masked = (replace(take_rows(batch, rows), mask=rows < len(batch)) for rows in calls)
        parts = jax.device_get([compiled(*shared, part) for part in masked])
        return np.concatenate([part[np.argsort(dealt)] for part in parts])[: len(batch)]

    return run


def take_rows(batch: Batch, rows: np.ndarray) -> Batch:
    """Pick rows on the host. Those past the end repeat the last."""
    return jax.tree.map(lambda x: np.take(x, rows, 0, mode="clip"), batch)


def attacking(attack: PerImage, key: PRNGKeyArray, eps: float) -> ByRow:
    """Bind a per-image attack for `runner`. Another key or budget compiles nothing."""
    return Partial(_attacked, _as_leaves(attack), key, eps)


def _as_leaves(function: Callable) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def _attacked(
    attack: PerImage, key: PRNGKeyArray, eps: float, model: Model, batch: Batch
) -> Images:
    images = attack(key, model, batch, eps)
    require(
        images.shape == batch.images.shape,
        f"A per-image attack must return images of shape {batch.images.shape}; got {images.shape}.",
    )
    return images
