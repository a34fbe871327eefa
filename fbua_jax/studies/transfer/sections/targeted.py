"""Targeted and class-discriminative perturbations, which the paper leaves as future work.

They name classes, and a black-box attacker does not know the victims' classes. So they are crafted
on the first substitute and scored on every substitute's held-out chips.
"""

from dataclasses import replace

from fbua_jax import attacks
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.store import Job
from fbua_jax.report.blocks import Cell, Finding, Table, beside
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.trials import Trial


def _series(plan: Plan) -> list[list[Trial]]:
    eps, first = plan.setup.eps[0], next(iter(plan.setup.substitutes))
    crafts = [
        plan.attack_trials(name, first, eps)[: plan.setup.preset.sweep_seeds] for name in plan.aims
    ]
    return crafts + [plan.control_trials(name, eps)[:1] for name in attacks.CONTROLS]


def jobs(plan: Plan) -> list[Job]:
    return [plan.on_substitutes().score_job(trial) for series in _series(plan) for trial in series]


def _rates(outcomes: Outcomes, trial: Trial, place: int) -> dict[tuple[str, str], Rate | None]:
    """Both aims' rates, over the chips that the substitute at `place` gets right."""
    right = outcomes.clean[place] == outcomes.chips.labels
    labels, answers = outcomes.chips.labels[right], outcomes.predictions(trial)[place, right]
    by_aim = [aim.rates(labels, answers, outcomes.classes) for aim in outcomes.plan.aims.values()]
    return {key: rate for rates in by_aim for key, rate in rates.items()}


def present(on_victims: Outcomes) -> Finding:
    outcomes, rows = Outcomes(on_victims.plan.on_substitutes()), []
    lines: list[list[Cell | str]] = []
    for place, name in enumerate(outcomes.names):
        for series in _series(outcomes.plan):
            by_seed = [_rates(outcomes, trial, place) for trial in series]
            means = [metrics.mean_rate(rates[key] for rates in by_seed) for key in by_seed[0]]
            lines.append([name, outcomes.title(series), *map(beside, means)])
            rows += [
                outcomes.row("targeted", trial, name, rate, metric, condition)
                for trial, rates in zip(series, by_seed, strict=True)
                for (metric, condition), rate in rates.items()
                if rate
            ]
    aims = outcomes.plan.aims
    table = Table(
        "targeted",
        f"Rates in % on the substitutes' held-out chips. The target is {aims['targeted'].target}; "
        f"the classes to move are {', '.join(aims['discriminative'].move)}. Scored on the model "
        "that it was crafted on, a perturbation is white-box.",
        ("scored on", "perturbation", "land on the target", "to move: fooled", "to keep: fooled"),
        lines,
        labels=2,
    )
    return Finding([replace(row, victim=f"{row.victim} (substitute)") for row in rows], [table])
