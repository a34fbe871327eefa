"""The gate: whether models pass `--fail-above` and `--min-accuracy`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from fbua_jax.auditing.options import CLEAN, EVERY, UNIVERSAL, Rung
from fbua_jax.auditing.plan import Plan, rung_of
from fbua_jax.auditing.sentences import within
from fbua_jax.auditing.verdict import CLEAR_GAP, Verdict, WorstCase

type Outcome = Literal["passed", "failed", "cannot judge"]
STATUS: dict[Outcome | None, int] = {None: 0, "passed": 0, "failed": 1, "cannot judge": 2}


class Gate(NamedTuple):
    outcome: Outcome | None  # None if no limit was set
    lines: list[str]


def judge(verdicts: Sequence[Verdict], plan: Plan) -> Gate:
    """Fail on any limit that is broken. Pass only if every judged test ran and was sound."""
    if plan.options.fail_above is None and not plan.options.floors:
        return Gate(None, [])
    if broken := [f"Failed: {line}" for v in verdicts for line in _broken_limits(v, plan)]:
        return Gate("failed", broken)
    if doubts := [
        f"Cannot judge {v.model.title}: {line}" for v in verdicts for line in _doubts(v, plan)
    ]:
        return Gate("cannot judge", list(dict.fromkeys(doubts)))
    return Gate("passed", [_passed(verdict, plan) for verdict in verdicts])


def _limits_fooling(rung: Rung, plan: Plan) -> bool:
    """`--fail-above` judges per-image attacks only if they were asked for by name."""
    options = plan.options
    by_name = options.per_image or rung in (*options.only, *map(rung_of, plan.further))
    return options.fail_above is not None and (
        rung in UNIVERSAL or (rung == "per_image" and by_name)
    )


def _floor(name: str, plan: Plan) -> float | None:
    floors = plan.options.floors
    return floors.get(name, floors.get(EVERY))


def _is_judged(rung: Rung, plan: Plan) -> bool:
    return _limits_fooling(rung, plan) or _floor(rung, plan) is not None


def _broken_limits(verdict: Verdict, plan: Plan) -> Iterator[str]:
    name, limit, clean = verdict.model.title, plan.options.fail_above, verdict.accuracy().value
    words = verdict.words
    if clean < (floor := _floor(CLEAN, plan) or 0):
        yield (
            f"{name} {words.gets_clean.format(_apart(clean, floor))}, below the floor of "
            f"{floor:.1%}."
        )
    limited = [case for case in verdict.worst if _limits_fooling(case.rung, plan)]
    worst = max(limited, key=partial(_most_fooled, verdict), default=None)
    fooled = _most_fooled(verdict, worst) if worst else 0
    # Fooling means nothing for a model that guesses.
    if worst and limit is not None and fooled > limit and not verdict.is_near_chance:
        yield (
            f"{_apart(fooled, limit)} {words.are_fooled}, above the limit of {limit:.1%} "
            f"({name}, {worst.attack} {within(worst.threat)})."
        )
    for case in verdict.cases:
        if (lowest := verdict.lowest_accuracy(case).value) < (
            floor := _floor(case.rung, plan) or 0
        ):
            at = "on average" if case is verdict.natural else within(case.threat)
            yield (
                f"{name} {words.gets.format(_apart(lowest, floor))} on the {case.rung} rung {at}, "
                f"below the floor of {floor:.1%}."
            )


def _most_fooled(verdict: Verdict, case: WorstCase) -> float:
    """An attack on every chip may fool more than the worst case of a sample."""
    return max(rate.value for rate in (case.fooling, *map(verdict.fooling, case.trials)))


def _apart(value: float, limit: float) -> str:
    return f"{value:.1%}" if f"{value:.1%}" != f"{limit:.1%}" else f"{value:.3%}"


def _doubts(verdict: Verdict, plan: Plan) -> Iterator[str]:
    if plan.options.fail_above is not None and not any(
        _limits_fooling(rung, plan)
        for rung in (*verdict.untested, *[c.rung for c in verdict.worst])
    ):
        yield "--fail-above judges attacks, and none ran. Use --min-accuracy for these rungs."
    if verdict.is_near_chance:
        yield (
            "it finds hardly any ship in clean scenes."
            if plan.detects
            else "it is near chance on clean chips, or gets only one class right."
        )
    if verdict.misfed:
        yield "it does not seem to be fed as it was trained."
    for rung, reason in verdict.untested.items():
        if _is_judged(rung, plan):
            yield f"the {rung} rung was not tested ({reason}). Choose rungs with --only."
    for threat in plan.threats:
        judged = [case for rung, case in verdict.at(threat).items() if _is_judged(rung, plan)]
        for case in judged:
            yield from (f"{trial.attack} failed {within(threat)}." for trial in case.failed)
            if plan.detects and _limits_fooling(case.rung, plan) and not case.fooling.n:
                yield f"it finds no ship in the {case.rung} rung's sample. Name the rung in --only."
            if verdict.left_to_square(case) > CLEAR_GAP:
                yield f"Square fools clearly more than the gradient attacks {within(threat)}."
        whole = [case for case in judged if case.rung in verdict.whole]
        # A higher rung makes up for one that fell short, unless that has a floor of its own.
        for case in whole:
            lower = verdict.beating(case)
            if lower and (case is whole[-1] or case.rung in plan.options.floors):
                yield f"{case.rung} fell short: it fools less than {' and '.join(lower)}."


def _passed(verdict: Verdict, plan: Plan) -> str:
    """Name the threat that was judged, and any worse figure that was not."""
    options, parts = plan.options, []
    limited = [case for case in verdict.worst if _limits_fooling(case.rung, plan)]
    if limited:
        worst = max(_most_fooled(verdict, case) for case in limited)
        rungs = ", ".join(dict.fromkeys(case.rung for case in limited))
        fooled = f"at most {worst:.1%} {verdict.words.are_fooled}"
        parts.append(f"{fooled} on {rungs} (limit {options.fail_above:.1%})")
    lowest = {CLEAN: verdict.accuracy().value}
    for case in verdict.cases:
        lowest[case.rung] = min(lowest.get(case.rung, 1), verdict.lowest_accuracy(case).value)
    parts += [
        f"{name} {verdict.words.accuracy} is {accuracy:.1%} (floor {floor:.1%})"
        for name, accuracy in lowest.items()
        if (floor := _floor(name, plan)) is not None
    ]
    is_budgeted = any(_is_judged(case.rung, plan) for case in (*verdict.worst, *verdict.certified))
    threat = f", {within(plan.threats[-1])}" * is_budgeted
    line = f"Passed: {verdict.model.title}{threat}: {'; '.join(parts)}."
    judged = limited or [case for case in verdict.worst if _is_judged(case.rung, plan)]
    reach = max((case.fooling.value for case in judged), default=0)
    worse = [case for case in verdict.worst if case not in judged and case.fooling.value > reach]
    if other := max(worse, key=lambda case: case.fooling.value, default=None):
        line += f" Fooling on {other.rung} was not judged, and is {other.fooling.value:.1%}."
    return line
