"""`fbua_jax.audit` and `fbua_jax.harden`. The commands run the same code."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_origin, get_type_hints

import numpy as np

from fbua_jax.auditing import record
from fbua_jax.auditing.examine import examine, with_resizing_tried
from fbua_jax.auditing.gate import Gate, judge
from fbua_jax.auditing.hardening import exported, hardened
from fbua_jax.auditing.options import AuditOptions, HardenOptions
from fbua_jax.auditing.plan import Plan, plan_audit
from fbua_jax.auditing.report import audit_report, hardening_report
from fbua_jax.auditing.result import AuditResult, HardenResult, result_of, saved_images
from fbua_jax.auditing.training_set import FOLDER, training_set
from fbua_jax.auditing.verdict import Verdict
from fbua_jax.errors import require
from fbua_jax.jobs.datasets import Data, is_named
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.opening import each_source, open_classifiers, open_models
from fbua_jax.jobs.outputs import (
    EXPORTS,
    OF_A_MODEL,
    OF_A_REPORT,
    STUDY_FILES,
    check_free,
    require_kept,
)
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import trained_classifier
from fbua_jax.models.saved import CARD
from fbua_jax.presets import PRESETS
from fbua_jax.settings import FITS

type Folder = str | os.PathLike[str]

_ITEM_TYPES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["eps", "min_accuracy", "classes", "leave_out"], str),
    **dict.fromkeys(["mean", "std"], float),
    **dict.fromkeys(["crop", "resize", "pad", "size"], operator.index),
    "perturbation": Path,
}


def audit(model: Any, data: Any, *, out: Folder | None = None, **keywords: Any) -> AuditResult:
    """Find how easily classifiers or detectors are fooled, and what access that takes.

    Args:
        model: A saved model's folder, an ONNX file or its bytes, a `Model`, a PyTorch module, or a
            function from float32 NumPy images [n, h, w, c] in [0, 1] to scores or boxes. Or a
            list or dictionary of those. It is left as it was.
        data: What `--data` takes, a `Dataset`, `(images, labels)`, a PyTorch-style data set, or a
            dictionary of the last two by split: `{"train": ..., "test": ...}`. With scenes and
            boxes, which may also be `Scenes`, the models are detectors.
        out: A folder to save the result in. Without it or `store`, no job is kept.
        **keywords: The flags of `fbua audit`, such as `eps=[4 / 255, 8 / 255]`, `only="white_box"`
            or `min_accuracy={"clean": 0.95}`. An attack may be a function.
    """
    result = run_audit(model, data, _options(AuditOptions, keywords), Path(out) if out else None)
    if out:
        result.save(out)
    return result


def harden(model: Any, data: Any, *, out: Folder | None = None, **keywords: Any) -> HardenResult:
    """Train a copy of a model to withstand perturbations, and audit it before and after.

    The arguments are those of `audit`, with the flags of `fbua harden`. `model` is one model with
    weights that can be trained, or the name of a classifier's architecture to train first. For a
    detector from elsewhere, the result is an attacked training set for its own trainer.
    """
    result = run_hardening(
        model, data, _options(HardenOptions, keywords), Path(out) if out else None
    )
    if out:
        result.save(out)
    return result


def run_audit(models: Any, data: Any, options: AuditOptions, out: Path | None) -> AuditResult:
    """Audit the models. `out` is only checked, and holds the store."""
    inputs = _paths(data)
    if out:
        require_kept(out, inputs, OF_A_REPORT)
    with _engine(options, out, ()) as engine:
        opened = open_models(models, data, options, engine.store)
        plan = plan_audit(opened, options)
        verdicts = [
            _with_feeding_checked(verdict, source, data, options)
            for verdict, source in zip(
                examine(opened, plan, engine), each_source(models), strict=True
            )
        ]
        report = audit_report(verdicts, plan.threats)
        report = replace(
            report, summary=[*report.summary, *record.next_step(verdicts, models, data, options)]
        )
        command = record.command_line("audit", models, data, options, AuditOptions, out)
        files = _images(verdicts, plan, data)
        result = result_of("audit", verdicts, plan, report, judge(verdicts, plan), command, files)
        return replace(result, results=result.results._replace(inputs=inputs))


def run_hardening(model: Any, data: Any, options: HardenOptions, out: Path | None) -> HardenResult:
    """Harden the model. The gate judges the result."""
    sources = each_source(model)
    require(len(sources) == 1, "Harden one model at a time.")
    inputs = _paths(data, *sources, options.weights)
    if out:
        require_kept(out, inputs, (*OF_A_REPORT, *OF_A_MODEL))
    with _engine(options, out, (CARD, *EXPORTS)) as engine:

        def train(name: str, chips: Data) -> OpenModel:
            preset = PRESETS["cpu"]
            recipe = preset.recipe_of(name, chips.simulated)
            return trained_classifier(
                name, chips, preset, recipe, options, options.seed, engine.store
            )

        (base,) = open_models(model, data, options, engine.store, train)
        command = record.command_line("harden", model, data, options, HardenOptions, out)
        options = options.for_a(detector=base.detects)
        if base.detector:
            if out:
                require_kept(out, inputs, (FOLDER,))
            results = training_set(base, options, engine, command)._replace(inputs=inputs)
            return HardenResult(results, 0, None, None, None)
        hard, done = hardened(base, options, engine.store)
        plan = plan_audit([base], options)
        (before,) = examine([base], plan, engine)
        before = _with_feeding_checked(before, sources[0], data, options)
        require(not before.misfed, before.misfed)
        (after,) = examine([hard], plan, engine)
        value, files = exported(hard, sources[0], engine.store)
        report, gate = hardening_report(before, after, plan.threats, done), judge([after], plan)
        files = _images([before, after], plan, data) | files
        both = result_of("harden", [before, after], plan, report, gate, command, files)
        audits = [
            result_of("audit", [v], plan, audit_report([v], plan.threats), own_gate, command, {})
            for v, own_gate in ((before, Gate(None, [])), (after, gate))
        ]
        results = both.results._replace(sweep=OF_A_MODEL, inputs=inputs)
        return HardenResult(results, both.status, value, *audits)


@contextmanager
def _engine(options: AuditOptions, out: Path | None, files: Sequence[str]) -> Iterator[Engine]:
    options.check()
    if out:
        check_free(out, (*STUDY_FILES, record.FILE, *files))
    if folder := options.store or (out and out / "store"):
        yield Engine(Store(folder))
    else:
        with TemporaryDirectory(prefix="fbua-") as scratch:
            yield Engine(Store(Path(scratch)))


def _paths(*inputs: Any) -> tuple[Path, ...]:
    return tuple(Path(each).resolve() for each in inputs if is_named(each) and Path(each).exists())


def _with_feeding_checked(
    verdict: Verdict, source: Any, data: Any, options: AuditOptions
) -> Verdict:
    """With `--size` alone, the default crop is stretched. The user may have meant `--resize`."""
    is_guess = options.size and is_named(data) and not options.preprocessing.keys() & set(FITS)
    model = verdict.model
    if not is_guess or model.described or not model.external:
        return verdict
    weights = options.weights if model.kind == "torch" else None
    whole = replace(options, resize=options.size, size=(), weights=weights)
    return with_resizing_tried(
        verdict, *open_classifiers(source, data, whole, verdict.engine.store)
    )


def _images(verdicts: Sequence[Verdict], plan: Plan, data: Any) -> dict[str, bytes]:
    as_arrays = not is_named(data) or Path(data).suffix.lower() == ".npz"
    return saved_images(verdicts, plan, as_arrays) if plan.options.save_images else {}


def _options[O](kind: type[O], keywords: Mapping[str, Any]) -> O:
    """Make keywords what the parser would make of the flags."""
    hints, values = get_type_hints(kind), {}
    for name, value in keywords.items():
        require(name in hints, f"Unknown keyword '{name}'. Choose from: {', '.join(hints)}.")
        if value is None:
            continue
        if isinstance(value, Mapping):
            value = [f"{key}={each}" for key, each in value.items()]
        if get_origin(hints[name]) is tuple:
            value = value.tolist() if hasattr(value, "tolist") else value
            is_several = isinstance(value, Iterable) and not isinstance(value, str)
            convert = _ITEM_TYPES.get(name)
            value = tuple(convert(x) if convert else x for x in (value if is_several else [value]))
        elif isinstance(value, np.generic):
            value = value.item()
        values[name] = Path(value) if name in ("store", "weights") else value
    return kind(**values)
