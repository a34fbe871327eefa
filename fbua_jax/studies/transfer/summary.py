"""The head of the report: what was measured, the headline figures, and what to beware of."""

from collections import Counter

import numpy as np

from fbua_jax.report.blocks import Report
from fbua_jax.studies.crafting import crafted
from fbua_jax.studies.subjects import accuracy_warning
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import PER_CLASS
from fbua_jax.studies.transfer.sections import matrix, model_table
from fbua_jax.studies.transfer.setup import Setup


def summarise(outcomes: Outcomes, preset: str, with_transfer: bool) -> Report:
    plan, setup, data = outcomes.plan, outcomes.setup, outcomes.setup.victim_data
    accuracy = {v.name: model_table.accuracy_row(plan, v, data).rate.value for v in plan.victims}
    headlines = [matrix.headline(outcomes, eps) for eps in setup.eps if with_transfer]
    listed = ", ".join(f"{name} {share:.1%}" for name, share in accuracy.items())
    summary = [gist for _, gist in headlines]
    summary.append(f"Clean accuracy on {data.test.size:,} chips of {data.name}: {listed}.")
    if outcomes.read:
        summary.append(_subset(outcomes))
    summary.append(
        f"Preset {preset}; perturbations crafted on {setup.substitute_data.name}; "
        f"seeds {', '.join(map(str, setup.preset.seeds))}."
    )
    near_chance = [
        accuracy_warning(
            f"{subject.name} on {source.name}",
            model_table.accuracy_row(plan, subject, source).rate.value,
            len(source.classes),
        )
        for subject, source in model_table.cast(plan)
    ]
    endings = Counter(
        f"{meta['attack']} on {meta['substitutes'][0]} {meta['warning']}"
        for meta in (crafted(job, setup.store).meta for job in plan.crafts())
        if meta["warning"]
    )
    warnings = [*_threat_model(setup), *filter(None, near_chance)]
    warnings += [f"{ending} (runs: {runs})." for ending, runs in endings.items()]
    return Report(
        "Universal perturbations against SAR classifiers",
        summary,
        warnings,
        [table for table, _ in headlines],
        [],
        list(dict.fromkeys(data.notes + setup.substitute_data.notes)),
    )


def _subset(outcomes: Outcomes) -> str:
    n = len(outcomes.chips)
    if outcomes.setup.pinned:
        return (
            f"Fooling is counted on {n:,} pinned chips, less those that a victim gets wrong clean."
        )
    counts = np.bincount(outcomes.chips.labels, minlength=len(outcomes.classes))
    pairs = zip(outcomes.classes, counts, strict=True)
    short = ", ".join(f"{name} {count}" for name, count in pairs if count < PER_CLASS)
    text = f"Fooling is counted on {n:,} chips that every victim gets right, {PER_CLASS} a class"
    return f"{text} or as many as there are ({short})." if short else f"{text}."


def _threat_model(setup: Setup) -> list[str]:
    warnings = []
    if setup.victim_data.simulated:
        warnings.append(
            "The victims are simulated: these figures say nothing about measured radar data. "
            "Pass --mstar DIR for that."
        )
    saved_on = {s.trained_on for s in setup.substitutes.values()} - {setup.substitute_data.name}
    if setup.victim_data.name in saved_on or setup.victim_data.overlaps(setup.substitute_data):
        warnings.append(
            f"The attacker used {setup.victim_data.name}, the victims' own data, so this is not a "
            "fully black-box test."
        )
    return warnings
