"""The paper's Figure 4: every attack from every substitute on every victim, beside the controls."""

from dataclasses import replace
from functools import partial

import numpy as np

from fbua_jax.attacks import CONTROLS
from fbua_jax.evaluate.conditions import MEAN_REMOVED
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Cell, Finding, Plot, Table, interval, percent
from fbua_jax.settings import show_eps
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan, Series


def _attacks(plan: Plan, eps: float) -> list[Series]:
    crafts = [
        plan.attack_trials(attack, substitute, eps)
        for attack in plan.methods
        for substitute in plan.substitutes
    ]
    return crafts + plan.file_trials(eps)


def _controls(plan: Plan, eps: float) -> list[Series]:
    return [plan.control_trials(name, eps) for name in CONTROLS]


def _centred(series: Series) -> Series:
    """The same trials with the mean of δ removed. A per-image attack has no δ."""
    return [replace(t, condition=MEAN_REMOVED) for t in series if t.method.kind != "per_image"]


def _trials(plan: Plan) -> list[Trial]:
    every = [s for eps in plan.eps for s in _attacks(plan, eps)]
    every += [*map(_centred, every), *[s for eps in plan.eps for s in _controls(plan, eps)]]
    return [trial for series in every for trial in series]


def jobs(plan: Plan) -> list[Job]:
    return plan.engine.jobs(_trials(plan))


def present(outcomes: Outcomes) -> Finding:
    blocks: list[Block] = []
    for eps in outcomes.plan.eps:
        attacks, controls = _attacks(outcomes.plan, eps), _controls(outcomes.plan, eps)
        blocks += [
            Plot(
                _name("transfer_matrices", outcomes, eps),
                f"Fooling ratio in % at {show_eps(eps)}, by substitute (rows) and victim "
                "(columns), averaged over seeds. The paper's Figure 4.",
                partial(_draw, outcomes, attacks + controls),
            ),
            Table(
                _name("transfer", outcomes, eps),
                "The same as a table. In brackets the paper's figure, where it gives one.",
                ("attack", "substitute", *outcomes.names, "mean"),
                [
                    [s[0].attack + outcomes.mark(s), s[0].made_on, *outcomes.cells(s)]
                    for s in attacks + controls
                ],
                labels=2,
            ),
            _by_attack(outcomes, attacks, eps),
        ]
    return Finding(outcomes.rows("transfer", _trials(outcomes.plan)), blocks)


def headline(outcomes: Outcomes, eps: float) -> tuple[Table, str]:
    """The table that the terminal shows, and its gist in one sentence."""
    attacks, controls = _attacks(outcomes.plan, eps), _controls(outcomes.plan, eps)
    working = [series for series in attacks if not outcomes.failed(series)]
    best = max(working, key=lambda series: outcomes.mean(series).value, default=None)
    rival = max(controls, key=lambda series: outcomes.mean(series).value)
    bar = outcomes.mean(rival).value

    def line(series: Series) -> list[Cell | str]:
        trial, mean = series[0], outcomes.mean(series)
        name = f"{trial.attack} †" if series is best and len(attacks) > 1 else trial.attack
        spread: list[Cell | str] = [percent(mean), interval(mean), outcomes.seed_range(series)]
        if series in controls:
            return [name, "(control)", *spread, "", ""]
        margin = "failed" if outcomes.failed(series) else f"{100 * (mean.value - bar):+.1f}"
        return [
            name,
            trial.made_on or "(file)",
            *spread,
            percent(outcomes.mean(_centred(series))) if _centred(series) else "",
            margin,
        ]

    table = Table(
        _name("headline", outcomes, eps),
        f"Fooling ratio in % at {show_eps(eps)} ({outcomes.plan.norm}), as a mean over victims "
        "and seeds. The margin is over the best control. † marks the best row, chosen by the "
        "victims' scores: an attacker could not know it.",
        (
            "attack",
            "substitute",
            "fooled",
            "95% interval",
            "seeds' range",
            "mean removed",
            "margin",
        ),
        [line(series) for series in attacks + controls],
        labels=2,
    )
    gist = f"At {show_eps(eps)} the best control, {rival[0].attack}, fools {bar:.1%}."
    if best:
        gist += f" The best attack, {best[0].title}, fools {outcomes.mean(best).value:.1%}"
        if centred := _centred(best):
            gist += f", and {outcomes.mean(centred).value:.1%} with its mean removed"
        gist += "."
    return table, gist


def _by_attack(outcomes: Outcomes, attacks: list[Series], eps: float) -> Table:
    comparable = show_eps(eps) == "16/255" and outcomes.plan.norm == "linf"
    lines: list[list[Cell | str]] = []
    for name in outcomes.plan.methods:
        runs = [series for series in attacks if series[0].attack == name and series[0].made_on]
        if not (runs := [series for series in runs if not outcomes.failed(series)]):
            continue
        best = max(runs, key=lambda series: outcomes.mean(series).value)
        paper = published.MEANS.get(name if comparable else "", (None, None))
        overall = outcomes.mean([trial for series in runs for trial in series])
        figures = percent(overall, paper[0]), percent(outcomes.mean(best), paper[1])
        lines.append([name, best[0].made_on, *figures])
    return Table(
        _name("algorithms", outcomes, eps),
        "Mean fooling ratio in % by algorithm, with the paper's in brackets. † is chosen by the "
        "victims' scores, as the paper's 64.6 is.",
        ("attack", "best substitute †", "from all substitutes", "from the best †"),
        lines,
        labels=2,
    )


def _draw(outcomes: Outcomes, every: list[Series]) -> figures.Figure:
    groups: dict[str, list[Series]] = {}
    for series in every:
        other = "controls" if series[0].attack in CONTROLS else "files"
        groups.setdefault(series[0].attack if series[0].made_on else other, []).append(series)

    def percents(series: Series) -> list[float]:
        rates = [*outcomes.by_victim(series), outcomes.mean(series)]
        return [100 * rate.value if rate else np.nan for rate in rates]

    panels = [
        figures.Matrix(
            title,
            [(s[0].made_on or s[0].attack) + outcomes.mark(s) for s in group],
            [*outcomes.names, "mean"],
            np.array(list(map(percents, group))),
        )
        for title, group in groups.items()
    ]
    return figures.matrices(panels, across=2 if len(outcomes.names) > 3 else 4, cell=0.36, top=100)


def _name(stem: str, outcomes: Outcomes, eps: float) -> str:
    return file_name(stem, "" if eps == outcomes.plan.eps[0] else show_eps(eps))
