"""Reading finished trials as rates, rows of `results.csv` and cells of tables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fbua_jax.data import Chips
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.store import Job
from fbua_jax.report.blocks import Cell, Finding, beside
from fbua_jax.report.results import FAILED, Row
from fbua_jax.studies.crafting import crafted
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.trials import Trial


class Study(NamedTuple):
    title: str
    jobs: Callable[[Plan], list[Job]]
    present: Callable[["Outcomes"], Finding]


class Outcomes:
    """A series, below, is a list of trials that differ only in their seed."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.setup = plan, plan.setup
        self.names = list(plan.setup.victims)
        self.classes = plan.setup.victim_data.classes
        self.read: dict[Trial, np.ndarray] = {}

    @cached_property
    def chips(self) -> Chips:
        return self.plan.subset()

    @cached_property
    def clean(self) -> np.ndarray:
        """[victims, chips]: predictions on the clean chips of the subset."""
        rows = self.setup.store.arrays(self.plan.subset_job())["rows"]
        data = self.setup.victim_data
        return np.array([self.plan.clean_predictions(v, data)[rows] for v in self.plan.victims])

    def predictions(self, trial: Trial) -> np.ndarray:
        """[victims, chips]."""
        if trial not in self.read:
            self.read[trial] = self.setup.store.arrays(self.plan.score_job(trial))["predictions"]
        return self.read[trial]

    def rates(self, trial: Trial, label: int | None = None) -> list[Rate | None]:
        """Each victim's fooling ratio on the chips that it gets right, or those of one class."""
        labels = self.chips.labels
        counted = (self.clean == labels) & (label is None or labels == label)
        fooled = self.predictions(trial) != labels
        return [metrics.rate(own[kept]) for own, kept in zip(fooled, counted, strict=True)]

    def by_victim(self, series: Sequence[Trial], label: int | None = None) -> list[Rate | None]:
        by_seed = [self.rates(trial, label) for trial in series]
        return [metrics.mean_rate(rates) for rates in zip(*by_seed, strict=True)]

    def mean(self, series: Sequence[Trial]) -> Rate:
        """Over victims and seeds."""
        mean = metrics.mean_rate(self.by_victim(series))
        assert mean, "the subset is never empty"
        return mean

    def transfers(self, series: Sequence[Trial]) -> np.ndarray:
        """[victims, true class, predicted class]: counts of chips, averaged over seeds."""
        labels, n = self.chips.labels, len(self.classes)

        def counts(trial: Trial) -> list[np.ndarray]:
            pairs = zip(self.predictions(trial), self.clean == labels, strict=True)
            return [metrics.transfers(labels[kept], own[kept], n) for own, kept in pairs]

        return np.mean([counts(trial) for trial in series], 0)

    def metas(self, trial: Trial) -> list[dict]:
        return [crafted(job, self.setup.store).meta for job in self.plan.origin(trial)]

    def failed(self, series: Sequence[Trial]) -> bool:
        return any(not meta["moved"] for trial in series for meta in self.metas(trial))

    def mark(self, series: Sequence[Trial]) -> str:
        return " (failed)" if self.failed(series) else ""

    def title(self, series: Sequence[Trial]) -> str:
        return series[0].title + self.mark(series)

    def row(
        self, study: str, trial: Trial, victim: str, rate: Rate, metric: str, condition: str = ""
    ) -> Row:
        conditions = [trial.condition, condition, FAILED if self.failed([trial]) else ""]
        return Row(
            study=study,
            dataset=self.setup.victim_data.name,
            attack=trial.attack,
            substitute=trial.substitute,
            victim=victim,
            defence=self.setup.victims[victim].defence,
            norm=self.setup.norm,
            eps=trial.eps,
            seed=trial.seed,
            condition=", ".join(filter(None, conditions)),
            metric=metric,
            rate=rate,
        )

    def rows(self, study: str, trials: Sequence[Trial], label: int | None = None) -> list[Row]:
        condition = "" if label is None else self.classes[label]
        return [
            self.row(study, trial, victim, rate, "fooling", condition)
            for trial in trials
            for victim, rate in zip(self.names, self.rates(trial, label), strict=True)
            if rate
        ]

    def cells(self, series: Sequence[Trial], label: int | None = None) -> list[Cell]:
        """A cell for each victim and one for their mean, with the paper's figure in brackets."""
        trial, rates = series[0], self.by_victim(series, label)
        condition = trial.condition if label is None else self.classes[label]
        paper = published.fooling(trial.attack, trial.substitute, trial.eps, condition)
        figures = [paper.get(name) if self.setup.norm == "linf" else None for name in self.names]
        known = [figure for figure in figures if figure is not None]
        paper_mean = float(np.mean(known)) if len(known) == len(figures) else None
        return list(
            map(beside, [*rates, metrics.mean_rate(rates)], [*figures, paper_mean], strict=True)
        )

    def seed_range(self, series: Sequence[Trial]) -> str:
        means = [100 * self.mean([trial]).value for trial in series]
        return f"{min(means):.1f}–{max(means):.1f}" if len(means) > 1 else ""
