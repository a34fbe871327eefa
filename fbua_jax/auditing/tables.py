"""The tables of one model's audit."""

from collections.abc import Collection, Sequence

from fbua_jax.auditing.options import Rung
from fbua_jax.auditing.scene_verdict import AP, FALSE_ALARMS
from fbua_jax.auditing.verdict import ACCURACY, FOOLING, NO_RATE, Verdict, WorstCase
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.metrics import Rate, Rates
from fbua_jax.report.blocks import Cell, Table, interval, percent
from fbua_jax.settings import show_eps

type Cells = list[Cell | str]


def plain(rate: Rate) -> Cell:
    """A rate without shading, which is kept for fooling."""
    return Cell(percent(rate).text)


def not_tested(verdict: Verdict, rung: Rung) -> str:
    reason = verdict.untested.get(rung, "").partition(":")[0]
    return f"not tested ({reason})" if reason else "not tested"


def shown_rungs(verdicts: Collection[Verdict]) -> dict[Rung, str]:
    """The rungs that a table lists. A detector has one for transfer only if given a file."""
    first = next(iter(verdicts))
    used = {rung for verdict in verdicts for rung, _ in verdict.trials}
    absent = {"transfer"} - used if first.model.detects else set()
    return {rung: access for rung, access in first.access.items() if rung not in absent}


def rungs_table(verdict: Verdict, threats: Sequence[Threat]) -> Table:
    rows: list[Cells] = []
    header = _figure_names(verdict)
    for rung, access in shown_rungs([verdict]).items():
        cases = [case for case in verdict.cases if case.rung == rung]
        for case in cases:
            attack = case.attack + " (failed)" * bool(case.failed)
            sample = f", on {case.split.size:,} {verdict.words.image}s"
            attack += sample * (case.split is not verdict.clean.split)
            figures = _figures(case.rates)
            figures = ["", "", figures[2]] if rung == "certified" else figures
            rows.append([rung, access, *_budget(case.threat, threats), attack, *figures])
        if not cases:
            budget, blanks = [""] * (len(threats) > 1), [""] * len(header)
            rows.append([rung, access, *budget, not_tested(verdict, rung), *blanks])
    labels = "rung", "the attacker has", *["budget"] * (len(threats) > 1), "strongest"
    return Table(
        "ladder",
        "The worst case on each rung, and the mean on natural, in %.",
        (*labels, *header),
        rows,
        len(labels),
    )


def attacks_table(verdict: Verdict, threats: Sequence[Threat]) -> Table:
    rows: list[Cells] = [
        [
            trial.attack + " (failed)" * (trial in case.failed),
            *_budget(case.threat, threats),
            "" if trial.seed is None else str(trial.seed),
            *_figures(verdict.rates(trial)),
        ]
        for case in verdict.worst
        for trial in case.trials
    ]
    header = "attack", *["budget"] * (len(threats) > 1), "seed", *_figure_names(verdict)
    cumulative = " The figures of AutoAttack's four are cumulative." * (not verdict.model.detects)
    return Table("attacks", f"Every attack, in %.{cumulative}", header, rows)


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


def _figure_names(verdict: Verdict) -> list[str]:
    more = ["AP50:95", "false alarms a scene"] * verdict.model.detects
    return [verdict.words.fooled, "95% interval", verdict.words.accuracy, *more]


def _figures(rates: Rates) -> Cells:
    fooling = rates.get(FOOLING, NO_RATE)
    more = [plain(rates[AP]), Cell(f"{rates[FALSE_ALARMS].value:.2f}")] if AP in rates else []
    return [percent(fooling), interval(fooling), plain(rates[ACCURACY]), *more]
