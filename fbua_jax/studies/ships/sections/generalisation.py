"""The paper's Tables 3 to 5: training on 40% of the scenes, with another 40% held out."""

from fbua_jax.attacks import CONTROLS
from fbua_jax.report.blocks import Block, Finding
from fbua_jax.report.results import CLEAN
from fbua_jax.studies.ships import published
from fbua_jax.studies.ships.outcomes import Outcomes, Series
from fbua_jax.studies.ships.plan import Fold, Plan
from fbua_jax.studies.ships.sections import defence
from fbua_jax.studies.ships.sections.tables import paper_table


def _pooled(by_fold: list[dict[str, Series]]) -> dict[str, Series]:
    return {name: [trial for fold in by_fold for trial in fold[name]] for name in by_fold[0]}


def _attacked(plan: Plan) -> dict[str, Series]:
    names = dict.fromkeys([*plan.defences, *CONTROLS])
    return _pooled([{n: plan.series(f.detector, f.test, n) for n in names} for f in plan.folds])


def _held_out(plan: Plan) -> dict[str, Series]:
    def clean(fold: Fold) -> dict[str, Series]:
        arms = defence.arms(plan, fold.detector, fold.train).items()
        return {arm: plan.series(model, fold.held_out, CLEAN) for arm, model in arms}

    return _pooled(list(map(clean, plan.folds)))


def _matrix(plan: Plan) -> defence.Matrix:
    by_fold = [
        defence.matrix(plan, defence.arms(plan, fold.detector, fold.train), fold.sample)
        for fold in plan.folds
    ]
    return {arm: _pooled([matrix[arm] for matrix in by_fold]) for arm in by_fold[0]}


def series(plan: Plan) -> list[Series]:
    tables = _attacked(plan), _held_out(plan), *_matrix(plan).values()
    return [series for table in tables for series in table.values()]


def verdicts(outcomes: Outcomes) -> list[str]:
    arms = {series[0].victim.defence: series for series in _held_out(outcomes.plan).values()}
    rivals = {"fgsm": "with FGSM", "gaussian": "with unselected noise", "clean": "on clean scenes"}
    return [
        outcomes.compare(arms["noe"], arms[rival], ("on held-out scenes after NOE training", name))
        for rival, name in rivals.items()
    ]


def present(outcomes: Outcomes) -> Finding:
    plan, folds = outcomes.plan, outcomes.plan.folds
    sizes = [split.size for split in folds[0][1:]]
    blocks: list[Block] = [
        f"All scenes are pooled and split anew, {len(folds)} time{'s' * (len(folds) > 1)}: about "
        f"{sizes[0]} to train on, {sizes[1]} to test on and {sizes[2]} held out, with duplicates "
        "on one side. Figures are means over folds, in %. Intervals cover the choice of scenes, "
        "not the luck of a training run; the range over folds shows some of that.",
        paper_table(
            outcomes,
            "generalisation_attacks",
            "The undefended detector on the test scenes. In brackets the paper's Table 3.",
            "attack",
            [(outcomes.title(s), s, published.TABLE_3.get(n)) for n, s in _attacked(plan).items()],
        ),
        paper_table(
            outcomes,
            "generalisation",
            "Clean held-out scenes. In brackets the paper's Tables 4 (undefended) and 5.",
            "training",
            [
                (arm, series, published.TABLES_4_AND_5.get(series[0].victim.defence))
                for arm, series in _held_out(plan).items()
            ],
        ),
        defence.matrix_table(
            outcomes,
            "generalisation_matrix",
            f"AP50 on {sizes[3]} held-out scenes a fold, attacked afresh.",
            _matrix(plan),
        ),
    ]
    return Finding(outcomes.rows("generalisation", series(plan)), blocks)
