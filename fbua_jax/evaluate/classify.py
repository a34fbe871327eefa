"""Chips through a classifier, which need only be a predictor: images in, class scores out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fbua_jax.core.devices import true_float32
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import (
    Threat,
    is_eight_bit,
    is_whole_levels,
    perturb,
    project_each,
    whole_levels,
)
from fbua_jax.core.types import Batch, Images, Model, Output, PerImage, Progress, Shape, silent
from fbua_jax.data.streaming import ImageArray
from fbua_jax.errors import require, require_pixels
from fbua_jax.evaluate import loop
from fbua_jax.evaluate.corruptions import corrupt
from fbua_jax.evaluate.loop import BLOCK, ByRow, Change, runner
from fbua_jax.models.freezing import in_float32

type Predictor = Callable[[np.ndarray], np.ndarray]

_BLOCK_PIXELS = BLOCK * 224**2
_NO_MODEL = Model({}, lambda _, images: Output(images), micro_batch=8)  # for `runner` to size calls


def logits_of(model: Model, batch: Batch) -> Array:
    with true_float32():
        return model(batch.images).logits


def predictor(model: Model) -> Predictor:
    """Compile a model as a function of NumPy images, in true float32."""
    run = runner(logits_of, in_float32(model))
    return lambda images: run(Batch(images, None))


def block_size(shape: Shape) -> int:
    """How many images of a shape are held at once."""
    return min(max(_BLOCK_PIXELS // int(np.prod(shape)), 1), BLOCK)


def blocks(
    images: ImageArray, labels: np.ndarray | None = None, progress: Progress = silent
) -> Iterator[Batch]:
    """Read the images a few hundred at a time. A batch's `ids` are its rows."""
    require(len(images), "There are no images to score.")
    size = block_size(images.shape[1:])
    for first in range(0, len(images), size):
        progress(first, len(images))
        block = images[first : first + size]
        require_pixels(block)
        rows = first + np.arange(len(block))
        yield Batch(block, None if labels is None else labels[rows], ids=rows)


def checked(logits: np.ndarray) -> np.ndarray:
    require(not np.isnan(logits).any(), "A model gave NaN as a class score.")
    return logits


def scores(
    predictors: Sequence[Predictor], images: ImageArray, change: Change | None = None
) -> list[np.ndarray]:
    """Score the images with each predictor. They are changed once for all of them."""
    changed = (change(batch) if change else batch.images for batch in blocks(images))
    by_block = [[predict(block) for predict in predictors] for block in changed]
    return [checked(np.concatenate(parts)) for parts in zip(*by_block, strict=True)]


def adding(delta: np.ndarray) -> Change:
    """Add δ and clip, after enlarging the images to its size."""
    size = len(delta), delta.shape[1]
    return lambda batch: np.asarray(_perturb(resize(batch.images, size), delta))


_perturb = jax.jit(perturb)


def corrupting(name: str, severity: int, seed: int) -> Change:
    """Corrupt each image, with draws of its own."""
    run = runner(Partial(_corrupted(name), jax.random.key(seed), float(severity)), _NO_MODEL)
    return lambda batch: run(replace(batch, labels=None))  # or it compiles with them and without


@cache  # one function for each, so that it compiles once
def _corrupted(name: str) -> Callable[..., Images]:
    return lambda key, severity, model, batch: corrupt(name, key, batch, severity)


def attacking(
    attack: PerImage, model: Model, threat: Threat, seed: int = 0, exact: bool = False
) -> Change:
    """Attack each chip, and hold its change to the budget.

    An 8-bit chip is changed by whole grey levels, so that it can be saved as one. With `exact`,
    that is done only where it costs none of the budget: in L-infinity, for whole levels.
    """
    bound, l2 = loop.attacking(attack, jax.random.key(seed), threat.eps), threat.norm == "l2"
    rounds = 255 * threat.eps >= 0.999 and (not exact or (is_whole_levels(threat.eps) and not l2))
    return runner(Partial(_within, bound, threat.eps, l2, rounds), model)


def _within(
    attack: ByRow, eps: Array, l2: Array, rounds: Array, model: Model, batch: Batch
) -> Images:
    deltas = project_each(jnp.nan_to_num(attack(model, batch) - batch.images), batch, eps, l2)
    levels = jnp.rint(255 * batch.plus(whole_levels(deltas, eps, l2)))
    rounds = jax.vmap(is_eight_bit)(batch.images) & rounds
    return jnp.where(
        rounds[:, None, None, None], jnp.take(_GREY_LEVELS, levels.astype(int)), batch.plus(deltas)
    )


# A table, as XLA divides by multiplying, which is one bit off what a file is read as.
_GREY_LEVELS = np.arange(256, dtype=np.float32) / np.float32(255)
