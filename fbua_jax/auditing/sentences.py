"""What an audit found about one model, in plain words."""

import numpy as np

from fbua_jax import attacks
from fbua_jax.auditing.certified import certified_sentence, out_of_reach
from fbua_jax.auditing.natural import natural_sentence
from fbua_jax.auditing.options import ACCESS
from fbua_jax.auditing.verdict import CLEAR_GAP, Verdict, WorstCase
from fbua_jax.core.threat import Threat
from fbua_jax.evaluate import conditions
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.models import LIKELY_CAUSES, is_near_chance
from fbua_jax.settings import show_eps

_NAMED = 3  # weakest classes, and any that tie with the last of them
_LEANS = 0.1  # of the chips, fooled by a flat offset
_SQUARE_SHARE = 0.002  # of the chips, as in AutoAttack's own check
_WEAK_CLASS = 0.5  # clean accuracy


def within(threat: Threat) -> str:
    return f"within {show_eps(threat.eps)} ({threat.norm})"


def findings(verdict: Verdict, threat: Threat) -> list[str]:
    """The verdict at one budget."""
    clean, model = verdict.accuracy(), verdict.model
    universal, per_image = verdict.universal(threat), verdict.at(threat).get("per_image")
    worst = universal or per_image
    lines = [
        f"{model.title} gets {clean.value:.1%} of {clean.n:,} held-out chips of {model.data.name} "
        f"right. Fooling is counted on those {verdict.right(verdict.clean).sum():,}.",
        model.feeding,
        _per_image(per_image, universal, verdict.clean.split) if per_image else "",
        _universal(universal, per_image) if universal else "No universal perturbation was tested.",
        _weakest(worst) if worst else "",
        natural_sentence(verdict, verdict.natural) if verdict.natural else "",
        *[certified_sentence(verdict, case) for case in verdict.certified if case.threat == threat],
        sampled(verdict),
        " ".join(filter(None, [_clutter(verdict), _brightness(verdict, threat)])),
    ]
    return list(filter(None, lines))


def sampled(verdict: Verdict) -> str:
    """Name the rungs that scored only some of the chips."""
    sizes = {c.rung: c.split.size for c in verdict.cases if c.split is not verdict.clean.split}
    how = "at random" if verdict.model.detects else "evenly by class"
    return bool(sizes) * (
        f"Sampled, {how}: {', '.join(f'{rung} {n:,}' for rung, n in sizes.items())} of the "
        f"{len(verdict.chips):,} {verdict.words.image}s. --only {' '.join(sizes)} scores them all."
    )


def _per_image(case: WorstCase, universal: WorstCase | None, whole: Split) -> str:
    of = "them" if case.split is whole else f"a sample of {case.fooling.n:,}"
    is_worst = not universal or case.fooling.value >= universal.fooling.value
    return (
        f"{'Worst case found: a' if is_worst else 'A'} change for each chip {within(case.threat)}, "
        f"{case.attack}, fools {case.fooling.value:.1%} of {of}. It needs {ACCESS[case.rung]}."
    )


def _universal(case: WorstCase, per_image: WorstCase | None) -> str:
    is_worst = not per_image or case.fooling.value > per_image.fooling.value
    is_file = case.rung == "transfer" and not case.used[0].made_on
    return (
        f"{'Worst case found' if is_worst else 'Worst universal case'}: one perturbation "
        f"{within(case.threat)}, {case.attack}, fools {case.fooling.value:.1%} of them. It needs "
        f"{'whatever its file was made with' if is_file else ACCESS[case.rung]}. A stronger one "
        "may exist."
    )


def _weakest(case: WorstCase) -> str:
    fooled = {name: rate.value for (_, name), rate in case.rates.items() if name and rate.value}
    ranked = sorted(fooled, key=lambda name: -fooled[name])
    named = [f"{n} {fooled[n]:.0%}" for n in ranked if fooled[n] >= fooled[ranked[:_NAMED][-1]]]
    return f"Weakest classes under it: {', '.join(named)}." if named else ""


def _clutter(verdict: Verdict) -> str:
    if conditions.MASKED not in verdict.probes:
        return ""
    masked = verdict.accuracy(verdict.probes[conditions.MASKED])
    chance = np.bincount(verdict.chips.labels).max() / len(verdict.chips)
    return (
        f"It {'hardly leans' if is_near_chance(masked.low, chance) else 'leans'} on the clutter: "
        f"with the target masked out it gets {masked.value:.1%} right, where naming the largest "
        f"class gets {chance:.1%}."
    )


def _brightness(verdict: Verdict, threat: Threat) -> str:
    offsets = [
        t for t in verdict.trials.get(("controls", threat), ()) if t.attack in attacks.OFFSETS
    ]
    if not offsets:
        return ""
    fooled = max(verdict.fooling(trial).value for trial in offsets)
    leans = "leans" if fooled > _LEANS else "hardly leans"
    return f"It {leans} on brightness: a flat offset fools {fooled:.1%}."


def _gives_probabilities(verdict: Verdict) -> bool:
    """Those of a model from elsewhere are turned back into logits when it is opened."""
    scores = verdict.model.predictor(np.array(verdict.chips.images[:16]))
    return bool((scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=1e-3))


def classifier_warnings(verdict: Verdict) -> list[str]:
    """Whatever should keep a reader from trusting a classifier's figures."""
    model, clean, name = verdict.model, verdict.accuracy(), verdict.model.title
    lines = [verdict.misfed, model.random_warning]
    rates = verdict.engine.rates(verdict.clean).items()
    weak = [
        f"{of} {rate.value:.0%} of {rate.n:,}"
        for (_, of), rate in rates
        if of and rate.value < _WEAK_CLASS
    ]
    if verdict.is_near_chance:
        lines.append(f"{name} is near chance: {clean.value:.1%} on clean chips. {LIKELY_CAUSES}")
    elif weak:
        lines.append(
            f"{name} gets most clean chips of some classes wrong. Right: {', '.join(weak)}."
        )
    if trial := verdict.probes.get(conditions.REPEATED):
        lines.append(
            f"With no attack, a second draw of {name} fools {verdict.fooling(trial).value:.1%}."
        )
    if (trial := verdict.probes.get(conditions.TRANSPOSED)) and (
        turned := verdict.accuracy(trial)
    ).low > clean.high + CLEAR_GAP:
        lines.append(
            f"{name} gets {turned.value:.1%} of transposed chips right, and {clean.value:.1%} as "
            "they are: check the orientation that it was trained on."
        )
    lines += [out_of_reach(verdict, case) for case in verdict.certified]
    if any(case.rung == "per_image" for case in verdict.worst) and _gives_probabilities(verdict):
        lines.append(f"{name} gives probabilities, on which attacks are weaker. Return its logits.")
    return list(filter(None, lines))


def attack_warnings(verdict: Verdict) -> list[str]:
    """The attacks that did not run, failed or fell short."""
    name = verdict.model.title
    lines = [
        f"The {rung} rung was not tested on {name} ({why})."
        for rung, why in verdict.untested.items()
    ]
    for case in verdict.worst:
        for trial in case.trials:
            made = [verdict.engine.perturbation(job).meta for job in verdict.engine.crafting(trial)]
            said = next((meta["warning"] for meta in made), "")
            if said := said or "failed: it found no true slope to follow" * (trial in case.failed):
                lines.append(f"{trial.attack} {said} ({name}).")
        if (share := verdict.left_to_square(case)) > _SQUARE_SHARE:
            lines.append(
                f"Square, which uses no gradient, fools {share:.1%} of the chips after the attacks "
                f"that do have failed ({name}). The model may mask its gradients, and a stronger "
                "attack may fool more."
            )
        if lower := verdict.beating(case):
            lines.append(
                f"The {case.rung} rung has more access than {' and '.join(lower)}, yet fools less "
                f"({name}). Its search fell short, or the model masks its gradients or scores: do "
                "not read that figure as robustness."
            )
    return list(dict.fromkeys(filter(None, lines)))
