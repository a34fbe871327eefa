"""The paper's Tables 4, A1 and A2: fooling against the budget, beside noise and other controls."""

from functools import partial

from fbua_jax.attacks import CONTROLS
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Finding, Plot, Table, interval
from fbua_jax.settings import show_eps
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan


def _series(plan: Plan) -> list[list[Trial]]:
    return [
        series
        for eps in plan.preset.budgets
        for series in [*plan.focus_trials(eps), *[plan.control_trials(c, eps) for c in CONTROLS]]
    ]


def jobs(plan: Plan) -> list[Job]:
    return plan.engine.jobs(trial for series in _series(plan) for trial in series)


def present(outcomes: Outcomes) -> Finding:
    every = _series(outcomes.plan)
    figure = Plot(
        "budgets",
        "Mean fooling ratio against the budget, with 95% intervals over chips. Controls are "
        "dashed. Each attack is crafted anew at each budget.",
        partial(_draw, outcomes, every),
    )
    table = Table(
        "budgets",
        "Fooling ratio in %. Rows with a range are means over seeds. In brackets the paper's "
        "Tables 4, A1 and A2.",
        ("budget", "perturbation", *outcomes.names, "mean", "95% interval", "seeds' range"),
        [
            [
                show_eps(series[0].eps),
                outcomes.title(series),
                *outcomes.cells(series),
                interval(outcomes.mean(series)),
                outcomes.seed_range(series),
            ]
            for series in every
        ],
        labels=2,
    )
    return Finding(outcomes.rows("budgets", [t for s in every for t in s]), [figure, table])


def _draw(outcomes: Outcomes, every: list[list[Trial]]) -> figures.Figure:
    curves = {}
    for title in dict.fromkeys(series[0].title for series in every):
        line = [series for series in every if series[0].title == title]
        y, low, high = ([100 * outcomes.mean(series)[i] for series in line] for i in range(3))
        x = [round(255 * series[0].eps, 2) for series in line]
        curves[title] = figures.Curve(x, y, low, high, dashed=title in CONTROLS)
    return figures.curves(curves, "budget, grey levels of 255", "fooled, %")
