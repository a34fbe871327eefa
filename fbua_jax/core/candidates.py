"""A detector's candidate boxes, held against the true ones. This needs no anchors or priors."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fbua_jax.core.boxes import iou
from fbua_jax.core.types import Output

MATCH = 0.5  # the IoU from which a box has found its ship
_SURE = 30.0  # the logit of a certainty
_TINY = 1e-7


def as_output(rows: Float[Array, "n candidates 6"], classes: int) -> Output:
    """Turn rows of corners, class and score into an `Output` with no priors."""
    scores = rows[..., 5:]
    # Not clipped, so that a score that has rounded to 1 keeps what gradient it has.
    objectness = jnp.log(scores + _TINY**2) - jnp.log(jnp.abs(1 - scores) + _TINY)
    named = _SURE * (2 * jax.nn.one_hot(rows[..., 4].astype(int), classes) - 1)
    return Output(jnp.concatenate([objectness, named], -1), (), rows[..., :4])


def log_odds(output: Output) -> Float[Array, "n candidates"]:
    """The logit of each score, which is the product of objectness and the likeliest class."""
    a, b = output.logits[..., 0], output.logits[..., 1:].max(-1)
    return -jax.nn.logsumexp(jnp.stack([-a, -b, -a - b]), 0)


def fits(output: Output, labels: Array) -> Float[Array, "n ships candidates"]:
    """The IoU of each ship with each candidate; 0 on the padding of `labels`."""
    assert output.boxes is not None
    overlaps = iou(labels[:, :, None], output.boxes[:, None])
    return jnp.where(labels[:, :, None, 4] >= 0, overlaps, 0)


def matching_loss(output: Output, labels: Array) -> Float[Array, " n"]:
    """The cross-entropy of each ship's best candidate, and of the candidates that fit no ship."""
    odds, overlaps = log_odds(output), fits(output, labels)
    best = (lax.logistic(odds)[:, None] * overlaps).max(2)
    missed = jnp.where(labels[..., 4] >= 0, -jnp.log(best + _TINY), 0)
    false = jnp.where(overlaps.max(1) < MATCH, jax.nn.softplus(odds), 0)
    return missed.sum(1) + false.sum(1)
