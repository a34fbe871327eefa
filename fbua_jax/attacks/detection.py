"""Attacks on a detector's scores: they hide ships, or raise false alarms.

They need only candidate boxes and their scores, so they suit any detector. The two aims are those
of Chow et al., Adversarial Objectness Gradient Attacks in Real-time Object Detection Systems, 2020,
https://arxiv.org/abs/2004.04320.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from fbua_jax.attacks.gradient import Loss, Steps, ascend
from fbua_jax.attacks.gradient_uap import universal
from fbua_jax.core.candidates import MATCH, fits, log_odds
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Delta, Model, Output, PerImage
from fbua_jax.losses import Losses
from fbua_jax.settings import Norm

_NEAR = 0.3  # the IoU from which a candidate may yet move onto a ship


def hiding(output: Output, labels: Array) -> Losses:
    """Rises as the best score of the candidates on each ship falls."""
    overlaps = lax.stop_gradient(fits(output, labels))
    best = jax.nn.logsumexp(jnp.where(overlaps > _NEAR, log_odds(output)[:, None], -1e4), 2)
    return -jax.nn.softplus(best + 4).sum(1)


def alarming(output: Output, labels: Array) -> Losses:
    """Rises with the scores of the candidates that are on no ship."""
    false = lax.stop_gradient(fits(output, labels)).max(1) < MATCH
    return jnp.where(false, lax.logistic(log_odds(output) / 2), 0).sum(1)


_HIDING, _ALARMING = (partial(ascend, loss=loss) for loss in (hiding, alarming))


def hide(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Make the detector lose the ships."""
    return Partial(_HIDING, _steps(steps, norm))


def false_alarms(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Make the detector report ships where there are none."""
    return Partial(_ALARMING, _steps(steps, norm))


def _steps(steps: int, norm: Norm) -> Steps:
    return Steps(steps, min(max(5 / steps, 0.25), 1), norm == "l2", momentum=0.5, decay=1.0)


def _universal(loss: Loss, threat: Threat) -> Attack:
    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        return -loss(model(batch.plus(delta[None])), batch.labels)

    return universal(objective, threat, optax.adam(threat.eps / 4))


hide_uap = partial(_universal, hiding)
false_alarm_uap = partial(_universal, alarming)
