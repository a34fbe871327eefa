"""A trial is one perturbation, under one condition, scored on every victim."""

from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from fbua_jax import attacks
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.classify import Change, adding
from fbua_jax.evaluate.interference import interfere
from fbua_jax.report.results import CLEAN

MEAN_REMOVED = "mean removed"


@dataclass(frozen=True)
class Trial:
    attack: str  # an attack, a control, the stem of a file, or CLEAN
    substitute: str = ""
    eps: float = 0
    seed: int | None = None
    centred: bool = False
    interference: str = ""
    disturbs: Literal["delta", "image"] = "delta"

    @property
    def condition(self) -> str:
        if self.interference and self.disturbs == "image":
            return f"{self.interference} on image"
        return MEAN_REMOVED if self.centred else self.interference

    @property
    def title(self) -> str:
        return f"{self.attack} on {self.substitute}" if self.substitute else self.attack


def fitted(trial: Trial, delta: np.ndarray | None, threat: Threat, side: int) -> np.ndarray:
    """The trial's δ for inputs of `side`, within the budget. Controls are drawn at that size."""
    shape = side, side, 1
    if delta is not None:
        made = threat.project(resize(delta, side))
    elif trial.attack == CLEAN:
        return np.zeros(shape, np.float32)
    else:
        made = attacks.control(trial.attack, jax.random.key(trial.seed or 0), shape, threat)
    return np.asarray(_without_mean(threat, made) if trial.centred else made)


_without_mean = jax.jit(Threat.without_mean, static_argnums=0)


def change_of(trial: Trial, delta: np.ndarray) -> Change:
    """x + δ; with an interference T, either x + T(δ) or T(x + δ). All are clipped to [0, 1]."""

    name, seed, add = trial.interference, trial.seed or 0, adding(delta)

    def disturbed(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if trial.disturbs == "image":
            return interfere(name, add(images, rows), rows, seed).clip(0, 1)
        enlarged = np.asarray(resize(images, len(delta)))
        return (enlarged + interfere(name, delta[None], rows, seed)).clip(0, 1)

    return disturbed if name else add
