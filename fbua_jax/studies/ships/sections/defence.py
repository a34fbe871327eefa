"""The paper's Table 2: further training on attacked copies, against fresh and stale attacks."""

from fbua_jax.attacks import CONTROLS
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.models import OpenModel
from fbua_jax.report.blocks import Block, Cell, Finding, Table
from fbua_jax.settings import show_eps
from fbua_jax.studies.ships import published
from fbua_jax.studies.ships.outcomes import Outcomes, Series
from fbua_jax.studies.ships.plan import Plan
from fbua_jax.studies.ships.sections.tables import Line, paper_table

UNDEFENDED = "undefended"
Matrix = dict[str, dict[str, Series]]  # by training, then by attack


def arms(plan: Plan, base: OpenModel, train: Split) -> dict[str, OpenModel]:
    defended = [plan.defended(base, train, attack) for attack in plan.defences]
    return {UNDEFENDED: base, **{f"with {model.defence} copies": model for model in defended}}


def matrix(plan: Plan, detectors: dict[str, OpenModel], split: Split) -> Matrix:
    names = dict.fromkeys([*plan.defences, *CONTROLS])
    return {
        arm: {n: plan.series(model, split, n) for n in names} for arm, model in detectors.items()
    }


def matrix_table(outcomes: Outcomes, name: str, caption: str, cells: Matrix) -> Table:
    rows = [[Cell(arm), *map(outcomes.cell, line.values())] for arm, line in cells.items()]
    return Table(name, caption, ["training", *cells[UNDEFENDED]], rows)


def _matrix(plan: Plan) -> Matrix:
    return matrix(plan, arms(plan, plan.victims[0], plan.data.train), plan.data.test)


def _same_attack(plan: Plan) -> list[Line]:
    base = plan.victims[0]
    lines: list[Line] = []
    for name, figures in published.TABLE_2.items():
        model = plan.defended(base, plan.data.train, name)
        stale = plan.series(model, plan.data.test, name, substitute=base)
        lines.append((f"{name}, made on the undefended detector", stale, figures))
        lines.append((f"{name}, made afresh", plan.series(model, plan.data.test, name), figures))
    return lines


def series(plan: Plan) -> list[Series]:
    cells = [series for line in _matrix(plan).values() for series in line.values()]
    return cells + [series for _, series, _ in _same_attack(plan)]


def present(outcomes: Outcomes) -> Finding:
    plan = outcomes.plan
    blocks: list[Block] = [
        "Each detector goes on from the undefended one for the same number of steps, on the "
        "training scenes and one copy of each. The copies are attacked once, at a root mean square "
        f"of {show_eps(plan.eps[0])}; clean copies are the control.",
        paper_table(
            outcomes,
            "defence",
            "A detector under the attack that it was trained with, in %. In brackets the paper's "
            "Table 2, which does not say whether its attack was made afresh.",
            "attack",
            _same_attack(plan),
        ),
        matrix_table(
            outcomes,
            "defence_matrix",
            "AP50 in % under each attack and control, made afresh against each detector.",
            _matrix(plan),
        ),
    ]
    return Finding(outcomes.rows("defence", series(plan)), blocks)
