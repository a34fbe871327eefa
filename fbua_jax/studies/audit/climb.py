"""Climb the chosen rungs for one model."""

import json
from collections.abc import Sequence

from fbua_jax.attacks.query import check_queries
from fbua_jax.core.files import npz
from fbua_jax.core.threat import Threat
from fbua_jax.errors import require
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Store
from fbua_jax.options import Auditing, Rung
from fbua_jax.settings import check_seed
from fbua_jax.studies import choices, crafting, subjects
from fbua_jax.studies.audit.ladder import ACCESS, Ladder, Probe
from fbua_jax.studies.audit.target import Target
from fbua_jax.studies.audit.verdict import Verdict
from fbua_jax.studies.black_box import black_box_job, users_store

_TRANSFERRED = 2


def check(options: Auditing) -> None:
    require(
        options.fail_above is None or 0 <= options.fail_above <= 1,
        f"--fail-above is a fraction, such as 0.3 for 30%; got {options.fail_above}.",
    )
    check_queries(options.queries)
    check_seed(options.seed)


def rungs_asked(options: Auditing) -> set[Rung]:
    asked = set(options.only) or set(ACCESS) - {"per_image"}
    return asked | {"per_image"} if options.per_image else asked


def examine(
    target: Target, threat: Threat, options: Auditing, store: Store, side_by_side: bool
) -> Verdict:
    ladder, asked = Ladder(target, threat, options.seed, store), rungs_asked(options)
    given = choices.files(options.perturbation, [threat.eps], threat.norm, ladder.side)
    choices.require_distinct("perturbations", [*ACCESS, "fgsm", "pgd", "ddn", *given])
    run_jobs([ladder.clean.job, ladder.masked.job], store)
    require(
        Verdict(ladder, {}).right.any(),
        f"{target.name} gets no held-out chip right, so there is nothing to fool. "
        + subjects.LIKELY_CAUSES,
    )
    rungs = {rung: _probes(rung, ladder, options, side_by_side) for rung in ACCESS if rung in asked}
    if given:
        rungs["transfer"] = [*rungs.get("transfer", []), *[ladder.file(*f) for f in given.items()]]
    require(
        options.fail_above is None or any(p.delta for own in rungs.values() for p in own),
        "--fail-above needs a universal rung that can run on this model. Widen --only.",
    )
    run_jobs([probe.job for probes in rungs.values() for probe in probes], store, side_by_side)
    return Verdict(ladder, {rung: rungs[rung] for rung in ACCESS if rung in rungs})


def _probes(rung: Rung, ladder: Ladder, options: Auditing, side_by_side: bool) -> list[Probe]:
    if rung == "controls":
        return ladder.controls()
    if rung == "query":
        return ladder.query(options.queries)
    if rung == "transfer":
        cache, seeds = users_store(), range(options.seed, options.seed + _TRANSFERRED)
        crafts = [black_box_job(ladder.threat, seed, cache) for seed in seeds]
        run_jobs(crafts, cache, side_by_side)
        return ladder.transferred(crafts, cache)
    with_gradients = ladder.white_box if rung == "white_box" else ladder.per_image
    return with_gradients(ladder.target.model) if ladder.target.model else []


def passes(verdict: Verdict, limit: float | None) -> bool:
    if limit is None or verdict.worst is None:
        return True
    worst = verdict.fooling(verdict.worst).value
    if worst > limit:
        print(f"Failed: {worst:.1%} are fooled, above the limit of {limit:.1%}.")
    return worst <= limit


def files(verdicts: Sequence[Verdict]) -> dict[str, bytes | str]:
    """The answers and perturbations of models that climbed the same rungs on the same chips."""
    chips, probes = verdicts[0].chips, verdicts[0].probes
    answers = [[own.answers[probe] for probe in own.probes] for own in verdicts]
    predictions = npz(
        classes=chips.classes,
        victims=[own.target.title for own in verdicts],
        test_ids=chips.ids,
        test_labels=chips.labels,
        test_predictions=[own.answers[own.ladder.clean] for own in verdicts],
        ids=chips.ids,
        labels=chips.labels,
        trials=[json.dumps({"attack": p.attack, "seed": p.seed, "rung": p.rung}) for p in probes],
        predictions=list(zip(*answers, strict=True)),
    )
    crafts = [probe.origin for own in verdicts for probe in own.probes if probe.origin]
    return {"predictions.npz": predictions, **crafting.as_files(crafts, verdicts[0].ladder.store)}
