"""The paper's Table 3: each model's size, cost and clean accuracy."""

from dataclasses import replace
from typing import Any

import jax

from fbua_jax import evaluate
from fbua_jax.core.types import Progress
from fbua_jax.jobs.store import Arrays, Job, saving
from fbua_jax.report.blocks import Cell, Finding, Table, beside, interval
from fbua_jax.report.results import Row
from fbua_jax.studies.sources import Source
from fbua_jax.studies.subjects import Subject, accuracy
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan


def jobs(plan: Plan) -> list[Job]:
    pairs = cast(plan)
    return [plan.clean_job(*pair) for pair in pairs] + [_size_job(plan, s) for s, _ in pairs]


def accuracy_row(plan: Plan, subject: Subject, source: Source) -> Row:
    is_victim = subject in plan.victims
    return Row(
        study="models",
        dataset=source.name,
        victim=subject.name if is_victim else "",
        substitute="" if is_victim else subject.name,
        defence=subject.defence,
        condition="" if is_victim else "substitute",
        metric="accuracy",
        rate=accuracy(plan.clean_predictions(subject, source), source),
    )


def present(outcomes: Outcomes) -> Finding:
    rows, lines = [], []
    for subject, source in cast(outcomes.plan):
        rows.append(row := accuracy_row(outcomes.plan, subject, source))
        size = outcomes.setup.store.arrays(_size_job(outcomes.plan, subject))
        paper = published.MODELS.get(subject.network.architecture)
        theirs = paper and (paper.measured_accuracy if row.victim else paper.simulated_accuracy)
        lines.append(
            [
                "victim" if row.victim else "substitute",
                subject.name,
                source.name,
                str(subject.network.size),
                Cell(f"{size['parameters']:,}", f"({paper.parameters:,})" if paper else ""),
                Cell(f"{size['flops'] / 2e9:.2f}", f"({paper.multiply_adds:.2f})" if paper else ""),
                replace(beside(row.rate, theirs), shade=None),
                interval(row.rate),
                f"{row.rate.n:,}",
            ]
        )
    table = Table(
        "models",
        "Size and clean accuracy. In brackets the paper's Table 3, at 224 px (AConvNet 88), with "
        "victims on MSTAR and substitutes on SARSIM.",
        (
            "role",
            "model",
            "tested on",
            "input",
            "parameters",
            "multiply-adds, billions",
            "accuracy, %",
            "95% interval",
            "chips",
        ),
        lines,
        labels=3,
    )
    return Finding(rows, [table])


def cast(plan: Plan) -> list[tuple[Subject, Source]]:
    setup = plan.setup
    victims = [(victim, setup.victim_data) for victim in plan.victims]
    return victims + [(s, setup.substitute_data) for s in setup.substitutes.values()]


def _size_job(plan: Plan, subject: Subject) -> Job:
    def measure(progress: Progress) -> Arrays:
        network = replace(subject.network, tuned=False)
        shapes = network.shapes()
        lowered = jax.jit(lambda v, x: network(v, x).logits).lower(shapes, network.blank())
        costs: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
        parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
        return {"parameters": parameters, "flops": costs["flops"]}

    job = Job(
        "measure", subject.name, {"version": evaluate.VERSION}, saving(measure), (subject.job,)
    )
    return plan.once(("size", subject), lambda: job)
