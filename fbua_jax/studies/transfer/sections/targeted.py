"""Targeted and class-discriminative perturbations, which the paper leaves as future work.

They name classes, and a black-box attacker does not know the victims' classes. So they are crafted
on the first substitute and scored on every substitute's held-out chips.
"""

from dataclasses import replace

from fbua_jax import attacks
from fbua_jax.data.names import find_class
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rates
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Cell, Finding, Table, percent
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan, Series


def _aims(plan: Plan, classes: tuple[str, ...]) -> tuple[int, list[int]]:
    """Find in `classes` the target, the data's first class, and its last fifth, which move."""
    labels = [find_class(name, classes) for name in plan.data.classes]
    return labels[0], labels[-max(len(labels) // 5, 1) :]


def _series(plan: Plan) -> list[Series]:
    eps, first = plan.eps[0], plan.substitutes[0]
    target, move = _aims(plan, first.classes)
    aimed = attacks.aimed(target), attacks.aimed(move=move)
    seeds = plan.preset.seeds[: plan.preset.sweep_seeds]
    crafts = [
        plan.trials(replace(m, crafting=plan.preset.crafting), eps, seeds, first) for m in aimed
    ]
    return crafts + [plan.control_trials(name, eps)[:1] for name in attacks.CONTROLS]


def jobs(plan: Plan) -> list[Job]:
    return plan.engine.jobs(trial for series in _series(plan.on_substitutes) for trial in series)


def present(on_victims: Outcomes) -> Finding:
    outcomes, rows = Outcomes(on_victims.plan.on_substitutes), []
    plan, classes = outcomes.plan, outcomes.classes
    target, move = _aims(plan, classes)

    def rates(trial: Trial, victim: int) -> Rates:
        right = outcomes.clean[victim] == outcomes.labels
        counted = outcomes.labels[right], outcomes.predictions(trial)[victim, right], classes
        return metrics.aimed_rates(*counted, target) | metrics.aimed_rates(*counted, move=move)

    keys = (
        ("success", f"target {classes[target]}"),
        *[("fooling", f"classes to {verb}") for verb in ("move", "keep")],
    )
    lines: list[list[Cell | str]] = []
    for victim, name in enumerate(outcomes.names):
        for series in _series(plan):
            by_seed = {trial: rates(trial, victim) for trial in series}
            means = [
                metrics.mean_rate(found.get(key) for found in by_seed.values()) for key in keys
            ]
            lines.append([name, outcomes.title(series), *map(percent, means)])
            for trial, found in by_seed.items():
                rows += outcomes.engine.rows("targeted", trial, victim, found)
    table = Table(
        "targeted",
        f"Rates in % on the substitutes' held-out chips. The target is {classes[target]}; "
        f"the classes to move are {', '.join(classes[label] for label in move)}. Scored on the "
        "model that it was crafted on, a perturbation is white-box.",
        ("scored on", "perturbation", "land on the target", "to move: fooled", "to keep: fooled"),
        lines,
        labels=2,
    )
    return Finding([replace(row, victim=f"{row.victim} (substitute)") for row in rows], [table])
