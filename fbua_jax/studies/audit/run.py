"""Climb the chosen rungs and write the verdict."""

import json
import shlex

from fbua_jax.attacks.query import check_queries
from fbua_jax.errors import require
from fbua_jax.files import npz
from fbua_jax.options import AuditOptions, Rung
from fbua_jax.perturbations import Perturbation
from fbua_jax.settings import Preprocessing, check_seed, parse_eps
from fbua_jax.store import Store
from fbua_jax.studies import choices, crafting, outputs, subjects
from fbua_jax.studies.audit.ladder import ACCESS, Ladder, Probe
from fbua_jax.studies.audit.target import open_target
from fbua_jax.studies.audit.verdict import Verdict
from fbua_jax.studies.craft_one import black_box_job, users_store
from fbua_jax.studies.runner import run_jobs
from fbua_jax.threat import Threat

_TRANSFERRED = 2


def run(options: AuditOptions, side_by_side: bool = False) -> bool:
    """Whether the model passes `--fail-above`."""
    threat, asked = Threat(parse_eps(options.eps), options.norm), _rungs(options)
    outputs.check_free(options.out, outputs.STUDY_FILES)
    store = Store(options.store or options.out / "store")
    target = open_target(options, store, training=bool(asked & {"query", "white_box"}))
    ladder = Ladder(target, threat, check_seed(options.seed), store)
    files = choices.files(options.perturbation, [threat.eps], threat.norm, ladder.side)
    choices.require_distinct("perturbations", [*ACCESS, "fgsm", "pgd", "ddn", *files])
    run_jobs([ladder.clean.job, ladder.masked.job], store)
    require(
        Verdict(ladder, {}).right.any(),
        f"{ladder.target.name} gets no held-out chip right, so there is nothing to fool. "
        + subjects.LIKELY_CAUSES,
    )
    rungs = {
        rung: _probes(rung, ladder, options, files, rung in asked, side_by_side)
        for rung in ACCESS
        if rung in asked or (rung == "transfer" and files)
    }
    require(
        options.fail_above is None or any(p.delta for own in rungs.values() for p in own),
        "--fail-above needs a universal rung that can run on this model. Widen --only.",
    )
    run_jobs([probe.job for probes in rungs.values() for probe in probes], store)
    verdict = Verdict(ladder, rungs)
    written = {"predictions.npz": _predictions(verdict)}
    written |= crafting.as_files([probe.origin for probe in verdict.probes if probe.origin], store)
    outputs.publish_report(
        options.out, verdict.report(_next(verdict, options)), verdict.rows(), written
    )
    if options.fail_above is None or verdict.worst is None:
        return True
    worst = verdict.fooling(verdict.worst).value
    if worst > options.fail_above:
        print(f"Failed: {worst:.1%} are fooled, above the limit of {options.fail_above:.1%}.")
    return worst <= options.fail_above


def _rungs(options: AuditOptions) -> set[Rung]:
    require(
        options.fail_above is None or 0 <= options.fail_above <= 1,
        f"--fail-above is a fraction, such as 0.3 for 30%; got {options.fail_above}.",
    )
    check_queries(options.queries)
    asked = set(options.only) or set(ACCESS) - {"per_image"}
    return asked | {"per_image"} if options.per_image else asked


def _probes(
    rung: Rung,
    ladder: Ladder,
    options: AuditOptions,
    files: dict[str, Perturbation],
    asked: bool,
    side_by_side: bool,
) -> list[Probe]:
    if rung == "controls":
        return ladder.controls()
    if rung == "query":
        return ladder.query(options.queries)
    if rung == "transfer":
        cache, seeds = users_store(), range(options.seed, options.seed + _TRANSFERRED * asked)
        crafts = [black_box_job(ladder.threat, Preprocessing(), seed, cache) for seed in seeds]
        run_jobs(crafts, cache, side_by_side)
        return [*ladder.transferred(crafts, cache), *[ladder.file(*own) for own in files.items()]]
    climb = ladder.white_box if rung == "white_box" else ladder.per_image
    return climb(ladder.target.model) if ladder.target.model else []


def _next(verdict: Verdict, options: AuditOptions) -> str:
    data = shlex.quote(options.data)
    if verdict.accuracy(verdict.ladder.clean).value < 0.5:
        return f"Next, check how the chips are read: fbua data {data} --sheet sheet.png"
    if options.only:
        return "Next, run the same command without --only, for the rungs that were not tested."
    return (
        "Next, see what brightness augmentation buys, and audit the result: "
        f"fbua train --data {data} --model aconvnet --brightness --out runs/brightness"
    )


def _predictions(verdict: Verdict) -> bytes:
    chips, answers, ladder = verdict.chips, verdict.answers, verdict.ladder
    trials = [{"attack": p.attack, "seed": p.seed, "rung": p.rung} for p in verdict.probes]
    return npz(
        classes=chips.classes,
        victims=[ladder.target.name],
        test_ids=chips.ids,
        test_labels=chips.labels,
        test_predictions=[answers[ladder.clean]],
        ids=chips.ids,
        labels=chips.labels,
        trials=list(map(json.dumps, trials)),
        predictions=[[answers[probe]] for probe in verdict.probes],
    )
