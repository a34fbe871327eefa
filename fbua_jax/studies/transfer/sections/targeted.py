"""Targeted and class-discriminative perturbations, which the paper leaves as future work.

They name classes, and a black-box attacker does not know the victims' classes. So they are crafted
on the first substitute and scored on every substitute's held-out chips.
"""

from dataclasses import asdict

import numpy as np

from fbua_jax import attacks, evaluate, metrics
from fbua_jax.metrics import Rate
from fbua_jax.report.blocks import Cell, Table
from fbua_jax.report.results import Row
from fbua_jax.store import Arrays, Job, saving
from fbua_jax.studies.crafting import Aim, crafted
from fbua_jax.studies.transfer.outcomes import Finding, Outcomes, beside
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.trials import Trial, change_of, fitted
from fbua_jax.types import Progress

_PER_CLASS = 50


def _aims(plan: Plan) -> dict[str, Aim]:
    """The first class is the target, and the last fifth of the classes are to move."""
    classes = plan.setup.substitute_data.classes
    move = classes[-max(len(classes) // 5, 1) :]
    aims = Aim("targeted", target=classes[0]), Aim("discriminative", move=move)
    return {aim.attack: aim for aim in aims}


def _series(plan: Plan) -> dict[str, list[Trial]]:
    eps, first = plan.setup.eps[0], next(iter(plan.setup.substitutes))
    crafts = {name: plan.attack_trials(name, first, eps) for name in _aims(plan)}
    return crafts | {name: plan.control_trials(name, eps)[:1] for name in attacks.CONTROLS}


def _job(plan: Plan, trial: Trial) -> Job:
    setup, source, aim = plan.setup, plan.setup.substitute_data, _aims(plan).get(trial.attack)
    team = list(setup.substitutes.values())
    origin = [plan.craft_job(aim, trial.substitute, trial.eps, trial.seed or 0)] if aim else []

    def score(progress: Progress) -> Arrays:
        chips = source.test.load()
        rows = metrics.balanced_subset(chips.labels, np.ones(len(chips), bool), _PER_CLASS)
        delta, after = crafted(origin[0], setup.store).delta if origin else None, []
        for subject in team:
            own = fitted(trial, delta, plan.threat(trial.eps), setup.side_of(subject))
            (logits,) = evaluate.scores(
                [subject.predictor], chips.images[rows], change_of(trial, own)
            )
            after.append(subject.labels_in(source.classes)[logits.argmax(-1)])
        before = [plan.clean_predictions(subject, source)[rows] for subject in team]
        return {"labels": chips.labels[rows], "before": before, "after": after}

    settings = {
        "trial": asdict(trial),
        "norm": setup.norm,
        "data": source.test.digest,
        "sides": list(map(setup.side_of, team)),
        "version": [evaluate.VERSION, attacks.VERSION],
    }
    needs = *origin, *[job for s in team for job in (s.job, plan.clean_job(s, source))]
    passes = {subject.network: _PER_CLASS * len(source.classes) for subject in team}
    job = Job("score", f"{trial.title}, on the substitutes", settings, saving(score), needs, passes)
    return plan.once(("targeted", trial), lambda: job)


def jobs(plan: Plan) -> list[Job]:
    return [_job(plan, trial) for series in _series(plan).values() for trial in series]


def _rates(plan: Plan, trial: Trial, place: int) -> dict[tuple[str, str], Rate | None]:
    """By metric and condition, over the chips that the substitute at `place` gets right."""
    found, aims = plan.setup.store.arrays(_job(plan, trial)), _aims(plan)
    right = found["before"][place] == found["labels"]
    classes = np.array([*plan.setup.substitute_data.classes, None])
    truth, answer = classes[found["labels"][right]], classes[found["after"][place][right]]
    target, moved = aims["targeted"].target, np.isin(truth, aims["discriminative"].move)
    return {
        ("success", f"target {target}"): metrics.rate(answer[truth != target] == target),
        ("fooling", "classes to move"): metrics.rate((answer != truth)[moved]),
        ("fooling", "classes to keep"): metrics.rate((answer != truth)[~moved]),
    }


def present(outcomes: Outcomes) -> Finding:
    plan, setup, rows = outcomes.plan, outcomes.setup, []
    lines: list[list[Cell | str]] = []
    for place, name in enumerate(setup.substitutes):
        for series in _series(plan).values():
            by_seed = [_rates(plan, trial, place) for trial in series]
            means = [metrics.mean_rate(rates[key] for rates in by_seed) for key in by_seed[0]]
            lines.append([name, series[0].title, *map(beside, means)])
            rows += [
                Row(
                    study="targeted",
                    dataset=setup.substitute_data.name,
                    attack=trial.attack,
                    substitute=trial.substitute,
                    victim=f"{name} (substitute)",
                    norm=setup.norm,
                    eps=trial.eps,
                    seed=trial.seed,
                    condition=condition,
                    metric=metric,
                    rate=rate,
                )
                for trial, rates in zip(series, by_seed, strict=True)
                for (metric, condition), rate in rates.items()
                if rate
            ]
    aims = _aims(plan)
    table = Table(
        "targeted",
        f"Rates in % on the substitutes' held-out chips. The target is {aims['targeted'].target}; "
        f"the classes to move are {', '.join(aims['discriminative'].move)}. Scored on the model "
        "that it was crafted on, a perturbation is white-box.",
        ("scored on", "perturbation", "land on the target", "to move: fooled", "to keep: fooled"),
        lines,
        labels=2,
    )
    return Finding(rows, [table])
