"""Geometry of boxes, each given as left, top, right and bottom in pixels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fbua_jax.core.types import Output
from fbua_jax.settings import DETECTIONS

Boxes = Float[Array, "*n 4"]
Detections = Float[Array, "limit 6"]  # box, class and score, best first; score 0 fills the rest

MIN_SCORE = 0.001
SUPPRESS_ABOVE = 0.45
_TINY = 1e-9


def sides(boxes: Boxes) -> Float[Array, "*n 2"]:
    return boxes[..., 2:4] - boxes[..., :2]


def centres(boxes: Boxes) -> Float[Array, "*n 2"]:
    return (boxes[..., 2:4] + boxes[..., :2]) / 2


def around(centre: Float[Array, "*n 2"], size: Float[Array, "*n 2"]) -> Boxes:
    return jnp.concatenate([centre - size / 2, centre + size / 2], -1)


def iou(a: Boxes, b: Boxes) -> Float[Array, "*n"]:
    shared, union = _shared_and_union(a, b)
    return shared / union


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU in NumPy, for lists of boxes whose lengths vary."""
    shared, union = _shared_and_union(a, b, np)
    return shared / union


def generalised_iou(a: Boxes, b: Boxes) -> Float[Array, "*n"]:
    """IoU with a gradient where boxes do not meet. Rezatofighi et al., 2019."""
    shared, union = _shared_and_union(a, b)
    width, height = (
        jnp.maximum(a[..., i + 2], b[..., i + 2]) - jnp.minimum(a[..., i], b[..., i])
        for i in (0, 1)
    )
    return shared / union + union / (width * height + _TINY) - 1


def _shared_and_union(a: Any, b: Any, xp: Any = jnp) -> tuple[Any, Any]:
    # Axis by axis: a last dimension of two would leave the vector units idle.
    width, height = (
        xp.minimum(a[..., i + 2], b[..., i + 2]) - xp.maximum(a[..., i], b[..., i]) for i in (0, 1)
    )
    shared = xp.maximum(width, 0) * xp.maximum(height, 0)
    area_a, area_b = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (a, b))
    return shared, area_a + area_b - shared + _TINY


def suppress(boxes: Boxes, labels: Array, scores: Array, limit: int = DETECTIONS) -> Detections:
    """Keep the best box, drop those of its class that overlap it, and repeat until `limit`."""

    def more(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] < limit) & (carry[1].max() >= MIN_SCORE)

    def keep_best(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, left, kept = carry
        best = left.argmax()
        row = jnp.concatenate([boxes[best], jnp.stack([labels[best], left[best]])])
        covered = (labels == labels[best]) & (iou(boxes, boxes[best]) > SUPPRESS_ABOVE)
        return count + 1, jnp.where(covered, 0, left).at[best].set(0), kept.at[count].set(row)

    return lax.while_loop(more, keep_best, (jnp.array(0), scores, jnp.zeros((limit, 6))))[2]


def detections(output: Output, extent: Array, limit: int = DETECTIONS) -> Detections:
    """Turn one image's row of a detector's output into detections.

    Args:
        output: The row, without a batch axis.
        extent: The height and width of the image on its canvas.
        limit: The number of rows returned, which is static. See `Scenes.most_detections`.
    """
    assert output.boxes is not None
    boxes = jnp.clip(output.boxes, 0, jnp.tile(extent[::-1], 2)[None])
    objectness, classes = lax.logistic(output.logits[:, 0]), output.logits[:, 1:]
    scores = objectness * lax.logistic(classes.max(-1))
    # A box that lay wholly on the padding is now empty.
    scores = jnp.where(sides(boxes).min(-1) > 0, scores, 0)
    return suppress(boxes, classes.argmax(-1), scores, limit)
