"""What `audit` and `harden` return."""

import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax.auditing import record
from fbua_jax.auditing.comparison import differences
from fbua_jax.auditing.examples import image_files
from fbua_jax.auditing.gate import STATUS, Gate
from fbua_jax.auditing.plan import Plan
from fbua_jax.auditing.rows import verdict_rows
from fbua_jax.auditing.scene_examples import scene_files
from fbua_jax.auditing.verdict import Verdict
from fbua_jax.jobs import predictions
from fbua_jax.jobs.arguments import file_name
from fbua_jax.jobs.crafting import as_files
from fbua_jax.jobs.outputs import Results
from fbua_jax.report import page
from fbua_jax.report.blocks import Report

NOT_TESTED = -2  # in `predictions.npz`, where a model or a chip was left out of an attack


@dataclass(frozen=True, repr=False)
class AuditResult:
    """The figures, verdict and files of an audit. In a notebook it shows its report."""

    results: Results
    status: int  # the command's: 0 passed or no gate, 1 failed, 2 cannot be judged

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `results.csv`."""
        return [row.as_dict() for row in self.results.rows]

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`."""
        return json.loads(self.results.files[record.FILE])

    @property
    def passed(self) -> bool | None:
        """Whether the gate was passed; None if no limit was set."""
        return self.summary["passed"]

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write what the command writes in `--out`."""
        self.results.save(Path(out))

    def __repr__(self) -> str:
        report = self.results.report
        return "\n".join([report.title, *report.warnings, *report.summary])

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        content = html.escape(str(page.render(self.results.report)["report.html"]))
        return f'<iframe srcdoc="{content}" style="width: 100%; height: 48rem; border: 0"></iframe>'


@dataclass(frozen=True, repr=False)
class HardenResult(AuditResult):
    """A hardened model, and its audits before and after. `save` writes the model too.

    For a detector from elsewhere all three are None, and `save` writes an attacked training set.
    """

    model: Any  # of the kind that was given: a `Model`, a PyTorch module, or an ONNX file's bytes
    before: AuditResult | None
    after: AuditResult | None


def result_of(
    study: str,
    verdicts: Sequence[Verdict],
    plan: Plan,
    report: Report,
    gate: Gate,
    command: str,
    files: Mapping[str, bytes | str],
) -> AuditResult:
    """Read all that is needed out of the store, which may be gone afterwards."""
    rows = [row for verdict in verdicts for row in verdict_rows(verdict, study)]
    rows += [difference.row(study) for difference in differences(verdicts)]
    summary = record.summary(verdicts, plan.options, gate, report.warnings, command)
    engine = verdicts[0].engine
    trials = [trial for verdict in verdicts for case in verdict.worst for trial in case.trials]
    files = {
        predictions.FILE: predictions.of_scenes(engine) if plan.detects else _predictions(verdicts),
        **as_files([job for trial in trials for job in engine.crafting(trial)], engine.store),
        **files,
        record.FILE: json.dumps(summary, indent=2, ensure_ascii=False) + "\n",
    }
    report = replace(report, summary=[*report.summary, *gate.lines])
    return AuditResult(Results(report, rows, files), STATUS[gate.outcome])


def saved_images(verdicts: Sequence[Verdict], plan: Plan, as_arrays: bool) -> dict[str, bytes]:
    """The files of `--save-images`."""
    files_of: Any = scene_files if plan.detects else partial(image_files, as_arrays=as_arrays)
    names = [verdict.model.name for verdict in verdicts]
    names = names if len(set(names)) == len(names) else [v.model.title for v in verdicts]
    return {
        f"images/{file_name(name).strip('-')}/{case.rung}/{path}": content
        for name, verdict in zip(names, verdicts, strict=True)
        for case in filter(None, [verdict.worst_corruption, *verdict.at(plan.threats[-1]).values()])
        for path, content in files_of(verdict, case).items()
    }


def _predictions(verdicts: Sequence[Verdict]) -> bytes:
    chips = verdicts[0].chips
    answers: dict[str, np.ndarray] = {}
    shape = len(verdicts), len(chips)
    radii = np.full(shape, np.nan)
    for place, verdict in enumerate(verdicts):
        places = cache(verdict.places)
        for case in verdict.cases:
            for trial in case.trials:
                key = predictions.describe(trial, rung=case.rung)
                table = answers.setdefault(key, np.full(shape, NOT_TESTED, np.int32))
                table[place, places(trial.split)] = verdict.array(trial, "predictions")
        for case in verdict.certified[:1]:
            radii[place, places(case.split)] = verdict.array(case.trials[0], "radii")
    clean = [verdict.array(verdict.clean, "predictions") for verdict in verdicts]
    titles, more = (
        [v.model.title for v in verdicts],
        {"radii": radii} if verdicts[0].certified else {},
    )
    return predictions.of_chips(titles, chips, clean, chips, answers, **more)
