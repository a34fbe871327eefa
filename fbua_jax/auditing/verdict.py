"""One model's figures in an audit. The report, gate, CSV and summary all read these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from fbua_jax.auditing.options import ACCESS, ATTACKED, UNIVERSAL, Rung
from fbua_jax.core.threat import Threat
from fbua_jax.data import Chips
from fbua_jax.evaluate.metrics import Rate, Rates, mean_rate, paired_difference
from fbua_jax.jobs.classification import chip_rates
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel, is_near_chance
from fbua_jax.jobs.trials import Trial

ACCURACY, FOOLING = ("accuracy", ""), ("fooling", "")
NO_RATE = Rate(0, 0, 1, 0)  # the fooling of a sample with no chip right
CLEAR_GAP = 0.03  # on top of the intervals, before two rates count as different


class Words(NamedTuple):
    """How a report speaks of a kind of model."""

    image: str = "chip"
    accuracy: str = "accuracy"
    fooled: str = "fooled"
    are_fooled: str = "are fooled"
    gets_clean: str = "gets {} of clean chips right"
    gets: str = "gets {} right"


@dataclass(frozen=True, eq=False)
class WorstCase:
    """A rung's result at one budget.

    A universal attacker must choose one δ, so it is that of the strongest. A per-image attacker
    chooses for each chip, so a chip is right only if no attack fools it. On the certified rung, a
    chip is right only if no attack can.
    """

    rung: Rung
    threat: Threat
    trials: Sequence[Trial]
    used: Sequence[Trial]  # those that the figures come from
    failed: Sequence[Trial]  # those that had nothing to follow
    right: np.ndarray  # by chip of `split`; for a detector, see `SceneVerdict.right`
    rates: Rates
    attack: str  # in words
    chosen: np.ndarray | None = None  # for each scene, a position in `used`

    @property
    def split(self) -> Split:
        """The chips that all its trials scored."""
        return self.trials[0].split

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
    words: ClassVar[Words] = Words()
    access: ClassVar[dict[Rung, str]] = ACCESS

    @property
    def model(self) -> OpenModel:
        return self.clean.victim

    @property
    def chips(self) -> Chips:
        return self.clean.split.load()

    def places(self, split: Split) -> np.ndarray:
        """Where the chips of a sample stand among all."""
        sampled = set(split.load().ids)
        return np.flatnonzero([name in sampled for name in self.chips.ids])

    def array(self, trial: Trial, name: str, split: Split | None = None) -> np.ndarray:
        """One of a trial's results by chip: of its own chips, or of a sample of them."""
        array = self.engine.arrays(trial)[name]
        return array[self.places(split)] if split and split is not trial.split else array

    def right(self, trial: Trial, split: Split | None = None) -> np.ndarray:
        return self.array(trial, "predictions", split) == (split or trial.split).load().labels

    def answer(self, trial: Trial, row: int, split: Split | None = None) -> str:
        """The class that the model names for one chip."""
        label = self.array(trial, "predictions", split)[row]
        return self.chips.classes[label] if label >= 0 else "other"

    def rates(self, trial: Trial) -> Rates:
        return self.engine.rates(trial)

    def difference(self, first: np.ndarray, second: np.ndarray, split: Split) -> Rate:
        """In accuracy, between two results of `right` on that split."""
        return paired_difference(first, second)

    def accuracy(self, trial: Trial | None = None) -> Rate:
        """Under a trial, or on clean chips."""
        return self.rates(trial or self.clean)[ACCURACY]

    def lowest_accuracy(self, case: WorstCase) -> Rate:
        """Of a worst case and its trials. A δ that fools fewer may also mend fewer by chance."""
        each = () if case is self.natural else map(self.accuracy, case.trials)
        return min((case.accuracy, *each))

    def fooling(self, trial: Trial) -> Rate:
        return self.rates(trial).get(FOOLING, NO_RATE)

    @cached_property
    def _by_rung(self) -> list[WorstCase]:
        return [self._worst_case(*key, trials) for key, trials in self.trials.items()]

    @cached_property
    def worst(self) -> list[WorstCase]:
        """Of the attacks: by budget, and within it from least access to most."""
        return [case for case in self._by_rung if case.rung in ATTACKED]

    @property
    def worst_corruption(self) -> WorstCase | None:
        """The natural rung, if a chip is right only under every corruption."""
        return next((case for case in self._by_rung if case.rung == "natural"), None)

    @cached_property
    def natural(self) -> WorstCase | None:
        """The natural rung's headline: the mean over its corruptions and severities."""
        if not (case := self.worst_corruption):
            return None
        each = list(map(self.rates, case.trials))
        rates = {
            key: self._mean(key, [of_trial.get(key) for of_trial in each]) or rate
            for key, rate in case.rates.items()
        }
        right = np.mean([self.right(trial) for trial in case.trials], 0)
        return replace(case, right=right, rates=rates, attack="mean of the corruptions")

    def _mean(self, key: tuple[str, str], rates: Sequence[Rate | None]) -> Rate | None:
        return mean_rate(rates)

    @property
    def certified(self) -> list[WorstCase]:
        return [case for case in self._by_rung if case.rung == "certified"]

    @property
    def cases(self) -> list[WorstCase]:
        """The headline of every rung, at each budget."""
        return [*filter(None, [self.natural]), *self.worst, *self.certified]

    def case(self, rung: Rung, threat: Threat) -> WorstCase | None:
        return next((c for c in self.cases if (c.rung, c.threat) == (rung, threat)), None)

    def at(self, threat: Threat) -> dict[Rung, WorstCase]:
        return {case.rung: case for case in self.worst if case.threat == threat}

    def universal(self, threat: Threat) -> WorstCase | None:
        """The worst of the universal rungs. Of equals, the one that needs least access."""
        cases = [case for rung, case in self.at(threat).items() if rung in UNIVERSAL]
        return max(cases, key=lambda case: case.fooling.value, default=None)

    def beating(self, case: WorstCase) -> list[Rung]:
        """The rungs with less access that clearly fool more: a sign that a search fell short."""
        if case.rung == "transfer" or case.rung not in self.whole:
            return []
        lower = ATTACKED[: ATTACKED.index(case.rung)]
        return [
            rung
            for rung, other in self.at(case.threat).items()
            if rung in lower and other.fooling.low > case.fooling.high + CLEAR_GAP
        ]

    def left_to_square(self, case: WorstCase) -> float:
        """The share of chips that Square fools, with no gradient, after those with one fail."""
        last = [trial for trial in case.trials if trial.after and trial.attack == "square"]
        return sum(self.accuracy(t.after).value - self.accuracy(t).value for t in last)

    @property
    def is_near_chance(self) -> bool:
        """Judged by the mean over classes, which naming the largest class cannot raise."""
        by_class = [rate.value for (_, name), rate in self.engine.rates(self.clean).items() if name]
        return sum(map(bool, by_class)) < 2 or is_near_chance(
            float(np.mean(by_class)), 1 / len(self.model.classes)
        )

    def _worst_case(self, rung: Rung, threat: Threat, trials: Sequence[Trial]) -> WorstCase:
        split, used = trials[0].split, trials
        was_right = self.right(trials[0].clean)
        if rung in UNIVERSAL:
            used = [max(trials, key=lambda t: (self.fooling(t).value, -self.accuracy(t).value))]
        right = np.all([self.right(trial, split) for trial in used], 0)
        if rung in ("natural", "per_image"):
            right &= was_right
        if rung == "certified":
            right &= self.array(trials[0], "radii") >= threat.eps
        rates = {FOOLING: NO_RATE} | chip_rates(split, right, was_right)
        names = dict.fromkeys("AutoAttack" if trial.after else trial.attack for trial in used)
        attack = "randomised smoothing" if rung == "certified" else " + ".join(names)
        failed = list(filter(self.engine.failed, trials))
        return WorstCase(rung, threat, trials, used, failed, right, rates, attack)
