"""What an audit found about one detector, in words and in a table by the ships' size."""

from collections.abc import Sequence

from fbua_jax.auditing.natural import natural_sentence
from fbua_jax.auditing.scene_verdict import AP, FALSE_ALARMS
from fbua_jax.auditing.sentences import sampled, within
from fbua_jax.auditing.tables import Cells, plain
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate.detection_metrics import SIZES
from fbua_jax.jobs.detection import LIKELY_CAUSES, WITHOUT_DUPLICATES, is_weak
from fbua_jax.report.blocks import Table

_CHANGES = {
    "controls": "Noise or an offset",
    "transfer": "A perturbation from a file",
    "query": "Noise chosen for each scene",
    "white_box": "One perturbation for all scenes",
    "per_image": "A change for each scene",
}


def scene_findings(verdict: Verdict, threat: Threat) -> list[str]:
    """The verdict at one budget, the worst rung first."""
    model, clean, rates = verdict.model, verdict.accuracy(), verdict.rates(verdict.clean)
    recall, without = rates["recall", ""], rates.get(("ap50", WITHOUT_DUPLICATES))
    cases = sorted(verdict.at(threat).values(), key=lambda case: -case.fooling.value)
    lines = [
        f"{model.title} has an AP50 of {clean.value:.1%} and an AP50:95 of {rates[AP].value:.1%} "
        f"on {clean.n:,} held-out scenes of {model.data.name}. At a score of {model.threshold:g} "
        f"it finds {round(recall.value * recall.n):,} of {recall.n:,} ships, with "
        f"{rates[FALSE_ALARMS].value:.2f} false alarms a scene.",
        f"Without the {len(verdict.clean.split.seen)} scenes that the training split holds too, "
        f"its AP50 is {without.value:.1%}."
        if without
        else "",
        model.feeding,
        *[_harm(verdict, case) for case in cases[:1]],
        *[_harm(verdict, case) for case in cases[1:] if case.rung == "white_box"],
        _most_alarms(verdict, cases),
        natural_sentence(verdict, verdict.natural) if verdict.natural else "",
        sampled(verdict),
    ]
    return list(filter(None, lines))


def _harm(verdict: Verdict, case: WorstCase) -> str:
    return (
        f"{_CHANGES[case.rung]} {within(case.threat)}, {case.attack}, loses it "
        f"{case.fooling.value:.1%} of {case.fooling.n:,} found ships, and leaves an AP50 of "
        f"{case.accuracy.value:.1%}. It needs {verdict.access[case.rung]}."
    )


def _most_alarms(verdict: Verdict, cases: Sequence[WorstCase]) -> str:
    alarms = {t: verdict.rates(t)[FALSE_ALARMS].value for case in cases for t in case.trials}
    if not alarms:
        return ""
    most = max(alarms, key=alarms.__getitem__)
    return (
        f"The most false alarms come from {most.attack}: {alarms[most]:.2f} a scene. Stronger "
        "attacks may exist."
    )


def scene_warnings(verdict: Verdict) -> list[str]:
    clean = verdict.accuracy().value
    weak = f"{verdict.model.title} finds few ships: AP50 {clean:.1%} when clean. {LIKELY_CAUSES}"
    return [weak] * is_weak(clean)


def sizes_table(verdict: Verdict, cases: Sequence[WorstCase]) -> Table:
    named = {"clean": verdict.rates(verdict.clean)}
    named |= {case.rung: case.rates for case in filter(None, [verdict.natural, *cases])}
    columns = [(metric, size) for metric in ("ap50", "ap") for size in SIZES[1:]]
    rows: list[Cells] = [
        [name, *[plain(rates[key]) if key in rates else "–" for key in columns]]
        for name, rates in named.items()
    ]
    header = ["rung", *[f"AP50{':95' * (metric == 'ap')} {size}" for metric, size in columns]]
    caption = "By the ship's area in the file's pixels, in %: under 32², up to 96², and larger."
    return Table("sizes", caption, header, rows)
