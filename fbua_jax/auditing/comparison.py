"""Several models side by side, and their differences on the same chips."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from fbua_jax.auditing.options import CLEAN
from fbua_jax.auditing.tables import Cells, not_tested, plain, shown_rungs
from fbua_jax.auditing.verdict import Verdict
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.metrics import Rate
from fbua_jax.report.blocks import Cell, Table, percent
from fbua_jax.report.results import FAILED, MEAN, WORST_CASE, Row
from fbua_jax.settings import show_eps


class Difference(NamedTuple):
    """The accuracy of `model` minus that of `reference`: clean, or in a rung's worst case."""

    model: Verdict
    reference: Verdict
    rung: str
    threat: Threat | None
    rate: Rate
    failed: bool = False  # an attack on either model

    def row(self, study: str) -> Row:
        row = self.model.engine.rows(study, self.model.clean)[0]
        condition = f"minus {self.reference.model.title}" + f", {FAILED}" * self.failed
        row = replace(row, metric="accuracy_difference", rate=self.rate, condition=condition)
        if not self.threat:
            return row if self.rung == CLEAN else replace(row, attack=MEAN, rung=self.rung)
        attack = self.rung if self.rung == "certified" else WORST_CASE
        return replace(
            row, attack=attack, norm=self.threat.norm, eps=self.threat.eps, rung=self.rung
        )


def differences(verdicts: Sequence[Verdict]) -> list[Difference]:
    found = []
    for reference, model in combinations(verdicts, 2):
        first, second = (verdict.right(verdict.clean) for verdict in (model, reference))
        clean = model.difference(first, second, model.clean.split)
        found.append(Difference(model, reference, CLEAN, None, clean))
        for case in model.cases:
            other = reference.case(case.rung, case.threat)
            if other and other.split.size == case.split.size:
                rate, failed = (
                    model.difference(case.right, other.right, case.split),
                    case.failed or other.failed,
                )
                threat = None if case.rung == "natural" else case.threat
                found.append(Difference(model, reference, case.rung, threat, rate, bool(failed)))
    return found


def side_by_side(named: Mapping[str, Verdict], threats: Sequence[Threat], name: str) -> Table:
    verdicts = named.values()
    rows: list[Cells] = [[CLEAN, "", *[""] * len(named), *[plain(v.accuracy()) for v in verdicts]]]
    for rung in shown_rungs(verdicts):
        for threat in dict.fromkeys(c.threat for v in verdicts for c in v.cases if c.rung == rung):
            fooled: Cells = []
            right: Cells = []
            for verdict in verdicts:
                if case := verdict.case(rung, threat):
                    cell = replace(percent(case.fooling), detail="(failed)" * bool(case.failed))
                    fooled.append("" if rung == "certified" else cell)
                    right.append(plain(case.accuracy))
                else:
                    fooled.append(not_tested(verdict, rung))
                    right.append("")
            rows.append([rung, show_eps(threat.eps) if threat in threats else "", *fooled, *right])
        if rows[-1][0] != rung:
            rows.append([rung, "", "not tested", *[""] * (2 * len(named) - 1)])
    words = next(iter(verdicts)).words
    columns = [f"{what} {n}" for what in (words.fooled, words.accuracy) for n in named]
    header = "rung", "budget", *columns
    return Table(
        name, "The worst case on each rung, made afresh for each model, in %.", header, rows, 2
    )


def differences_table(named: Mapping[str, Verdict]) -> Table:
    name_of = {verdict: name for name, verdict in named.items()}
    rows: list[Cells] = [
        [
            f"{name_of[each.model]} − {name_of[each.reference]}",
            each.rung + " (failed)" * each.failed,
            show_eps(each.threat.eps) if each.threat else "",
            Cell(f"{100 * each.rate.value:+z.1f}"),
            f"{100 * each.rate.low:+z.1f} to {100 * each.rate.high:+z.1f}",
        ]
        for each in differences(list(named.values()))
    ]
    words = next(iter(named.values())).words
    caption = (
        f"Differences in {words.accuracy} on the same {words.image}s, in points. An interval "
        "without 0 is clear."
    )
    return Table(
        "differences", caption, ("models", "rung", "budget", "difference", "95% interval"), rows, 3
    )
