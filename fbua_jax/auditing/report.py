"""The reports of an audit and of a hardening."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from fbua_jax.auditing import comparison, sentences, tables
from fbua_jax.auditing.certified import certified_blocks
from fbua_jax.auditing.examples import worst_examples
from fbua_jax.auditing.natural import natural_blocks
from fbua_jax.auditing.scene_examples import worst_scenes
from fbua_jax.auditing.scene_report import scene_findings, scene_warnings, sizes_table
from fbua_jax.auditing.verdict import Verdict
from fbua_jax.core.threat import Threat
from fbua_jax.jobs.arguments import file_name
from fbua_jax.report import figures
from fbua_jax.report.blocks import Block, Plot, Report, Section
from fbua_jax.settings import show_eps

_PROVING_RUNGS = {"corruptions": "natural", "per_image": "per_image", "smoothing": "certified"}


def audit_report(verdicts: Sequence[Verdict], threats: Sequence[Threat]) -> Report:
    if verdicts[1:]:
        named = {verdict.model.name: verdict for verdict in verdicts}
        lines = [line for verdict in verdicts for line in _findings(verdict, threats[-1])]
        return _of_several(f"Audit of {', '.join(named)}", lines, named, threats, "models")
    (verdict,) = verdicts
    return Report(
        f"Audit of {verdict.model.name}",
        _findings(verdict, threats[-1]),
        _warnings(verdict),
        [tables.rungs_table(verdict, threats)],
        [Section("details", "Details", _details(verdict, threats))],
        _notes(verdicts),
    )


def _findings(verdict: Verdict, threat: Threat) -> list[str]:
    return (scene_findings if verdict.model.detects else sentences.findings)(verdict, threat)


def _warnings(verdict: Verdict) -> list[str]:
    """Whatever should keep a reader from trusting a figure."""
    of_model = scene_warnings if verdict.model.detects else sentences.classifier_warnings
    return [*of_model(verdict), *sentences.attack_warnings(verdict)]


def hardening_report(
    before: Verdict, after: Verdict, threats: Sequence[Threat], done: str
) -> Report:
    """`done` says how the model was trained."""
    old, new, words = before.accuracy(), after.accuracy(), before.words
    lines = [
        done,
        f"Clean {words.accuracy} on {old.n:,} held-out {words.image}s of {before.model.data.name} "
        f"went from {old.value:.1%} to {new.value:.1%} "
        f"({100 * (new.value - old.value):+z.1f} points).",
        before.model.feeding,
        sentences.sampled(after),
        *_other_gains(before, after),
        *[line for threat in threats for line in _gains(before, after, threat)],
    ]
    lines = list(filter(None, lines))
    named, title = {"before": before, "after": after}, f"Hardening of {before.model.name}"
    report = _of_several(title, lines, named, threats, "before_and_after")
    defence = after.model.defence.rpartition("+")[2]
    proof = "per_image" if after.model.detects else _PROVING_RUNGS.get(defence, "white_box")
    unproven = (
        f"The {proof} rung was not tested, and it is the test of this defence: add it to --only."
    )
    return replace(report, warnings=[*report.warnings, *[unproven] * (proof not in after.whole)])


def _other_gains(before: Verdict, after: Verdict) -> list[str]:
    names = {
        "natural": f"Mean {after.words.accuracy} under corruption",
        "certified": "Certified accuracy",
    }
    return [
        f"{names[new.rung]}{f' within {show_eps(new.threat.eps)}' * (new.rung == 'certified')} "
        f"went from {old.accuracy.value:.1%} to {new.accuracy.value:.1%}."
        for new in after.cases
        if new.rung in names and (old := before.case(new.rung, new.threat))
    ]


def _gains(before: Verdict, after: Verdict, threat: Threat) -> list[str]:
    pairs = {
        "The worst universal perturbation found": (
            before.universal(threat),
            after.universal(threat),
        ),
        f"A change for each {after.words.image}": [
            verdict.at(threat).get("per_image") for verdict in (before, after)
        ],
    }
    did, does = ("hid", "hides") if after.model.detects else ("fooled", "fools")
    ships = " of the found ships" * after.model.detects
    return [
        f"{what} {sentences.within(threat)} {did} {old.fooling.value:.1%}{ships} before, and "
        f"{does} {new.fooling.value:.1%} now ({new.attack}), which leaves an "
        f"{after.words.accuracy} of {new.accuracy.value:.1%}. A stronger one may exist."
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
            *_findings(verdict, threats[-1]),
            tables.rungs_table(verdict, threats),
            *_details(verdict, threats),
        )
        renamed = [b if isinstance(b, str) else replace(b, name=f"{b.name}-{stem}") for b in blocks]
        sections.append(Section(stem, f"Audit: {name}", renamed))
    return Report(
        title,
        lines,
        [line for verdict in named.values() for line in _warnings(verdict)],
        [comparison.side_by_side(named, threats, table), comparison.differences_table(named)],
        sections,
        _notes(list(named.values())),
    )


def _details(verdict: Verdict, threats: Sequence[Threat]) -> list[Block]:
    cases = list(verdict.at(threats[-1]).values())
    others = [*natural_blocks(verdict), *certified_blocks(verdict)]
    detects = verdict.model.detects
    by_kind = (sizes_table if detects else tables.classes_table)(verdict, cases)
    if not cases:
        return [*others, by_kind]
    at = f"Examples and {'sizes' if detects else 'classes'} are at {show_eps(threats[-1].eps)}."
    by_budget: list[Block] = [_curves(verdict), at] if threats[1:] else []
    examples = worst_scenes(verdict, cases) if detects else [worst_examples(verdict, cases)]
    return [*by_budget, *examples, *others, by_kind, tables.attacks_table(verdict, threats)]


def _curves(verdict: Verdict) -> Plot:
    curves: dict[str, figures.Curve] = {
        rung: figures.rate_curve(
            (255 * c.threat.eps, c.fooling) for c in verdict.worst if c.rung == rung
        )
        for rung in dict.fromkeys(case.rung for case in verdict.worst)
    }
    draw = partial(
        figures.curves, curves, "budget, in grey levels of 255", f"{verdict.words.fooled}, %"
    )
    return Plot("budgets", "Each rung's worst case by budget, with 95% intervals.", draw)


def _notes(verdicts: Sequence[Verdict]) -> list[str]:
    notes = []
    for verdict in verdicts:
        model = verdict.model
        notes += [*model.data.notes, *model.notes]
        made = [t.method.delta for case in verdict.worst for t in case.trials if t.made_on]
        if made and made[0] is not None and made[0].shape != model.shape and not model.detects:
            notes.append(
                "The transfer rung's perturbations are made on grey, simulated vehicles of 88 px, "
                f"and fitted to the chips of {model.name}. Closer substitutes may fool more."
            )
    return list(dict.fromkeys([*notes, verdicts[0].model.computing]))
