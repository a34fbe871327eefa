"""A detector's figures in an audit: accuracy is AP50, and fooling the share of found ships lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fbua_jax.auditing.options import SCENE_ACCESS, Rung
from fbua_jax.auditing.verdict import ACCURACY, FOOLING, NO_RATE, Verdict, Words, WorstCase
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.detection_metrics import Measures, summarised
from fbua_jax.evaluate.metrics import Rate, Rates
from fbua_jax.jobs import detection
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.trials import Trial

AP, FALSE_ALARMS = ("ap", ""), ("false_alarms", "")
_BY_SCENE = "natural", "query", "per_image"  # rungs that choose a change for each scene
_GUESSING = 0.1  # AP50


@dataclass(frozen=True, eq=False)
class SceneVerdict(Verdict):
    words: ClassVar[Words] = Words(
        "scene", "AP50", "lost", "of the found ships are lost", "has an AP50 of {} on clean scenes",
        "has an AP50 of {}",
    )  # fmt: skip
    access: ClassVar[dict[Rung, str]] = SCENE_ACCESS

    def measures(self, trial: Trial, split: Split | None = None) -> Measures:
        """Of a trial's own scenes, or of a sample of them."""
        if split is None or split is trial.split:
            return detection.stored_measures(self.engine.arrays(trial))
        return detection.measured(self.model, split.load(), self.array(trial, "detections", split))

    def rates(self, trial: Trial) -> Rates:
        return _named(self.engine.rates(trial), self.measures(trial))

    def right(self, trial: Trial, split: Split | None = None) -> np.ndarray:
        """AP50 on the scenes as they are, and then on each resampling of them."""
        return self.measures(trial, split).ap50[0]

    def difference(self, first: np.ndarray, second: np.ndarray, split: Split) -> Rate:
        return summarised(first - second, split.size) or NO_RATE

    def universal(self, threat: Threat) -> WorstCase | None:
        cases = [case for rung, case in self.at(threat).items() if rung not in _BY_SCENE]
        return max(cases, key=lambda case: case.fooling.value, default=None)

    def beating(self, case: WorstCase) -> list[Rung]:
        """NOE is noise chosen for each scene: only a per-image attack must do as well as it."""
        lower = [] if case.rung == "query" else super().beating(case)
        return [rung for rung in lower if rung != "query" or case.rung == "per_image"]

    @property
    def is_near_chance(self) -> bool:
        return self.accuracy().value < _GUESSING

    def _mean(self, key: tuple[str, str], rates: Sequence[Rate | None]) -> Rate | None:
        if key != FALSE_ALARMS:
            return super()._mean(key, rates)
        value, low, high, n = np.mean([rate for rate in rates if rate], 0).tolist()  # no share
        return Rate(value, low, high, round(n))

    def _worst_case(self, rung: Rung, threat: Threat, trials: Sequence[Trial]) -> WorstCase:
        """Each scene gets the trial that loses most of its ships, then that with most alarms."""
        split, clean = trials[0].split, self.measures(trials[0].clean)
        used = sorted(trials, key=lambda trial: self.accuracy(trial).value)
        if rung not in _BY_SCENE:
            used = [max(used, key=lambda trial: self.fooling(trial).value)]
        each = [self.measures(trial, split) for trial in used]
        lost, alarms = np.array([(m.lost(clean), m.false_alarms) for m in each]).swapaxes(0, 1)
        chosen = (lost * (alarms.max() + 1) + alarms).argmax(0)
        by_trial = [self.array(trial, "detections", split) for trial in used]
        found = [by_trial[number][row] for row, number in enumerate(chosen)]
        worst = detection.measured(self.model, split.load(), found)
        rates = {FOOLING: NO_RATE} | _named(detection.scene_rates(worst, clean), worst)
        attack = " + ".join(dict.fromkeys(used[n].attack for n in np.unique(chosen)))
        failed = list(filter(self.engine.failed, trials))
        return WorstCase(rung, threat, trials, used, failed, worst.ap50[0], rates, attack, chosen)


def _named(rates: Rates, measures: Measures) -> Rates:
    """Add the false alarms in a scene, and the two figures under the names that gates read."""
    headline = {FOOLING: rates.get(("success", "")), ACCURACY: rates.get(("ap50", ""))}
    known = {key: rate for key, rate in headline.items() if rate}
    return known | rates | {FALSE_ALARMS: detection.mean_by_scene(measures.false_alarms)}
