"""How wrong an `Output` is, image by image. Training lowers it, and attacks raise it."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from fbua_jax.core.boxes import around, centres, generalised_iou, iou, sides
from fbua_jax.core.types import Output

Losses = Float[Array, " n"]

IGNORE_ABOVE = 0.7  # a prediction that fits a ship this well is no false alarm
_SHAPE_RATIO = 4  # an anchor answers for ships whose sides are within this factor of its own
_BOX_WEIGHT = 3


def task_loss(output: Output, labels: Array, smoothing: float = 0) -> Losses:
    """A classifier's cross-entropy, or YOLOv3's loss.

    With `smoothing`, a detector's objectness is trained towards its box's IoU in place of 1.
    """
    if output.boxes is None or output.priors is None:
        one_hot = jax.nn.one_hot(labels, output.logits.shape[-1])
        return optax.softmax_cross_entropy(output.logits, optax.smooth_labels(one_hot, smoothing))
    return jax.vmap(_detection_loss, (0, 0, 0, None, None))(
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


def _detection_loss(
    logits: Array, boxes: Array, truth: Array, priors: Array, smoothing: float
) -> Array:
    positive, rows = assign(priors, truth)
    matched, fixed = truth[rows], lax.stop_gradient(boxes)
    best_fit = jnp.where(truth[:, 4:] >= 0, iou(truth[:, None], fixed[None]), 0).max(0)
    wanted = jnp.where(positive, jnp.where(smoothing > 0, iou(fixed, matched), 1), 0)
    objectness = optax.sigmoid_binary_cross_entropy(logits[:, 0], wanted)
    one_hot = jax.nn.one_hot(matched[:, 4].astype(int), logits.shape[-1] - 1)
    naming = optax.sigmoid_binary_cross_entropy(logits[:, 1:], one_hot).sum(-1)
    placing = _BOX_WEIGHT * (1 - generalised_iou(boxes, matched))
    false_alarm = jnp.where(best_fit > IGNORE_ABOVE, 0, objectness)
    return jnp.where(positive, objectness + naming + placing, false_alarm).sum()
