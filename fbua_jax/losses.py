"""How wrong an `Output` is, image by image. Training lowers it, and attacks raise it."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from fbua_jax.core.boxes import around, centres, generalised_iou, iou, sides
from fbua_jax.core.candidates import matching_loss
from fbua_jax.core.types import Output

Losses = Float[Array, " n"]

IGNORE_ABOVE = 0.7  # a prediction that fits a ship this well is no false alarm
_SHAPE_RATIO = 4  # an anchor answers for ships whose sides are within this factor of its own
_BOX_WEIGHT = 3
_BEST_CELLS = 10  # that answer for a ship, where there are no anchors
_LEAST_FIT = 1e-3  # added to an IoU, so that a ship that no box meets yet has cells too


def task_loss(output: Output, labels: Array, smoothing: float = 0) -> Losses:
    """A classifier's cross-entropy, or a detector's loss: YOLOv3's, if its priors are anchors.

    With `smoothing`, a detector's objectness is trained towards its box's IoU in place of 1.
    """
    if output.boxes is not None and output.priors is None:  # a detector from elsewhere
        return matching_loss(output, labels)
    if output.boxes is None or output.priors is None:
        one_hot = jax.nn.one_hot(labels, output.logits.shape[-1])
        return optax.softmax_cross_entropy(output.logits, optax.smooth_labels(one_hot, smoothing))
    loss = _anchored_loss if output.priors.shape[1] == 5 else _aligned_loss
    return jax.vmap(loss, (0, 0, 0, None, None))(
        output.logits, output.boxes, labels, output.priors, smoothing
    )


def assign(priors: Array, truth: Array) -> tuple[Array, Array]:
    """Whether each prior answers for a ship, and for which row of `truth`.

    A ship gets the anchors of about its shape, in its matched cell and the two nearest.
    """
    size, centre = sides(truth), centres(truth)
    x, y, width, height, stride = (priors[None, :, i] for i in range(5))
    across, down = jnp.abs(centre[:, :1] - x) / stride, jnp.abs(centre[:, 1:] - y) / stride
    near = (jnp.maximum(across, down) < 1) & (jnp.minimum(across, down) <= 0.5)
    wider, taller = size[:, :1] / width, size[:, 1:] / height
    ratio = jnp.maximum(jnp.maximum(wider, 1 / wider), jnp.maximum(taller, 1 / taller))
    fits = ratio <= jnp.maximum(ratio.min(1, keepdims=True), _SHAPE_RATIO)
    overlap = iou(truth[:, None], around(priors[:, :2], priors[:, 2:4])[None])
    claims = jnp.where(near & fits & (truth[:, 4:] >= 0), overlap, -1)
    best, rows = claims.max(0), jnp.arange(len(truth), dtype=claims.dtype)
    # XLA's argmax over the first axis is many times slower than two maxima.
    return best >= 0, jnp.where(claims == best[None], rows[:, None], 0).max(0).astype(int)


def _anchored_loss(
    logits: Array, boxes: Array, truth: Array, priors: Array, smoothing: float
) -> Array:
    positive, rows = assign(priors, truth)
    matched, fixed = truth[rows], lax.stop_gradient(boxes)
    best_fit = jnp.where(truth[:, 4:] >= 0, iou(truth[:, None], fixed[None]), 0).max(0)
    wanted = jnp.where(positive, jnp.where(smoothing > 0, iou(fixed, matched), 1), 0)
    objectness = optax.sigmoid_binary_cross_entropy(logits[:, 0], wanted)
    found = objectness + _naming_and_placing(logits, boxes, matched)
    false_alarm = jnp.where(best_fit > IGNORE_ABOVE, 0, objectness)
    return jnp.where(positive, found, false_alarm).sum()


def align(cells: Array, scores: Array, boxes: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Give each ship the cells in its box that already score and fit it best.

    Feng et al., TOOD: Task-aligned One-stage Object Detection, 2021.

    Returns:
        For each cell: its merit, as a share of the best for its ship, and zero if it has no ship;
        that share times its ship's best IoU; and its ship's row of `truth`.
    """
    # A ship that is smaller than a cell still reaches the nearest four.
    centre, reach = centres(truth), jnp.maximum(sides(truth) / 2, cells[:, 2].min())
    across, down = (
        jnp.abs(centre[:, i, None] - cells[None, :, i]) < reach[:, i, None] for i in (0, 1)
    )
    within = across & down & (truth[:, 4:] >= 0)
    overlap = jnp.where(within, iou(truth[:, None], boxes[None]) + _LEAST_FIT, 0)
    merit = jnp.sqrt(scores)[None] * overlap**6
    least = lax.top_k(merit, min(_BEST_CELLS, len(cells)))[0].min(1, keepdims=True)
    claims = jnp.where((merit >= least) & (merit > 0), overlap, 0)
    won = (claims == claims.max(0, keepdims=True)) & (claims > 0)
    merit, overlap = jnp.where(won, merit, 0), jnp.where(won, overlap, 0)
    share = merit / jnp.maximum(merit.max(1, keepdims=True), 1e-30)
    rows = jnp.where(won, jnp.arange(len(truth), dtype=merit.dtype)[:, None], 0).max(0)
    return share.max(0), (share * overlap.max(1, keepdims=True)).max(0), rows.astype(int)


def _aligned_loss(
    logits: Array, boxes: Array, truth: Array, cells: Array, smoothing: float
) -> Array:
    scores, fixed = lax.stop_gradient((lax.logistic(logits[:, 0]), boxes))
    share, quality, rows = align(cells, scores, fixed, truth)
    wanted = jnp.where(smoothing > 0, quality, share > 0)
    objectness = optax.sigmoid_binary_cross_entropy(logits[:, 0], wanted)
    return (objectness + share * _naming_and_placing(logits, boxes, truth[rows])).sum()


def _naming_and_placing(logits: Array, boxes: Array, ships: Array) -> Array:
    """How far each row's classes and box are from those of its ship."""
    one_hot = jax.nn.one_hot(ships[:, 4].astype(int), logits.shape[-1] - 1)
    naming = optax.sigmoid_binary_cross_entropy(logits[:, 1:], one_hot).sum(-1)
    return naming + _BOX_WEIGHT * (1 - generalised_iou(boxes, ships))
