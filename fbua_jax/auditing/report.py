"""The reports of an audit and of a hardening."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from fbua_jax.auditing import comparison, sentences, tables
from fbua_jax.auditing.examples import worst_examples
from fbua_jax.auditing.verdict import Verdict
from fbua_jax.core.threat import Threat
from fbua_jax.jobs.arguments import file_name
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Plot, Report, Section
from fbua_jax.settings import show_eps


def audit_report(verdicts: Sequence[Verdict], threats: Sequence[Threat]) -> Report:
    if verdicts[1:]:
        named = {verdict.model.name: verdict for verdict in verdicts}
        lines = [line for verdict in verdicts for line in sentences.findings(verdict, threats[-1])]
        return _of_several(f"Audit of {', '.join(named)}", lines, named, threats, "models")
    (verdict,) = verdicts
    return Report(
        f"Audit of {verdict.model.name}",
        sentences.findings(verdict, threats[-1]),
        sentences.warnings(verdict),
        [tables.rungs_table(verdict, threats)],
        [Section("details", "Details", _details(verdict, threats))],
        _notes(verdicts),
    )


def hardening_report(
    before: Verdict, after: Verdict, threats: Sequence[Threat], done: str
) -> Report:
    """`done` says how the model was trained."""
    old, new = before.accuracy(), after.accuracy()
    lines = [
        done,
        f"Clean accuracy on {old.n:,} held-out chips of {before.model.data.name} went from "
        f"{old.value:.1%} to {new.value:.1%} ({100 * (new.value - old.value):+z.1f} points).",
        before.model.feeding,
        *[line for threat in threats for line in _gains(before, after, threat)],
    ]
    named, title = {"before": before, "after": after}, f"Hardening of {before.model.name}"
    report = _of_several(title, lines, named, threats, "before_and_after")
    unproven = (
        "The white_box rung was not tested. A defence can hold against old perturbations and fall "
        "to a fresh one: run the same command without --only."
    )
    return replace(
        report, warnings=[*report.warnings, *[unproven] * ("white_box" not in after.whole)]
    )


def _gains(before: Verdict, after: Verdict, threat: Threat) -> list[str]:
    pairs = {
        "The worst universal perturbation found": (
            before.universal(threat),
            after.universal(threat),
        ),
        "A change for each chip": [
            verdict.at(threat).get("per_image") for verdict in (before, after)
        ],
    }
    return [
        f"{what} {sentences.within(threat)} fooled {old.fooling.value:.1%} before, and fools "
        f"{new.fooling.value:.1%} now ({new.attack}), which leaves an accuracy of "
        f"{new.accuracy.value:.1%}. A stronger one may exist."
        for what, (old, new) in pairs.items()
        if old and new
    ]


def _of_several(
    title: str,
    lines: list[str],
    named: Mapping[str, Verdict],
    threats: Sequence[Threat],
    table: str,
) -> Report:
    sections = []
    for name, verdict in named.items():
        stem = file_name(name)
        blocks = (
            *sentences.findings(verdict, threats[-1]),
            tables.rungs_table(verdict, threats),
            *_details(verdict, threats),
        )
        renamed = [b if isinstance(b, str) else replace(b, name=f"{b.name}-{stem}") for b in blocks]
        sections.append(Section(stem, f"Audit: {name}", renamed))
    return Report(
        title,
        lines,
        [line for verdict in named.values() for line in sentences.warnings(verdict)],
        [comparison.side_by_side(named, threats, table), comparison.differences_table(named)],
        sections,
        _notes(list(named.values())),
    )


def _details(verdict: Verdict, threats: Sequence[Threat]) -> list[Block]:
    cases = list(verdict.at(threats[-1]).values())
    if not cases:
        return [tables.classes_table(verdict, cases)]
    at = f"Examples and classes are at {show_eps(threats[-1].eps)}."
    by_budget: list[Block] = [_curves(verdict), at] if threats[1:] else []
    return [
        *by_budget,
        worst_examples(verdict, cases),
        tables.classes_table(verdict, cases),
        tables.attacks_table(verdict, threats),
    ]


def _curves(verdict: Verdict) -> Plot:
    points: dict[str, list[list[float]]] = {}
    for case in verdict.worst:
        point = [255 * case.threat.eps, *[100 * share for share in case.fooling[:3]]]
        points.setdefault(case.rung, []).append(point)
    curves = {
        rung: figures.Curve._make([*zip(*each, strict=True), False])
        for rung, each in points.items()
    }
    draw = partial(figures.curves, curves, "budget, in grey levels of 255", "fooled, %")
    return Plot("budgets", "Each rung's worst case by budget, with 95% intervals.", draw)


def _notes(verdicts: Sequence[Verdict]) -> list[str]:
    notes = []
    for verdict in verdicts:
        model = verdict.model
        notes += [*model.data.notes, *model.notes]
        made = [t.method.delta for case in verdict.worst for t in case.trials if t.made_on]
        if made and made[0] is not None and made[0].shape != model.shape:
            notes.append(
                "The transfer rung's perturbations are made on grey, simulated vehicles of 88 px, "
                f"and fitted to the chips of {model.name}. Closer substitutes may fool more."
            )
    return list(dict.fromkeys(notes))
