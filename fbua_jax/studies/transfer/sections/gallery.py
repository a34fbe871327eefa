"""The paper's Figures 5 and 6: the perturbations, and chips before and after."""

from functools import partial

import numpy as np

from fbua_jax.attacks import CONTROLS
from fbua_jax.jobs.store import Job
from fbua_jax.report import figures
from fbua_jax.report.blocks import Figure, Finding
from fbua_jax.report.figures import Picture
from fbua_jax.settings import show_eps
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.trials import Trial, change_of

_MAX_CHIPS = 10


def _shown(plan: Plan) -> dict[str, list[Trial]]:
    setup, eps = plan.setup, plan.setup.eps[0]
    rows = {
        name: [plan.attack_trials(attack, name, eps)[0] for attack in setup.preset.attacks]
        for name in setup.substitutes
    }
    rows["files"] = [series[0] for series in plan.file_trials(eps)]
    rows["controls"] = [plan.control_trials(name, eps)[0] for name in CONTROLS]
    return {name: trials for name, trials in rows.items() if trials}


def _examples(plan: Plan) -> list[Trial]:
    return [plan.focus_trials(eps)[0][0] for eps in plan.setup.preset.budgets]


def jobs(plan: Plan) -> list[Job]:
    crafts = [job for row in _shown(plan).values() for trial in row for job in plan.origin(trial)]
    return crafts + list(map(plan.score_job, _examples(plan)))


def present(outcomes: Outcomes) -> Finding:
    perturbations = Figure(
        "perturbations",
        f"The perturbations at {show_eps(outcomes.setup.eps[0])}, by substitute, first seed. Red "
        "brightens and blue darkens. The paper's Figure 5.",
        partial(_draw_perturbations, outcomes.plan),
    )
    examples = Figure(
        "examples",
        f"A middle chip of each class, clean and under {_examples(outcomes.plan)[0].title}, with "
        f"the answers of {outcomes.names[0]}. × marks a wrong one. The paper's Figure 6.",
        partial(_draw_examples, outcomes),
    )
    return Finding([], [perturbations, examples])


def _picture(delta: np.ndarray, caption: str) -> Picture:
    reach = float(np.abs(delta).max()) or 1
    return Picture(delta, -reach, reach, caption, "RdBu_r")


def _draw_perturbations(plan: Plan) -> figures.Figure:
    def picture(trial: Trial) -> Picture:
        side = plan.setup.side_of(plan.setup.substitutes.get(trial.substitute, plan.victims[0]))
        return _picture(plan.delta(trial, side), trial.attack)

    return figures.pictures({name: list(map(picture, row)) for name, row in _shown(plan).items()})


def _draw_examples(outcomes: Outcomes) -> figures.Figure:
    plan, chips = outcomes.plan, outcomes.chips
    by_class = [np.flatnonzero(chips.labels == label) for label in np.unique(chips.labels)]
    rows = np.array([own[len(own) // 2] for own in by_class[:_MAX_CHIPS]])

    def pictures(images: np.ndarray, answers: np.ndarray) -> list[Picture]:
        names = [*outcomes.classes, "other"]
        captions = [
            names[answers[r]] + ("" if answers[r] == chips.labels[r] else " ×") for r in rows
        ]
        return [Picture(x, 0, 1, caption) for x, caption in zip(images, captions, strict=True)]

    grid = {"clean": pictures(chips.images[rows], outcomes.clean[0])}
    for trial in _examples(plan):
        delta = plan.delta(trial, plan.setup.side_of(plan.victims[0]))
        changed = change_of(trial, delta)(chips.images[rows], rows)
        shown = pictures(changed, outcomes.predictions(trial)[0])
        grid[show_eps(trial.eps)] = [*shown, _picture(delta, "δ")]
    return figures.pictures(grid)
