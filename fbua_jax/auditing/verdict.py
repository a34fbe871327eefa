"""One model's figures in an audit. The report, gate, CSV and summary all read these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fbua_jax.auditing.options import ACCESS, Rung
from fbua_jax.core.threat import Threat
from fbua_jax.data import Chips
from fbua_jax.evaluate.metrics import Rate, Rates
from fbua_jax.jobs.classification import chip_rates
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel, is_near_chance
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.results import FAILED, WORST_CASE, Row

ACCURACY, FOOLING = ("accuracy", ""), ("fooling", "")
CLEAR_GAP = 0.03  # on top of the intervals, before two rates count as different


@dataclass(frozen=True, eq=False)
class WorstCase:
    """A rung's result at one budget.

    A universal attacker must choose one δ, so it is that of the strongest. A per-image attacker
    chooses for each chip, so a chip is right only if no attack fools it.
    """

    rung: Rung
    threat: Threat
    trials: Sequence[Trial]
    used: Sequence[Trial]  # those that the figures come from
    failed: Sequence[Trial]  # those that had nothing to follow
    right: np.ndarray  # by chip
    rates: Rates

    @property
    def attack(self) -> str:
        return " + ".join(trial.attack for trial in self.used)

    @property
    def fooling(self) -> Rate:
        return self.rates[FOOLING]

    @property
    def accuracy(self) -> Rate:
        return self.rates[ACCURACY]


@dataclass(frozen=True, eq=False)
class Verdict:
    engine: Engine
    clean: Trial
    probes: Mapping[str, Trial]  # clean chips under some condition, by its name
    trials: Mapping[tuple[Rung, Threat], Sequence[Trial]]
    whole: Sequence[Rung]  # the rungs that ran with all their usual attacks
    untested: Mapping[Rung, str]  # those that were asked for, with why they could not run
    misfed: str = ""  # a sign that the model is not fed as it was trained

    @property
    def model(self) -> OpenModel:
        return self.clean.victim

    @property
    def chips(self) -> Chips:
        return self.clean.split.load()

    def right(self, trial: Trial) -> np.ndarray:
        return self.engine.arrays(trial)["predictions"] == self.chips.labels

    def accuracy(self, trial: Trial | None = None) -> Rate:
        """Under a trial, or on clean chips."""
        return self.engine.rates(trial or self.clean)[ACCURACY]

    def fooling(self, trial: Trial) -> Rate:
        return self.engine.rates(trial)[FOOLING]

    @cached_property
    def worst(self) -> list[WorstCase]:
        """By budget, and within it from least access to most."""
        return [self._worst_case(*key, trials) for key, trials in self.trials.items()]

    def at(self, threat: Threat) -> dict[Rung, WorstCase]:
        return {case.rung: case for case in self.worst if case.threat == threat}

    def universal(self, threat: Threat) -> WorstCase | None:
        """The worst of the universal rungs. Of equals, the one that needs least access."""
        cases = [case for rung, case in self.at(threat).items() if rung != "per_image"]
        return max(cases, key=lambda case: case.fooling.value, default=None)

    def beating(self, case: WorstCase) -> list[Rung]:
        """The rungs with less access that clearly fool more: a sign that a search fell short."""
        if case.rung == "transfer" or case.rung not in self.whole:
            return []
        lower = list(ACCESS)[: list(ACCESS).index(case.rung)]
        return [
            rung
            for rung, other in self.at(case.threat).items()
            if rung in lower and other.fooling.low > case.fooling.high + CLEAR_GAP
        ]

    @property
    def is_near_chance(self) -> bool:
        """Judged by the mean over classes, which naming the largest class cannot raise."""
        by_class = [rate.value for (_, name), rate in self.engine.rates(self.clean).items() if name]
        return sum(map(bool, by_class)) < 2 or is_near_chance(
            float(np.mean(by_class)), 1 / len(self.model.classes)
        )

    def rows(self, study: str) -> list[Row]:
        rows = self.engine.rows(study, self.clean)
        for trial in self.probes.values():
            rows += self.engine.rows(study, trial, rates={ACCURACY: self.accuracy(trial)})
        for case in self.worst:
            for trial in case.trials:
                rows += self.engine.rows(study, trial, rung=case.rung)
            rows += [
                replace(
                    row,
                    attack=WORST_CASE,
                    condition=FAILED * bool(case.failed),
                    metric=metric,
                    rate=rate,
                )
                for row in self.engine.rows(
                    study, case.used[0], rung=case.rung, seed=None, substitute=""
                )[:1]
                for metric, rate in (("fooling", case.fooling), ("accuracy", case.accuracy))
            ]
        return rows

    def _worst_case(self, rung: Rung, threat: Threat, trials: Sequence[Trial]) -> WorstCase:
        was_right, used = self.right(self.clean), trials
        if rung == "per_image":
            right = np.all([was_right, *map(self.right, trials)], 0)
        else:
            used = [max(trials, key=lambda t: (self.fooling(t).value, -self.accuracy(t).value))]
            right = self.right(used[0])
        failed = list(filter(self.engine.failed, trials))
        rates = chip_rates(self.clean.split, right, was_right)
        return WorstCase(rung, threat, trials, used, failed, right, rates)
