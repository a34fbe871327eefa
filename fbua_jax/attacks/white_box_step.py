"""One step of the white-box search. Its loss, grid and rate are arrays, so it compiles once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.attacks.gradient_uap import mean_gradient
from fbua_jax.core.resizing import along_axes, blurring
from fbua_jax.core.threat import Threat, project_each
from fbua_jax.core.types import Batch, Delta, Model
from fbua_jax.losses import Losses

CROSS_ENTROPY, SOFT_MARGIN, MARGIN = -3, -2, -1  # any other loss is the class to send chips to
_USUAL_MARGIN = 4.5  # scores are scaled to this, so that no model's softmax is saturated
_MOST_CROSS_ENTROPY = 9.0


class Run(NamedTuple):
    """One attack among those that the search tries."""

    delta: Any
    velocity: Any
    loss: Any
    blurs: Any  # for the gradient's height and width
    eps: Any
    l2: Any
    gain: Any  # multiplies the scores
    momentum: Any = np.float32(0.9)
    cap: Any = np.float32(9)


def begin(delta: np.ndarray, loss: int, grid: int | None, threat: Threat, margin: float) -> Run:
    """Start a run from `delta`.

    Args:
        delta: The start, within the budget.
        loss: `CROSS_ENTROPY`, `SOFT_MARGIN`, `MARGIN`, or a target class.
        grid: The gradient keeps what so many samples a side can hold, or with None everything.
        threat: The budget.
        margin: The model's usual margin on clean chips.
    """
    return Run(
        np.float32(delta),
        np.zeros(delta.shape, np.float32),
        np.int32(loss),
        tuple(blurring(grid or side, side) for side in delta.shape[:2]),
        np.float32(threat.eps),
        np.bool(threat.norm == "l2"),
        np.float32(_USUAL_MARGIN / margin),
    )


def step(
    run: Run, rate: Array, model: Model, batch: Batch, axis_name: str | None = None
) -> tuple[Run, Delta]:
    """Move δ by `rate` of the budget, with momentum. Also returns the loss's gradient."""

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        return _loss(
            run.gain * model(batch.plus(delta[None])).logits, batch.labels, run.loss, run.cap
        )

    _, gradient = mean_gradient(objective, model, run.delta, batch, axis_name)
    slope = along_axes(jnp.where(jnp.isfinite(gradient), gradient, 0), *run.blurs)
    velocity = run.momentum * run.velocity + slope
    scaled = velocity / (jnp.abs(velocity).max() + 1e-30)  # or its square could underflow
    move = jnp.where(run.l2, scaled / (jnp.sqrt((scaled**2).mean()) + 1e-30), jnp.sign(velocity))
    moved = (run.delta - rate * run.eps * move)[None]
    delta = project_each(moved, Batch(moved, None), run.eps, run.l2)[0]
    return run._replace(delta=delta, velocity=velocity), gradient


def _loss(logits: Array, labels: Array, loss: Array, cap) -> Losses:
    """All but `MARGIN` are bounded below, so that fooled chips do not outweigh the rest."""
    classes = jnp.arange(logits.shape[-1])[None]
    is_label, total = classes == labels[:, None], jax.nn.logsumexp(logits, -1)
    right = jnp.where(is_label, logits, 0).sum(-1)
    margin = right - jnp.where(is_label, -jnp.inf, logits).max(-1)
    return jnp.select(
        [loss == CROSS_ENTROPY, loss == SOFT_MARGIN, loss == MARGIN],
        [jnp.maximum(right - total, -cap), jax.nn.softplus(margin), margin],
        total - jnp.where(classes == loss, logits, 0).sum(-1),
    )
