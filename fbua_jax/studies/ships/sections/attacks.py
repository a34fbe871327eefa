"""The paper's Table 1 and Figure 1: each attack on the undefended detector, beside the controls."""

from functools import partial

import numpy as np

from fbua_jax.attacks import CONTROLS
from fbua_jax.evaluate.detection_metrics import SIZES, THRESHOLD
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.detection import WITHOUT_DUPLICATES, example_rows
from fbua_jax.jobs.models import OpenModel
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Finding, Plot, Table
from fbua_jax.report.results import CLEAN
from fbua_jax.settings import show_eps
from fbua_jax.studies.ships import published
from fbua_jax.studies.ships.outcomes import Outcomes, Series
from fbua_jax.studies.ships.plan import PAPERS_THREE, Plan
from fbua_jax.studies.ships.sections.tables import paper_table


def _lines(plan: Plan, victim: OpenModel, eps: float) -> list[Series]:
    files = [file.name for file, budget in plan.files.items() if budget == eps]
    on_test = partial(plan.series, victim, plan.data.test, eps=eps)
    return [
        *map(on_test, (CLEAN, *plan.preset.attacks)),
        *[on_test(name, substitute=s) for s in plan.substitutes for name in plan.preset.attacks],
        *map(on_test, (*files, *CONTROLS)),
    ]


def series(plan: Plan) -> list[Series]:
    return [s for v in plan.victims for eps in plan.eps for s in _lines(plan, v, eps)]


def headline(outcomes: Outcomes) -> list[Table]:
    plan = outcomes.plan
    return [
        paper_table(
            outcomes,
            file_name("attacks", victim.name, show_eps(eps)),
            f"{victim.name} on {plan.data.test.size:,} scenes of {plan.data.name}, at a root "
            f"mean square of {show_eps(eps)}; figures in %. The last six rows are controls. In "
            "brackets the paper's Table 1, whose budget is not given.",
            "attack",
            [
                (outcomes.title(s), s, published.TABLE_1.get(s[0].title))
                for s in _lines(outcomes.plan, victim, eps)
            ],
        )
        for victim in plan.victims
        for eps in plan.eps
    ]


def verdicts(outcomes: Outcomes) -> list[str]:
    plan = outcomes.plan
    under = partial(plan.series, plan.victims[0], plan.data.test)
    rivals = {"fgsm": "under FGSM", "gaussian": "under unselected noise"}
    run = {*plan.preset.attacks, *CONTROLS}
    return [
        outcomes.compare(under("noe"), under(rival), ("under NOE", f"{name} of equal RMS"))
        for rival, name in rivals.items()
        if {"noe", rival} <= run
    ]


def present(outcomes: Outcomes) -> Finding:
    plan = outcomes.plan
    lines = _lines(plan, plan.victims[0], plan.eps[0])
    conditions = [*SIZES[1:], WITHOUT_DUPLICATES]
    columns = [(m, c) for m in ("ap50", "ap") for c in conditions if outcomes.mean(lines[0], m, c)]
    shown = [s for s in lines if s[0].title in (CLEAN, *PAPERS_THREE, "df_uap")]
    blocks: list[Block] = [
        Plot(
            "scenes",
            "Scenes before and after, not chosen by their results. Ships are green, and "
            f"detections scoring {THRESHOLD} or more orange.",
            partial(_scenes, outcomes, shown),
        ),
        Plot(
            "precision_recall",
            "Precision against recall at IoU 0.5. Unselected noise is dashed.",
            partial(
                _curves,
                outcomes,
                [s for s in lines if s[0].title not in {*CONTROLS} - {"gaussian"}],
            ),
        ),
        Table(
            "sizes",
            "By the ship's box in the file's own pixels: under 32², up to 96², and larger. "
            "Duplicates are test scenes that the training split holds too.",
            ["attack", *[f"{metric.upper()} {condition}" for metric, condition in columns]],
            [
                [outcomes.title(s), *[outcomes.cell(s, *column) for column in columns]]
                for s in lines
            ],
        ),
    ]
    return Finding(outcomes.rows("attacks", series(plan)), blocks)


def _scenes(outcomes: Outcomes, lines: list[Series]) -> figures.Figure:
    scenes = outcomes.plan.data.test.load()

    def picture(series: Series, row: int) -> figures.Boxed:
        arrays, scene = outcomes.arrays(series[0]), scenes.items[row]
        found = arrays["detections"][row]
        boxes = found[found[:, 5] >= THRESHOLD, :4] * (scene.zoom * 2)
        return figures.Boxed(arrays[f"example{row}"].astype(float), scene.boxes[:, :4], boxes)

    return figures.scenes(
        {s[0].title: [picture(s, row) for row in example_rows(scenes)] for s in lines}
    )


def _curves(outcomes: Outcomes, lines: list[Series]) -> figures.Figure:
    curves = {}
    for series in lines:
        y = (100 * np.mean([outcomes.arrays(trial)["curve"] for trial in series], 0)).tolist()
        curves[series[0].title] = figures.Curve(range(101), y, y, y, series[0].title in CONTROLS)
    return figures.curves(curves, "recall, %", "precision, %", dense=True)
