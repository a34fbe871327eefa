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

_NEAR = 0.4  # the IoU from which a candidate may yet move onto a ship
_RAISED = 32  # false candidates; spread over all, the effort would lift none far enough
_NONE = -1e4  # the logit of a candidate that does not count


def hiding(output: Output, labels: Array) -> Losses:
    """Rises as the candidates on each ship score and fit worse.

    The best false one is raised a little too, so that a faint ship does not still rank first.
    """
    overlaps, odds = fits(output, labels), log_odds(output)
    is_near = overlaps > _NEAR
    merits = odds[:, None] + 2 * jnp.log(overlaps + 1e-6)
    ships = jax.nn.logsumexp(jnp.where(is_near, merits, _NONE), 2)
    false = jax.nn.logsumexp(jnp.where(is_near.any(1), _NONE, odds), 1)
    # A ship that is far below any threshold takes no more of the effort.
    return 0.2 * false - jax.nn.softplus(ships + 2).sum(1)


def alarming(output: Output, labels: Array) -> Losses:
    """Rises with the scores of the best candidates that are on no ship, until they are sure."""
    odds = jnp.where(fits(output, labels).max(1) < MATCH, log_odds(output), _NONE)
    best, _ = lax.top_k(odds, min(_RAISED, odds.shape[1]))
    return -jax.nn.softplus(1 - best).sum(1)


_HIDING, _ALARMING = (partial(ascend, loss=loss) for loss in (hiding, alarming))


def hide(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Make the detector lose the ships."""
    return Partial(_HIDING, _steps(steps, norm))


def false_alarms(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Make the detector report ships where there are none."""
    return Partial(_ALARMING, _steps(steps, norm))


def _steps(steps: int, norm: Norm) -> Steps:
    return Steps(steps, min(max(7.5 / steps, 0.4), 1.5), norm == "l2", momentum=0.5, decay=1.0)


def _universal(loss: Loss, threat: Threat, rate: float) -> Attack:
    """`rate` is Adam's, as a share of the budget."""

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        return -loss(model(batch.plus(delta[None])), batch.labels)

    return universal(objective, threat, optax.adam(rate * threat.eps))


hide_uap = partial(_universal, hiding)
false_alarm_uap = partial(_universal, alarming)
