"""The paper's Tables 5, A3 and A4: whether a perturbation survives noise and filtering."""

from dataclasses import replace

from fbua_jax.attacks import CLEAN, CONTROLS
from fbua_jax.evaluate.conditions import INTERFERENCES, ON_IMAGE
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Block, Cell, Finding, Table, interval
from fbua_jax.settings import show_eps
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan


def _on_delta(plan: Plan) -> dict[str, list[Trial]]:
    tables: dict[str, list[Trial]] = {}
    for eps in plan.preset.budgets:
        for first, *_ in plan.focus_trials(eps):
            conditions = [replace(first, condition=name) for name in ("", *INTERFERENCES)]
            tables.setdefault(first.title, []).extend(conditions)
    return tables


def _controls(plan: Plan) -> list[Trial]:
    return [plan.control_trials(name, plan.eps[0])[0] for name in CONTROLS]


def _on_image(plan: Plan) -> list[Trial]:
    firsts = [*plan.trials(CLEAN, 0, ()), *[series[0] for series in plan.focus_trials(plan.eps[0])]]
    return [replace(t, condition=name + ON_IMAGE) for name in INTERFERENCES for t in firsts]


def _trials(plan: Plan) -> list[Trial]:
    on_delta = [trial for table in _on_delta(plan).values() for trial in table]
    return on_delta + _controls(plan) + _on_image(plan)


def jobs(plan: Plan) -> list[Job]:
    return plan.engine.jobs(_trials(plan))


def present(outcomes: Outcomes) -> Finding:
    def table(name: str, caption: str, trials: list[Trial]) -> Table:
        lines: list[list[Cell | str]] = [
            [
                "" if trial.method is CLEAN else show_eps(trial.eps),
                f"{trial.attack} (control)" if trial.attack in CONTROLS else trial.attack,
                trial.condition.removesuffix(ON_IMAGE) or "none",
                *outcomes.cells([trial]),
                interval(outcomes.mean([trial])),
            ]
            for trial in trials
        ]
        header = "budget", "perturbation", "interference", *outcomes.names, "mean", "95% interval"
        return Table(name, caption, header, lines, labels=3)

    blocks: list[Block] = [
        "Additive noise has σ = 0.01, speckle is an exponential truncated at 2, and both filters "
        "are 7 × 7, the Gaussian with σ = 1. All figures are for the first seed."
    ]
    for title, trials in _on_delta(outcomes.plan).items():
        caption = (
            f"Fooling ratio in % of x + T(δ), for {title}: the interference T meets δ alone. "
            "In brackets the paper's Tables 5, A3 and A4."
        )
        blocks.append(table(file_name("interference", title), caption, trials))
    caption = (
        "Fooling ratio in % of T(x + δ): the interference meets the whole image. The rows with no "
        "perturbation are T(x), the harm that the interference does by itself. The controls, "
        "undisturbed, are last."
    )
    trials = _on_image(outcomes.plan) + _controls(outcomes.plan)
    blocks.append(table("interference-on-image", caption, trials))
    return Finding(outcomes.rows("interference", _trials(outcomes.plan)), blocks)
