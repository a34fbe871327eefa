"""The paper's Table 3: each model's size, cost and clean accuracy."""

from dataclasses import replace
from typing import Any

import jax

from fbua_jax.core.types import Progress
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.store import Arrays, Job
from fbua_jax.jobs.trials import Trial, on_test_split
from fbua_jax.models.cost import multiply_adds
from fbua_jax.report.blocks import Cell, Finding, Table, interval, percent
from fbua_jax.settings import show_size
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan


def jobs(plan: Plan) -> list[Job]:
    trials = [on_test_split(model) for model in plan.victims + plan.substitutes]
    return plan.engine.jobs(trials) + [
        plan.engine.job(t, _size) for t in trials if t.victim.network
    ]


def accuracy(plan: Plan, model: OpenModel) -> Rate:
    return plan.engine.rates(on_test_split(model))["accuracy", ""]


def present(outcomes: Outcomes) -> Finding:
    plan, engine, rows, lines = outcomes.plan, outcomes.engine, [], []
    for model in plan.victims + plan.substitutes:
        trial, rate, is_victim = on_test_split(model), accuracy(plan, model), model in plan.victims
        columns: Any = {"victim": "", "substitute": model.name, "condition": "substitute"}
        rows += engine.rows(
            "models", trial, 0, {("accuracy", ""): rate}, **({} if is_victim else columns)
        )
        paper = published.MODELS.get(model.network.architecture if model.network else "")
        theirs = paper and (paper.measured_accuracy if is_victim else paper.simulated_accuracy)
        size: list[Cell | str] = ["", ""]
        if model.network:
            counts = engine.store.arrays(engine.job(trial, _size))
            size = [
                Cell(f"{counts['parameters']:,}", f"({paper.parameters:,})" if paper else ""),
                Cell(
                    f"{counts['multiply_adds'] / 1e9:.2f}",
                    f"({paper.multiply_adds:.2f})" if paper else "",
                ),
            ]
        lines.append(
            [
                "victim" if is_victim else "substitute",
                model.name,
                model.data.name,
                show_size(model.enlarged or model.data.preprocessing.size),
                *size,
                replace(percent(rate, theirs), shade=None),
                interval(rate),
                f"{rate.n:,}",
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


def _size(engine: Engine, trial: Trial, progress: Progress) -> Arrays:
    """Count the victim's parameters, and the operations of one forward pass."""
    assert trial.victim.network
    network = trial.victim.network
    parameters = sum(leaf.size for leaf in jax.tree.leaves(network.shapes()["params"]))
    return {"parameters": parameters, "multiply_adds": multiply_adds(network)}
