"""The paper's Figures 5 and 6: the perturbations, and chips before and after."""

from functools import partial

import numpy as np

from fbua_jax.attacks import CONTROLS
from fbua_jax.core.types import Batch
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Finding, Plot
from fbua_jax.report.figures import Picture
from fbua_jax.settings import show_eps
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan

_MAX_CHIPS = 10


def _shown(plan: Plan) -> dict[str, list[Trial]]:
    eps, universal = plan.eps[0], [name for name, m in plan.methods.items() if m.is_crafted]
    rows = {
        model.name: [plan.attack_trials(attack, model, eps)[0] for attack in universal]
        for model in plan.substitutes
    }
    rows["files"] = [series[0] for series in plan.file_trials(eps)]
    rows["controls"] = [plan.control_trials(name, eps)[0] for name in CONTROLS]
    return {name: trials for name, trials in rows.items() if trials}


def _examples(plan: Plan) -> list[Trial]:
    return [
        [*plan.focus_trials(eps), plan.control_trials("smooth", eps)][0][0]
        for eps in plan.preset.budgets
    ]


def jobs(plan: Plan) -> list[Job]:
    shown = [trial for row in _shown(plan).values() for trial in row]
    crafts = [job for trial in shown for job in plan.engine.crafting(trial)]
    return crafts + plan.engine.jobs(_examples(plan))


def present(outcomes: Outcomes) -> Finding:
    perturbations = Plot(
        "perturbations",
        f"The perturbations at {show_eps(outcomes.plan.eps[0])}, by substitute, first seed. Red "
        "brightens and blue darkens. The paper's Figure 5.",
        partial(_draw_perturbations, outcomes.plan),
    )
    examples = Plot(
        "examples",
        f"A middle chip of each class, clean and under {_examples(outcomes.plan)[0].title}, with "
        f"the answers of {outcomes.names[0]}. × marks a wrong one. The paper's Figure 6.",
        partial(_draw_examples, outcomes),
    )
    return Finding([], [perturbations, examples])


def _draw_perturbations(plan: Plan) -> figures.Figure:
    def picture(trial: Trial) -> Picture:
        return figures.change_picture(plan.engine.delta(trial, trial.target.shape), trial.attack)

    return figures.pictures({name: list(map(picture, row)) for name, row in _shown(plan).items()})


def _draw_examples(outcomes: Outcomes) -> figures.Figure:
    plan, chips = outcomes.plan, outcomes.plan.subset.load()
    by_class = [np.flatnonzero(chips.labels == label) for label in np.unique(chips.labels)]
    rows = np.array([alike[len(alike) // 2] for alike in by_class[:_MAX_CHIPS]])

    def pictures(images: np.ndarray, answers: np.ndarray) -> list[Picture]:
        names = [*outcomes.classes, "other"]
        captions = [
            names[answers[r]] + ("" if answers[r] == chips.labels[r] else " ×") for r in rows
        ]
        return [Picture(x, 0, 1, caption) for x, caption in zip(images, captions, strict=True)]

    grid = {"clean": pictures(chips.images[rows], outcomes.clean[0])}
    for trial in _examples(plan):
        delta = plan.engine.delta(trial, trial.victim.shape)
        changed = plan.engine.change(trial, trial.victim.shape)(Batch(chips.images[rows], None))
        shown = pictures(changed, outcomes.predictions(trial)[0])
        grid[show_eps(trial.eps)] = [*shown, figures.change_picture(delta, "δ")]
    return figures.pictures(grid)
