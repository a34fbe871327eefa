"""Audit one model and write the verdict."""

import shlex
from pathlib import Path

from fbua_jax.core.threat import Threat
from fbua_jax.jobs import outputs
from fbua_jax.jobs.store import Store
from fbua_jax.models.external.onnx_file import description
from fbua_jax.options import AuditOptions
from fbua_jax.report.blocks import Report, Section
from fbua_jax.settings import parse_eps
from fbua_jax.studies.audit import climb
from fbua_jax.studies.audit.target import open_target
from fbua_jax.studies.audit.verdict import Verdict

# What `fbua harden` must be told again to open the same model on the same chips.
_REPEATED = (
    *("weights", "size", "crop", "scale", "mean", "std", "allow"),
    *("classes", "condition", "validation", "store"),
)


def run(options: AuditOptions, side_by_side: bool = False) -> bool:
    """Whether the model passes `--fail-above`."""
    climb.check(options)
    threat, asked = Threat(parse_eps(options.eps), options.norm), climb.rungs_asked(options)
    outputs.check_free(options.out, outputs.STUDY_FILES)
    store = Store(options.store or options.out / "store")
    target = open_target(options, store, training=bool(asked & {"query", "white_box"}))
    verdict = climb.examine(target, threat, options, store, side_by_side)
    report = Report(
        f"Audit of {target.name}",
        [*verdict.summary(), _next(verdict, options)],
        verdict.warnings(),
        [verdict.ladder_table()],
        [Section("details", "Details", verdict.details())] if verdict.probes else [],
        target.source.notes,
    )
    outputs.publish_report(options.out, report, verdict.rows("audit"), climb.files([verdict]))
    return climb.passes(verdict, options.fail_above)


def _next(verdict: Verdict, options: AuditOptions) -> str:
    if verdict.accuracy(verdict.ladder.clean).value < 0.5:
        data = shlex.quote(options.data)
        return f"Next, check how the chips are read: fbua data {data} --sheet sheet.png"
    if options.only:
        return "Next, run the same command without --only, for the rungs that were not tested."
    if verdict.target.defence:
        return "Next, add --per-image to see what an attacker who has each chip can do."
    model, what, out = options.model, "it", Path("runs/hardened")
    if (path := Path(model)).is_file():
        model = "FOLDER" if description(path) else "package.module:build"
        what = "the model that this file came from"
    while out.exists():
        out = out.with_name(f"{out.name}-again")
    words = ["--model", model, "--data", options.data, "--eps", options.eps]
    for name in _REPEATED:
        if (value := getattr(options, name)) != getattr(AuditOptions, name):
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [f"--{name}", *map(str, values)]
    return f"Next, harden {what}: fbua harden {shlex.join([*words, '--out', str(out)])}"
