"""The head of the report: what was measured, the headline figures, and what to beware of."""

from collections import Counter

import numpy as np

from fbua_jax.jobs.models import accuracy_warning
from fbua_jax.report.blocks import Report
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import PER_CLASS, Plan
from fbua_jax.studies.transfer.sections import matrix
from fbua_jax.studies.transfer.sections.model_table import accuracy


def summarise(outcomes: Outcomes, preset: str, with_transfer: bool) -> Report:
    """Write the report without its sections."""
    plan, data, theirs = outcomes.plan, outcomes.plan.data, outcomes.plan.on_substitutes.data
    headlines = [matrix.headline(outcomes, eps) for eps in plan.eps if with_transfer]
    listed = ", ".join(f"{v.name} {accuracy(plan, v).value:.1%}" for v in plan.victims)
    summary = [gist for _, gist in headlines]
    summary.append(f"Clean accuracy on {data.test.size:,} chips of {data.name}: {listed}.")
    if outcomes.scored:
        summary.append(_subset(outcomes))
    summary.append(
        f"Preset {preset}; perturbations crafted on {theirs.name}; "
        f"seeds {', '.join(map(str, plan.preset.seeds))}."
    )
    every = plan.victims + plan.substitutes
    near_chance = [
        accuracy_warning(f"{m.name} on {m.data.name}", accuracy(plan, m).value, len(m.data.classes))
        for m in every
    ]
    endings = Counter(
        f"{meta['attack']} on {meta['substitutes'][0]} {meta['warning']}"
        for meta in (plan.engine.perturbation(job).meta for job in plan.engine.crafts.values())
        if meta["warning"]
    )
    warnings = [*_threat_model(plan), *filter(None, near_chance)]
    warnings += [f"{ending} (runs: {runs})." for ending, runs in endings.items()]
    warnings += [model.random_warning for model in every if model.random_warning]
    notes = [*data.notes, *theirs.notes, *[line for model in every for line in model.notes]]
    return Report(
        "Universal perturbations against SAR classifiers",
        summary,
        warnings,
        [table for table, _ in headlines],
        [],
        list(dict.fromkeys([*[model.feeding for model in plan.victims], *notes])),
    )


def _subset(outcomes: Outcomes) -> str:
    n = len(outcomes.labels)
    if outcomes.plan.pinned:
        return (
            f"Fooling is counted on {n:,} pinned chips, less those that a victim gets wrong clean."
        )
    counts = np.bincount(outcomes.labels, minlength=len(outcomes.classes))
    pairs = zip(outcomes.classes, counts, strict=True)
    short = ", ".join(f"{name} {count}" for name, count in pairs if count < PER_CLASS)
    text = f"Fooling is counted on {n:,} chips that every victim gets right, {PER_CLASS} a class"
    return f"{text} or as many as there are ({short})." if short else f"{text}."


def _threat_model(plan: Plan) -> list[str]:
    warnings, theirs = [], plan.on_substitutes.data
    if plan.data.simulated:
        warnings.append(
            "The victims are simulated: these figures say nothing about measured radar data. "
            "Pass --mstar DIR for that."
        )
    saved_on = {s.trained_on for s in plan.substitutes} - {theirs.name}
    if plan.data.name in saved_on or plan.data.overlaps(theirs):
        warnings.append(
            f"The attacker used {plan.data.name}, the victims' own data, so this is not a "
            "fully black-box test."
        )
    return warnings
