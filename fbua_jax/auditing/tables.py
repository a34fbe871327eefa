"""The tables of one model's audit."""

from collections.abc import Sequence

from fbua_jax.auditing.options import ACCESS, Rung
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.report.blocks import Cell, Table, interval, percent
from fbua_jax.settings import show_eps

type Cells = list[Cell | str]


def plain(rate: Rate) -> Cell:
    """A rate without shading, which is kept for fooling."""
    return Cell(percent(rate).text)


def not_tested(verdict: Verdict, rung: Rung) -> str:
    reason = verdict.untested.get(rung, "").partition(":")[0]
    return f"not tested ({reason})" if reason else "not tested"


def rungs_table(verdict: Verdict, threats: Sequence[Threat]) -> Table:
    rows: list[Cells] = []
    for rung, access in ACCESS.items():
        cases = [case for case in verdict.cases if case.rung == rung]
        for case in cases:
            attack = case.attack + " (failed)" * bool(case.failed)
            attack += f", on {case.split.size:,} chips" * (case.split is not verdict.clean.split)
            figures = _figures(case.fooling, case.accuracy)
            figures = ["", "", figures[2]] if rung == "certified" else figures
            rows.append([rung, access, *_budget(case.threat, threats), attack, *figures])
        if not cases:
            rows.append(
                [rung, access, *[""] * (len(threats) > 1), not_tested(verdict, rung), "", "", ""]
            )
    labels = "rung", "the attacker has", *["budget"] * (len(threats) > 1), "strongest"
    header = *labels, "fooled", "95% interval", "accuracy"
    return Table(
        "ladder",
        "The worst case on each rung, and the mean on natural, in %.",
        header,
        rows,
        len(labels),
    )


def attacks_table(verdict: Verdict, threats: Sequence[Threat]) -> Table:
    rows: list[Cells] = [
        [
            trial.attack + " (failed)" * (trial in case.failed),
            *_budget(case.threat, threats),
            "" if trial.seed is None else str(trial.seed),
            *_figures(verdict.fooling(trial), verdict.accuracy(trial)),
        ]
        for case in verdict.worst
        for trial in case.trials
    ]
    header = (
        "attack",
        *["budget"] * (len(threats) > 1),
        "seed",
        "fooled",
        "95% interval",
        "accuracy",
    )
    return Table(
        "attacks",
        "Every attack, in %. The figures of AutoAttack's four are cumulative.",
        header,
        rows,
    )


def classes_table(verdict: Verdict, cases: Sequence[WorstCase]) -> Table:
    rows: list[Cells] = [
        [
            name,
            f"{rate.n:,}",
            plain(rate),
            *[percent(c.rates.get(("fooling", name))) for c in cases],
        ]
        for (_, name), rate in verdict.engine.rates(verdict.clean).items()
        if name
    ]
    caption = "By class, in %: clean accuracy, and those fooled in each rung's worst case."
    return Table("classes", caption, ["class", "chips", "clean", *[c.rung for c in cases]], rows)


def _budget(threat: Threat, threats: Sequence[Threat]) -> list[str]:
    return [show_eps(threat.eps) if threat in threats else ""] * (len(threats) > 1)


def _figures(fooling: Rate, accuracy: Rate) -> Cells:
    return [percent(fooling), interval(fooling), plain(accuracy)]
