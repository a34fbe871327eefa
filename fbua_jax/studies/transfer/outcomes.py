"""Reading finished trials as rates, rows of `results.csv` and cells of tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Cell, Finding, percent
from fbua_jax.report.results import Row
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.plan import Plan


class Study(NamedTuple):
    title: str
    jobs: Callable[[Plan], list[Job]]
    present: Callable[["Outcomes"], Finding]


class Outcomes:
    """The results of a plan. A series is a list of trials that differ only in their seed."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.engine, self.classes = plan, plan.engine, plan.data.classes
        self.names = [victim.name for victim in plan.victims]

    @property
    def labels(self) -> np.ndarray:
        return self.plan.subset.load().labels

    @property
    def clean(self) -> np.ndarray:
        """[victims, chips]: predictions on the clean chips of the subset."""
        return self.predictions(Trial(self.plan.victims, self.plan.subset))

    @property
    def scored(self) -> list[Trial]:
        """The trials that the report has read."""
        return [t for t in self.engine.read if t.split is self.plan.subset and t != t.clean]

    def predictions(self, trial: Trial) -> np.ndarray:
        """[victims, chips]: the answers in a trial."""
        return np.array(
            [self.engine.arrays(trial, v)["predictions"] for v in range(len(self.names))]
        )

    def rates(self, trial: Trial, label: int | None = None) -> list[Rate | None]:
        """Each victim's fooling ratio on the chips that it gets right, or those of one class."""
        return [self.engine.rates(trial, v).get(self._key(label)) for v in range(len(self.names))]

    def _key(self, label: int | None) -> tuple[str, str]:
        return "fooling", "" if label is None else self.classes[label]

    def by_victim(self, series: Sequence[Trial], label: int | None = None) -> list[Rate | None]:
        by_seed = [self.rates(trial, label) for trial in series]
        return [metrics.mean_rate(rates) for rates in zip(*by_seed, strict=True)]

    def mean(self, series: Sequence[Trial]) -> Rate:
        """The fooling ratio, as a mean over victims and seeds."""
        mean = metrics.mean_rate(self.by_victim(series))
        assert mean, "the subset is never empty"
        return mean

    def transfers(self, series: Sequence[Trial]) -> np.ndarray:
        """[victims, true class, predicted class]: counts of chips, averaged over seeds."""
        labels, n = self.labels, len(self.classes)

        def counts(trial: Trial) -> list[np.ndarray]:
            pairs = zip(self.predictions(trial), self.clean == labels, strict=True)
            return [metrics.transfers(labels[kept], answers[kept], n) for answers, kept in pairs]

        return np.mean([counts(trial) for trial in series], 0)

    def failed(self, series: Sequence[Trial]) -> bool:
        return any(map(self.engine.failed, series))

    def mark(self, series: Sequence[Trial]) -> str:
        return " (failed)" if self.failed(series) else ""

    def title(self, series: Sequence[Trial]) -> str:
        return series[0].title + self.mark(series)

    def rows(self, study: str, trials: Sequence[Trial], label: int | None = None) -> list[Row]:
        return [
            row
            for trial in trials
            for victim, rate in enumerate(self.rates(trial, label))
            if rate
            for row in self.engine.rows(study, trial, victim, {self._key(label): rate})
        ]

    def cells(self, series: Sequence[Trial], label: int | None = None) -> list[Cell]:
        """A cell for each victim and one for their mean, with the paper's figure in brackets."""
        trial, rates = series[0], self.by_victim(series, label)
        condition = trial.condition if label is None else self.classes[label]
        paper = published.fooling(trial.attack, trial.made_on, trial.eps, condition)
        figures = [paper.get(name) if self.plan.norm == "linf" else None for name in self.names]
        known = [figure for figure in figures if figure is not None]
        paper_mean = float(np.mean(known)) if len(known) == len(figures) else None
        return list(
            map(percent, [*rates, metrics.mean_rate(rates)], [*figures, paper_mean], strict=True)
        )

    def seed_range(self, series: Sequence[Trial]) -> str:
        means = [100 * self.mean([trial]).value for trial in series]
        return f"{min(means):.1f}–{max(means):.1f}" if len(means) > 1 else ""
