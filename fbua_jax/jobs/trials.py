"""A trial: models, scored on some images, under one attack. Every command is a list of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fbua_jax.attacks import CLEAN, Method
from fbua_jax.core.threat import Threat
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.models import OpenModel
from fbua_jax.settings import show_eps


@dataclass(frozen=True)
class Trial:
    victims: tuple[OpenModel, ...]  # they share each block of changed images
    split: Split
    method: Method = CLEAN
    threat: Threat | None = None
    seed: int | None = None
    substitute: OpenModel | None = None  # what the attack is made against, if not the victim
    condition: str = ""  # see `evaluate.conditions`
    after: Trial | None = None  # attack only the images that this one leaves right

    @property
    def victim(self) -> OpenModel:
        """The first victim, and mostly the only one."""
        return self.victims[0]

    @property
    def target(self) -> OpenModel:
        """The model that the attack is made against."""
        return self.substitute or self.victim

    @property
    def clean(self) -> Trial:
        """The same victims on the unchanged images."""
        return Trial(self.victims, self.split)

    @property
    def attack(self) -> str:
        return self.method.name

    @property
    def made_on(self) -> str:
        return self.substitute.name if self.substitute else self.method.made_on

    @property
    def eps(self) -> float:
        return self.threat.eps if self.threat else 0

    @property
    def title(self) -> str:
        return f"{self.attack} on {self.substitute.name}" if self.substitute else self.attack

    @property
    def label(self) -> str:
        """A line for the list of jobs."""
        fold = "" if self.split.fold is None else f"fold {self.split.fold}"
        parts = (
            f"{self.victim.title} on {self.split.dataset}" if self == self.clean else self.title,
            show_eps(self.eps) if self.threat else "",
            "" if self.seed is None else f"seed {self.seed}",
            self.condition,
            "" if self == self.clean or self.victims[1:] else self.victim.title,
            f"{fold} {self.split.part}".strip(),
        )
        return ", ".join(filter(None, parts))

    def columns(self, victim: int = 0) -> dict[str, Any]:
        """Its columns in `results.csv`, for one of its victims."""
        return {
            "dataset": self.split.dataset,
            "attack": self.attack,
            "substitute": self.made_on,
            "victim": self.victims[victim].name,
            "defence": self.victims[victim].defence,
            "norm": self.threat.norm if self.threat else "",
            "eps": self.threat.eps if self.threat else None,
            "seed": self.seed,
            "fold": self.split.fold,
            "condition": ", ".join(filter(None, [self.split.part, self.condition])),
        }


def on_test_split(model: OpenModel) -> Trial:
    """The trial of one model on all its clean test images."""
    return Trial((model,), model.data.test)


def series(
    victims: tuple[OpenModel, ...],
    split: Split,
    method: Method,
    threat: Threat,
    seeds: Iterable[int],
    substitute: OpenModel | None = None,
) -> list[Trial]:
    """Trials that differ only in their seed. An attack that draws nothing gets one."""
    drawn: Iterable[int | None] = seeds if method.seeded else [None]
    return [Trial(victims, split, method, threat, seed, substitute) for seed in drawn]
