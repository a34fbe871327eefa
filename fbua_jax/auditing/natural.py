"""The natural rung in a report: accuracy by corruption and severity, and example chips."""

from functools import partial

import numpy as np

from fbua_jax.auditing.scene_examples import scenes_plot
from fbua_jax.auditing.tables import Cells, plain
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.types import Batch
from fbua_jax.evaluate.corruptions import CORRUPTIONS, SEVERITIES
from fbua_jax.evaluate.metrics import Rate, mean_rate
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Cell, Plot, Table

_NAMED = 3


def _by_kind(case: WorstCase) -> dict[str, list[Trial]]:
    names = dict.fromkeys(trial.attack for trial in case.trials)
    return {name: [trial for trial in case.trials if trial.attack == name] for name in names}


def kind_accuracies(verdict: Verdict, case: WorstCase) -> dict[str, Rate]:
    """Each corruption's mean accuracy over its severities."""
    means = {n: mean_rate(map(verdict.accuracy, each)) for n, each in _by_kind(case).items()}
    return {name: rate for name, rate in means.items() if rate}


def natural_sentence(verdict: Verdict, case: WorstCase) -> str:
    means = kind_accuracies(verdict, case)
    worst = [f"{n} {means[n].value:.0%}" for n in sorted(means, key=means.__getitem__)[:_NAMED]]
    return (
        f"Under {len(means)} radar corruptions at {len(SEVERITIES)} severities, its mean "
        f"{verdict.words.accuracy} is {case.accuracy.value:.1%}. The lowest: {', '.join(worst)}."
    )


def natural_blocks(verdict: Verdict) -> list[Block]:
    if not (case := verdict.natural):
        return []
    kinds = _by_kind(case)
    curves = {
        name: figures.rate_curve(zip(SEVERITIES, map(verdict.accuracy, trials), strict=True))
        for name, trials in kinds.items()
    }
    measure = verdict.words.accuracy
    draw = partial(figures.curves, curves, "severity", f"{measure}, %")
    caption = f"{measure[0].upper()}{measure[1:]} under each corruption, with 95% intervals."
    return [Plot("corruptions", caption, draw), _table(verdict, case), _examples(verdict, case)]


def _examples(verdict: Verdict, case: WorstCase) -> Plot:
    kinds = _by_kind(case)
    if verdict.model.detects:
        means = kind_accuracies(verdict, case)
        worst = {name: kinds[name][-1] for name in sorted(means, key=means.__getitem__)[:_NAMED]}
        what = "The most harmful corruptions at their highest severity"
        return scenes_plot(verdict, "corrupted_scenes", what, worst)
    chips = {name: _pictures(verdict, trials) for name, trials in kinds.items()}
    caption = "One chip, clean and at each severity, with the model's answers."
    return Plot("corrupted_chips", caption, partial(figures.pictures, chips))


def _table(verdict: Verdict, case: WorstCase) -> Table:
    means = kind_accuracies(verdict, case)
    rows: list[Cells] = [
        [
            name,
            CORRUPTIONS[name].parameter,
            *[
                Cell(plain(verdict.accuracy(trial)).text, f"({value:g})")
                for trial, value in zip(trials, CORRUPTIONS[name].values, strict=True)
            ],
            plain(means[name]),
        ]
        for name, trials in _by_kind(case).items()
    ]
    caption = (
        f"By severity, the {verdict.words.accuracy} in %, with the parameter in brackets. The "
        "images hold no phase, so resolution, defocus and interference act on their power, as "
        "approximations."
    )
    header = "corruption", "parameter", *map(str, SEVERITIES), "mean"
    return Table("corruptions", caption, header, rows, 2)


def _pictures(verdict: Verdict, trials: list[Trial]) -> list[figures.Picture]:
    """Show the middle chip, which no result has picked."""
    chips = trials[0].split.load()
    rows = np.array([len(chips) // 2])
    batch = Batch(np.array(chips.images[rows]), None, ids=rows)
    return [
        figures.Picture(
            verdict.engine.change(trial, batch.images.shape[1:])(batch)[0],
            0,
            1,
            verdict.answer(trial, len(chips) // 2),
        )
        for trial in (trials[0].clean, *trials)
    ]
