"""Reading finished trials as rates, rows of `results.csv` and cells of tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fbua_jax.evaluate.detection_metrics import summarised
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Cell, Finding, percent
from fbua_jax.report.results import Row
from fbua_jax.studies.ships.plan import Plan

type Series = Sequence[Trial]  # trials whose figures are averaged: seeds, or folds


class Study(NamedTuple):
    title: str
    series: Callable[[Plan], Sequence[Series]]
    present: Callable[["Outcomes"], Finding]


class Outcomes:
    """The results of a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.engine, self.arrays = plan, plan.engine, plan.engine.arrays

    def title(self, series: Series) -> str:
        return series[0].title + " (failed)" * any(map(self.engine.failed, series))

    def rows(self, study: str, every: Iterable[Series]) -> list[Row]:
        trials = dict.fromkeys(trial for series in every for trial in series)
        return [row for trial in trials for row in self.engine.rows(study, trial)]

    def mean(self, series: Series, metric: str = "ap50", condition: str = "") -> Rate | None:
        """Average a figure, and the ends of its interval too, which is on the safe side."""
        rates = [
            rate for trial in series if (rate := self.engine.rates(trial).get((metric, condition)))
        ]
        if not rates:
            return None
        value, low, high, _ = np.mean(rates, 0).tolist()
        return Rate(value, low, high, min(rate.n for rate in rates))

    def ap50(self, series: Series) -> float:
        """The mean AP50, in percent."""
        return 100 * float(np.mean([self.arrays(trial)["ap50"][0, 0] for trial in series]))

    def cell(
        self, series: Series, metric: str = "ap50", condition: str = "", paper: float | None = None
    ) -> Cell:
        return percent(self.mean(series, metric, condition), paper)

    def grey_levels(self, series: Series) -> float:
        """The measured root mean square, of 255."""
        return 255 * float(np.mean([self.arrays(trial)["rms"].mean() for trial in series]))

    def spread(self, series: Series) -> str:
        values = [self.ap50([trial]) for trial in series]
        return f"{min(values):.1f}–{max(values):.1f}" if len(values) > 1 else ""

    def compare(self, first: Series, other: Series, names: tuple[str, str]) -> str:
        """A sentence on a difference in AP50, from the same resamplings of the same scenes."""
        ours, theirs = (np.mean([self.arrays(t)["ap50"][0] for t in s], 0) for s in (first, other))
        scored = [i for split in {trial.split for trial in first} for i in split.load().ids]
        # Folds are resampled apart, which would count a scene that two of them hold as two.
        gaps, repeats = 100 * (ours - theirs), len(scored) / len(set(scored))
        gap = summarised(gaps[0] + (gaps - gaps[0]) * repeats**0.5, 0)
        if gap is None:
            return f"There are no ships on which to compare {names[0]} and {names[1]}."
        verdict = "higher" if gap.low > 0 else "lower" if gap.high < 0 else "not clearly different"
        return (
            f"AP50 is {verdict} {names[0]} than {names[1]}: {self.ap50(first):.1f} against "
            f"{self.ap50(other):.1f} (difference {gap.value:+.1f}, 95% interval {gap.low:+.1f} to "
            f"{gap.high:+.1f})."
        )
