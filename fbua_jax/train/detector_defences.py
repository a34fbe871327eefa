"""Defences for detectors. As in the ship study, their budget is a root mean square."""

import jax.numpy as jnp

from fbua_jax import attacks
from fbua_jax.core.threat import at_rms
from fbua_jax.core.types import Images, PerImage
from fbua_jax.errors import require_known
from fbua_jax.train.defences import DEFENCES, Defence, TrainStep

_CLEAN_EVERY = 4  # so many windows, one is left as it is


def _against(attack: PerImage, cost: float) -> Defence:
    def perturb(step: TrainStep) -> tuple[Images, None]:
        batch = step.batch
        changes = attack(step.key, step.model, batch, step.eps) - batch.images
        clean = (batch.ids + 1)[:, None, None, None] % _CLEAN_EVERY == 0
        return jnp.where(clean, batch.images, at_rms(changes, batch, step.eps)), None

    return Defence(perturb, cost)


DETECTOR_DEFENCES = {
    "pgd": _against(attacks.pgd(1), 1.7),
    "noe": _against(attacks.noe(2, 4, whole_budget=True), 3.3),
    "none": DEFENCES["none"],
}


def detector_defence(name: str) -> Defence:
    """Look up a built-in defence for a detector."""
    require_known("defence for a detector", name, DETECTOR_DEFENCES)
    return DETECTOR_DEFENCES[name]
