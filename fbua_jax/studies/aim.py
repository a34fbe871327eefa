"""What an attack is after, and how its success is counted."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import optax

from fbua_jax import attacks
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack
from fbua_jax.data.names import find_class
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.settings import Norm

Classes = tuple[str, ...]


@dataclass(frozen=True)
class Aim:
    """An attack by name, or one that chooses classes: where to send them, and which to move."""

    attack: str
    target: str | None = None
    move: Classes = ()

    def build(self, threat: Threat, classes: Classes, detector: bool = False) -> Attack:
        if is_plugin(self.attack):
            return attacks.named(self.attack, threat)
        if detector:
            return attacks.df_uap(threat, optax.adam(threat.eps / 8))
        return _built_in(self, threat.norm, classes)

    def labels(self, classes: Classes) -> tuple[int | None, list[int]]:
        """The target and the classes to move, as positions in `classes`."""
        target = None if self.target is None else find_class(self.target, classes)
        return target, [find_class(name, classes) for name in self.move]

    def rates(
        self, labels: np.ndarray, answers: np.ndarray, classes: Classes
    ) -> dict[tuple[str, str], Rate | None]:
        """By metric and condition, from the answers on chips that were classified right."""
        target, move = self.labels(classes)
        fooled, aimed_at = answers != labels, np.isin(labels, move or labels)
        hits = {}
        if target is not None:
            hits["success", f"target {self.target}"] = (
                answers[aimed_at & (labels != target)] == target
            )
        if move:
            hits["fooling", "classes to move"] = fooled[aimed_at]
            hits["fooling", "classes to keep"] = fooled[~aimed_at]
        return {key: metrics.rate(own) for key, own in (hits or {("fooling", ""): fooled}).items()}


@cache
def _built_in(aim: Aim, norm: Norm, classes: Classes) -> Attack:
    """These take their budget from `init`, so every budget and seed shares one compiled step."""
    threat, (target, move) = Threat(norm=norm), aim.labels(classes)
    if move:
        return attacks.discriminative(threat, move, target)
    return attacks.named(aim.attack, threat) if target is None else attacks.targeted(threat, target)
