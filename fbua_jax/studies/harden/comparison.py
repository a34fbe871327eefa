"""Two audits side by side: what a defence gained, and what it cost."""

from dataclasses import replace

from fbua_jax.report.blocks import Cell, Report, Section, Table, beside
from fbua_jax.settings import Hardening, Recipe, show_eps
from fbua_jax.studies.audit.ladder import ACCESS
from fbua_jax.studies.audit.verdict import Verdict


def compare(before: Verdict, after: Verdict, hardening: Hardening, recipe: Recipe) -> Report:
    named = {"before": before, "after": after}
    return Report(
        f"Hardening of {before.target.name}",
        [
            f"Trained further for {recipe.epochs} epochs with --defence {hardening.defence}, "
            f"at {show_eps(hardening.eps)}.",
            _cost(before, after),
            _gain(before, after),
        ],
        [
            *[f"{when.title()}: {line}" for when, own in named.items() for line in own.warnings()],
            *_unproven(after),
        ],
        [_table(before, after)],
        [_section(when, verdict) for when, verdict in named.items()],
        before.target.source.notes,
    )


def _cost(before: Verdict, after: Verdict) -> str:
    old, new = (own.accuracy(own.ladder.clean) for own in (before, after))
    return (
        f"Clean accuracy on {old.n:,} held-out chips of {before.target.source.name} went from "
        f"{old.value:.1%} to {new.value:.1%} ({100 * (new.value - old.value):+.1f} points)."
    )


def _gain(before: Verdict, after: Verdict) -> str:
    if before.worst is None or after.worst is None:
        return "No universal perturbation was tested."
    return (
        f"The worst universal perturbation found fooled {before.fooling(before.worst).value:.1%} "
        f"before, and fools {after.fooling(after.worst).value:.1%} now ({after.worst.attack}), "
        f"which leaves an accuracy of {after.accuracy(after.worst).value:.1%}. A stronger one may "
        "exist, and an attacker who changes each chip by itself does better."
    )


def _unproven(after: Verdict) -> list[str]:
    line = (
        "The white_box rung was not tested. A defence can hold against old perturbations and fall "
        "to a fresh one: run the same command without --only."
    )
    return [] if after.rungs.get("white_box") else [line]


def _table(*verdicts: Verdict) -> Table:
    clean = [Cell(beside(own.accuracy(own.ladder.clean)).text) for own in verdicts]
    rows: list[list[Cell | str]] = [["clean", "", "", *clean]]
    for rung in ACCESS:
        found = [(own, own.strongest(own.rungs.get(rung, []))) for own in verdicts]
        fooled = [beside(own.fooling(probe)) for own, probe in found if probe]
        right = [Cell(beside(own.accuracy(probe)).text) for own, probe in found if probe]
        rows.append([rung, *fooled, *right] if fooled else [rung, "not tested", "", "", ""])
    header = "rung", "fooled before", "fooled after", "accuracy before", "accuracy after"
    caption = "The strongest attack on each rung, made afresh for each model, in %."
    return Table("before_and_after", caption, header, rows)


def _section(when: str, verdict: Verdict) -> Section:
    blocks = [
        block if isinstance(block, str) else replace(block, name=f"{block.name}-{when}")
        for block in (*verdict.summary(), verdict.ladder_table(), *verdict.details())
    ]
    return Section(when, f"Audit {when}", blocks)
