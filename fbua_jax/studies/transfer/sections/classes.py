"""The paper's Tables 6, A5 and A6 and Figure 7: which classes are fooled, and into which."""

from functools import partial

import numpy as np

from fbua_jax.attacks import OFFSETS
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Cell, Finding, Plot, Table
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan

_MAX_DRAWN_CLASSES = 30


def studied(plan: Plan) -> list[list[Trial]]:
    """The perturbations in focus, and the offsets, whose dominant labels an attack may share."""
    eps = plan.eps[0]
    return plan.focus_trials(eps) + [plan.control_trials(name, eps) for name in OFFSETS]


def jobs(plan: Plan) -> list[Job]:
    return plan.engine.jobs(trial for series in studied(plan) for trial in series)


def present(outcomes: Outcomes) -> Finding:
    every, labels = studied(outcomes.plan), np.unique(outcomes.labels).tolist()
    blocks: list[Block] = [_dominant_table(outcomes, every)]
    for series in every:
        title = series[0].title
        lines = [[outcomes.classes[label], *outcomes.cells(series, label)] for label in labels]
        blocks.append(
            Table(
                file_name("classes", title),
                f"Fooling ratio in % by class, for {title}, averaged over seeds. In brackets the "
                "paper's Tables 6, A5 and A6, where it has them.",
                ("class", *outcomes.names, "mean"),
                [*lines, ["all", *outcomes.cells(series)]],
            )
        )
        if series[0].attack not in OFFSETS and len(outcomes.classes) <= _MAX_DRAWN_CLASSES:
            caption = (
                f"Chips by true class (rows) and answer (columns) under {title}, averaged over "
                "seeds. A filled column is a dominant label. The paper's Figure 7."
            )
            draw = partial(_draw, outcomes, series)
            blocks.append(Plot(file_name("class_transfers", title), caption, draw))
    trials = [trial for series in every for trial in series]
    return Finding([row for c in labels for row in outcomes.rows("classes", trials, c)], blocks)


def _dominant_table(outcomes: Outcomes, every: list[list[Trial]]) -> Table:
    lines: list[list[Cell | str]] = []
    for series in every:
        for name, counts in zip(outcomes.names, outcomes.transfers(series), strict=True):
            dominant = metrics.dominant_labels(counts)
            inside = np.isin(range(len(counts)), dominant)
            fooled = [_fooled_share(counts, rows) for rows in (inside, ~inside)]
            lines.append(
                [series[0].title, name, ", ".join(outcomes.classes[c] for c in dominant), *fooled]
            )
    return Table(
        "dominant_labels",
        "Dominant labels are the fewest classes that receive 80% of the fooled chips, largest "
        "first. The paper finds that chips of those classes are themselves hard to fool.",
        ("perturbation", "victim", "dominant labels", "their chips fooled, %", "others fooled, %"),
        lines,
        labels=3,
    )


def _fooled_share(counts: np.ndarray, rows: np.ndarray) -> Cell:
    if not counts[rows].sum():
        return Cell("–")
    share = 1 - np.diag(counts)[rows].sum() / counts[rows].sum()
    return Cell(f"{100 * share:.1f}", shade=share)


def _draw(outcomes: Outcomes, series: list[Trial]) -> figures.Figure:
    transfers, classes = outcomes.transfers(series).round(), outcomes.classes
    pairs = zip(outcomes.names, transfers, strict=True)
    panels = [figures.Matrix(name, classes, classes, counts) for name, counts in pairs]
    return figures.matrices(panels, across=4, cell=0.2, top=transfers.max(), hide_zeros=True)
