"""`summary.json`: what was tested, how, and with what outcome."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from fbua_jax.auditing.certified import certificate_settings, certified_rates
from fbua_jax.auditing.comparison import differences
from fbua_jax.auditing.gate import Gate
from fbua_jax.auditing.natural import kind_accuracies
from fbua_jax.auditing.options import AuditOptions, HardenOptions
from fbua_jax.auditing.scene_verdict import AP, FALSE_ALARMS
from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.core.devices import chosen_precision
from fbua_jax.evaluate.metrics import Rate, Rates
from fbua_jax.jobs.datasets import is_named
from fbua_jax.jobs.opening import each_source
from fbua_jax.jobs.options import AnyOptions, ChipOptions
from fbua_jax.jobs.store import environment
from fbua_jax.report.results import MEAN, WORST_CASE
from fbua_jax.settings import show_eps

FILE, FORMAT = "summary.json", 1


def summary(
    verdicts: Sequence[Verdict],
    options: AuditOptions,
    gate: Gate,
    warnings: Sequence[str],
    command: str,
) -> dict[str, Any]:
    used = environment()
    return {
        "format": FORMAT,
        "passed": gate.outcome and gate.outcome == "passed",
        "gate": gate.outcome and gate._asdict(),
        "warnings": list(warnings),
        "version": used["libraries"]["fbua-jax"],
        "command": command,
        "precision": chosen_precision(options.precision),
        **used,
        "effort": options.effort,
        "seed": options.seed,
        "models": list(map(_model, verdicts)),
        "differences": [
            {
                "model": each.model.model.title,
                "minus": each.reference.model.title,
                "rung": each.rung,
                "eps": each.threat and each.threat.eps,
                "accuracy": _rate(each.rate),
            }
            for each in differences(verdicts)
        ],
    }


def _model(verdict: Verdict) -> dict[str, Any]:
    model = verdict.model
    rungs: dict[str, dict[str, Any]] = {}
    if (mean := verdict.natural) and (worst := verdict.worst_corruption):
        kinds = {name: _rate(rate) for name, rate in kind_accuracies(verdict, mean).items()}
        rungs["natural"] = {MEAN: _figures(mean) | {"kinds": kinds}, WORST_CASE: _figures(worst)}
    for case in (*verdict.worst, *verdict.certified):
        entry: dict[str, Any] = asdict(case.threat) | {"attack": case.attack}
        if case.rung == "certified":
            entry |= {name: _rate(rate) for name, rate in certified_rates(verdict, case).items()}
            entry |= certificate_settings(verdict, case)
        else:
            entry |= _figures(case) | {"failed": [trial.attack for trial in case.failed]}
        if model.detects:
            entry["lowest_accuracy"] = _rate(verdict.lowest_accuracy(case))
        rungs.setdefault(case.rung, {})[show_eps(case.threat.eps)] = entry
    return {
        "name": model.name,
        "defence": model.defence,
        "kind": model.kind,
        "hash": verdict.engine.store.digest(model.job),
        "classes": model.classes,
        "data": {
            "name": model.data.name,
            "hash": verdict.chips.digest,
            f"{verdict.words.image}s": len(verdict.chips),
        },
        "preprocessing": model.preprocessing,
        "feeding": model.feeding,
        "clean": _rate(verdict.accuracy()),
        **(_of_a_detector(verdict) if model.detects else {}),
        "rungs": rungs,
        "not_tested": dict(verdict.untested),
    }


def _figures(case: WorstCase) -> dict[str, Any]:
    return {"fooling": _rate(case.fooling), "accuracy": _rate(case.accuracy)} | _more(case.rates)


def _of_a_detector(verdict: Verdict) -> dict[str, Any]:
    rates = _more(verdict.rates(verdict.clean))
    return {f"clean_{name}": x for name, x in rates.items()} | {
        "threshold": verdict.model.threshold
    }


def _more(rates: Rates) -> dict[str, Any]:
    """A detector's AP50:95 and false alarms."""
    return {key[0]: _rate(rates[key]) for key in (AP, FALSE_ALARMS) if key in rates}


def _rate(rate: Rate) -> dict[str, float]:
    return {name: round(number, 6) for name, number in rate._asdict().items()}


def command_line(
    name: str, models: Any, data: Any, options: ChipOptions, kind: type, out: Path | None
) -> str:
    """Write a command with the options of `kind` that are not at their defaults.

    What was passed in memory stands as `<its type>`.
    """
    values: dict[str, Any] = {"model": each_source(models), "data": [data]}
    for field in fields(kind):
        if (value := getattr(options, field.name)) != field.default:
            values[field.name] = (
                () if value is True else value if isinstance(value, tuple) else [value]
            )
    words = ["fbua", name]
    for flag, each in (values | {"out": [out or "DIR"]}).items():
        words += [f"--{flag.replace('_', '-')}", *map(_word, each)]
    return shlex.join(words)


def _word(value: Any) -> str:
    if is_named(value) or isinstance(value, int | float):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def next_step(
    verdicts: Sequence[Verdict], models: Any, data: Any, options: AuditOptions
) -> list[str]:
    """Suggest what to run after the audit of one model that has a name."""
    source = each_source(models)[0]
    if verdicts[1:] or not (is_named(source) and is_named(data)):
        return []
    model = verdicts[0].model
    if verdicts[0].accuracy().value < 0.5:
        look = shlex.join(["fbua", "data", str(data), "--sheet", "sheet.png"])
        return [f"Next, check how the {verdicts[0].words.image}s are read: {look}"]
    if options.only:
        return ["Next, run the same command without --only, for the rungs that were not tested."]
    if model.defence or model.no_gradient:
        return []
    out = Path("runs/hardened")
    while out.exists():
        out = out.with_name(f"{out.name}-again")
    kept = {field.name: getattr(options, field.name) for field in fields(AnyOptions)}
    eps = () if options.eps == AuditOptions.eps else options.eps
    again = HardenOptions(**kept, eps=eps, store=options.store)
    return [f"Next, harden it: {command_line('harden', source, data, again, HardenOptions, out)}"]
