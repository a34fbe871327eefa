"""AP against the budget, and the budget at which each attack reaches the paper's figure."""

from functools import partial
from itertools import pairwise

from fbua_jax.attacks import CONTROLS
from fbua_jax.report import figures
from fbua_jax.report.blocks import Finding, Plot, Table
from fbua_jax.report.results import CLEAN
from fbua_jax.studies.ships import published
from fbua_jax.studies.ships.outcomes import Outcomes, Series
from fbua_jax.studies.ships.plan import Plan


def _sweeps(plan: Plan) -> dict[str, list[Series]]:
    victim, budgets = plan.victims[0], plan.preset.budgets
    return {
        name: [plan.series(victim, plan.sample, name, eps) for eps in budgets]
        for name in dict.fromkeys([*plan.defences[1:], *CONTROLS])
    }


def series(plan: Plan) -> list[Series]:
    clean = plan.series(plan.victims[0], plan.sample, CLEAN)
    return [clean, *[series for sweep in _sweeps(plan).values() for series in sweep]]


def present(outcomes: Outcomes) -> Finding:
    plan, sweeps = outcomes.plan, _sweeps(outcomes.plan)
    table = Table(
        "budgets",
        f"AP50 in % on {plan.sample.size} test scenes, where it is "
        f"{outcomes.ap50(series(plan)[0]):.1f} clean, by root mean square in grey levels of 255. "
        "The last column is where the attack falls to the paper's figure, in brackets.",
        [
            "attack",
            *[f"{255 * eps:.3g}" for eps in plan.preset.budgets],
            "reaches the paper at",
        ],
        [
            [name, *map(outcomes.cell, sweep), _reaches(outcomes, name, sweep)]
            for name, sweep in sweeps.items()
        ],
    )
    figure = Plot(
        "budgets",
        "AP50 against the measured root mean square, with 95% intervals over scenes for the "
        "attacks. Controls are dashed.",
        partial(_draw, outcomes, sweeps),
    )
    return Finding(outcomes.rows("budgets", series(plan)), [figure, table])


def _reaches(outcomes: Outcomes, name: str, sweep: list[Series]) -> str:
    if name not in published.TABLE_1:
        return ""
    goal = published.TABLE_1[name]["ap50"]
    points = [(outcomes.grey_levels(series), outcomes.ap50(series)) for series in sweep]
    if outcomes.ap50([sweep[0][0].clean]) <= goal:
        return f"below it when clean ({goal:.1f})"
    if points[0][1] <= goal:
        return f"{points[0][0]:.3g} or less ({goal:.1f})"
    for (low, above), (high, below) in pairwise(points):
        if below <= goal:
            share = (above - goal) / (above - below)
            return f"{low ** (1 - share) * high**share:.3g} ({goal:.1f})"
    return f"over {points[-1][0]:.3g} ({goal:.1f})"


def _draw(outcomes: Outcomes, sweeps: dict[str, list[Series]]) -> figures.Figure:
    curves = {}
    for name, sweep in sweeps.items():
        rates = [(outcomes.grey_levels(s), rate) for s in sweep if (rate := outcomes.mean(s))]
        y, low, high = ([100 * rate[i] for _, rate in rates] for i in range(3))
        band = (y, y) if name in CONTROLS else (low, high)
        curves[name] = figures.Curve([x for x, _ in rates], y, *band, name in CONTROLS)
    return figures.curves(curves, "root mean square, grey levels of 255", "AP50, %", log=True)
