"""One step of the white-box search. Its loss, grid and rate are arrays, so it compiles once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.attacks.gradient_uap import mean_gradient
from fbua_jax.core.resizing import along_axes, blurring
from fbua_jax.core.threat import Threat, project_each
from fbua_jax.core.types import Batch, Delta, Model, Shape
from fbua_jax.losses import Losses

SOFT_ACCURACY, CROSS_ENTROPY, MARGIN = -3, -2, -1  # any other loss is the class to send chips to
BATCH = 16
_MOST_CROSS_ENTROPY = 9.0
_MOMENTUM = 0.7


class Run(NamedTuple):
    """One of the attacks that the search tries."""

    delta: Any
    velocity: Any


class Method(NamedTuple):
    """What a step minimises, and within what."""

    loss: Any
    blurs: Any  # for the gradient's height and width
    gain: Any  # multiplies the scores
    eps: Any
    l2: Any


def method_for(loss: int, grid: int | None, shape: Shape, gain: float, threat: Threat) -> Method:
    """The gradient keeps what `grid` samples a side can hold, or with None all its detail."""
    blurs = tuple(blurring(grid or side, side) for side in shape[:2])
    return Method(
        np.int32(loss),
        blurs,
        np.float32(gain),
        np.float32(threat.eps),
        np.bool(threat.norm == "l2"),
    )


def step(
    run: Run, method: Method, rate: Array, model: Model, batch: Batch, axis_name: str | None = None
) -> tuple[Run, Delta]:
    """Move δ by `rate` of the budget, with momentum. Also returns the loss's gradient."""

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        return _loss(method.gain * model(batch.plus(delta[None])).logits, batch.labels, method.loss)

    _, gradient = mean_gradient(objective, model, run.delta, batch, axis_name)
    slope = along_axes(jnp.where(jnp.isfinite(gradient), gradient, 0), *method.blurs)
    velocity = _MOMENTUM * run.velocity + slope
    scaled = velocity / (jnp.abs(velocity).max() + 1e-30)  # or its square could underflow
    move = jnp.where(method.l2, scaled / (jnp.sqrt((scaled**2).mean()) + 1e-30), jnp.sign(velocity))
    moved = (run.delta - rate * method.eps * move)[None]
    delta = project_each(moved, Batch(moved, None), method.eps, method.l2)[0]
    return Run(delta, velocity), gradient


def _loss(logits: Array, labels: Array, loss: Array) -> Losses:
    """All but `MARGIN` are bounded below, so that fooled chips do not outweigh the rest."""
    classes = jnp.arange(logits.shape[-1])[None]
    is_label, total = classes == labels[:, None], jax.nn.logsumexp(logits, -1)
    right, rivals = jnp.where(is_label, logits, 0).sum(-1), jnp.where(is_label, -jnp.inf, logits)
    return jnp.select(
        [loss == SOFT_ACCURACY, loss == CROSS_ENTROPY, loss == MARGIN],
        [
            jnp.exp(right - total),
            jnp.maximum(right - total, -_MOST_CROSS_ENTROPY),
            right - rivals.max(-1),
        ],
        total - jnp.where(classes == loss, logits, 0).sum(-1),
    )
