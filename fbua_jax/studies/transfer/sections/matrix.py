"""The paper's Figure 4: every attack from every substitute on every victim, beside the controls."""

from dataclasses import replace
from functools import partial

import numpy as np

from fbua_jax.attacks import CONTROLS
from fbua_jax.jobs.store import Job
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Cell, Figure, Finding, Table, beside, interval
from fbua_jax.settings import show_eps
from fbua_jax.studies.choices import file_name
from fbua_jax.studies.transfer import published
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.trials import Trial

Series = list[Trial]


def _attacks(plan: Plan, eps: float) -> list[Series]:
    crafts = [
        plan.attack_trials(attack, substitute, eps)
        for attack in plan.setup.preset.attacks
        for substitute in plan.setup.substitutes
    ]
    return crafts + plan.file_trials(eps)


def _controls(plan: Plan, eps: float) -> list[Series]:
    return [plan.control_trials(name, eps) for name in CONTROLS]


def _centred(series: Series) -> Series:
    return [replace(trial, centred=True) for trial in series]


def _trials(plan: Plan) -> list[Trial]:
    every = [s for eps in plan.setup.eps for s in _attacks(plan, eps)]
    every += [*map(_centred, every), *[s for eps in plan.setup.eps for s in _controls(plan, eps)]]
    return [trial for series in every for trial in series]


def jobs(plan: Plan) -> list[Job]:
    return list(map(plan.score_job, _trials(plan)))


def present(outcomes: Outcomes) -> Finding:
    blocks: list[Block] = []
    for eps in outcomes.setup.eps:
        attacks, controls = _attacks(outcomes.plan, eps), _controls(outcomes.plan, eps)
        blocks += [
            Figure(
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
                    [s[0].attack + outcomes.mark(s), s[0].substitute, *outcomes.cells(s)]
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
        spread: list[Cell | str] = [beside(mean), interval(mean), outcomes.seed_range(series)]
        if series in controls:
            return [name, "(control)", *spread, "", ""]
        margin = "failed" if outcomes.failed(series) else f"{100 * (mean.value - bar):+.1f}"
        return [
            name,
            trial.substitute or "(file)",
            *spread,
            beside(outcomes.mean(_centred(series))),
            margin,
        ]

    table = Table(
        _name("headline", outcomes, eps),
        f"Fooling ratio in % at {show_eps(eps)} ({outcomes.setup.norm}), as a mean over victims "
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
        gist += (
            f" The best attack, {best[0].title}, fools {outcomes.mean(best).value:.1%}, and "
            f"{outcomes.mean(_centred(best)).value:.1%} with its mean removed."
        )
    return table, gist


def _by_attack(outcomes: Outcomes, attacks: list[Series], eps: float) -> Table:
    comparable = show_eps(eps) == "16/255" and outcomes.setup.norm == "linf"
    lines: list[list[Cell | str]] = []
    for name in outcomes.setup.preset.attacks:
        own = [series for series in attacks if series[0].attack == name and series[0].substitute]
        if not (own := [series for series in own if not outcomes.failed(series)]):
            continue
        best = max(own, key=lambda series: outcomes.mean(series).value)
        paper = published.MEANS.get(name if comparable else "", (None, None))
        overall = outcomes.mean([trial for series in own for trial in series])
        figures = beside(overall, paper[0]), beside(outcomes.mean(best), paper[1])
        lines.append([name, best[0].substitute, *figures])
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
        groups.setdefault(series[0].attack if series[0].substitute else other, []).append(series)

    def percents(series: Series) -> list[float]:
        rates = [*outcomes.by_victim(series), outcomes.mean(series)]
        return [100 * rate.value if rate else np.nan for rate in rates]

    panels = [
        figures.Matrix(
            title,
            [(s[0].substitute or s[0].attack) + outcomes.mark(s) for s in group],
            [*outcomes.names, "mean"],
            np.array(list(map(percents, group))),
        )
        for title, group in groups.items()
    ]
    return figures.matrices(panels, across=2 if len(outcomes.names) > 3 else 4, cell=0.36, top=100)


def _name(stem: str, outcomes: Outcomes, eps: float) -> str:
    return file_name(stem, "" if eps == outcomes.setup.eps[0] else show_eps(eps))
