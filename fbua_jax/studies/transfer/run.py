"""Run the chosen studies and write what they found."""

import json
from dataclasses import asdict, replace

import numpy as np

from fbua_jax.core.files import npz
from fbua_jax.jobs import dry_run, outputs
from fbua_jax.options import TransferOptions
from fbua_jax.report.blocks import Section
from fbua_jax.studies.crafting import as_files
from fbua_jax.studies.transfer.outcomes import Outcomes
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.sections import STUDIES
from fbua_jax.studies.transfer.setup import prepare
from fbua_jax.studies.transfer.summary import summarise


def run(options: TransferOptions, side_by_side: bool = False) -> None:
    outputs.check_free(options.out, (*outputs.STUDY_FILES, "subset.txt"))
    plan = Plan(prepare(options))
    # Every figure rests on the models' accuracy, so that table is always made.
    studies = {n: s for n, s in STUDIES.items() if n in ("models", *(options.study or STUDIES))}
    jobs = [job for study in studies.values() for job in study.jobs(plan)]
    if not dry_run.run_or_list(jobs, plan.setup.store, options.dry_run, side_by_side):
        return
    outcomes = Outcomes(plan)
    findings = {name: study.present(outcomes) for name, study in studies.items()}
    sections = [Section(n, studies[n].title, finding.blocks) for n, finding in findings.items()]
    report = replace(summarise(outcomes, options.preset, "transfer" in studies), sections=sections)
    rows = [row for finding in findings.values() for row in finding.rows]
    files = {**_predictions(outcomes), **as_files(plan.crafts(), plan.setup.store)}
    # An earlier run's subset.txt is stale, unless it is what --subset points to.
    outputs.publish_report(
        options.out, report, rows, files, () if options.subset else ("subset.txt",)
    )


def _predictions(outcomes: Outcomes) -> dict[str, bytes | str]:
    """Every victim's answer on every chip scored, so that any figure can be recomputed."""
    plan, data = outcomes.plan, outcomes.setup.victim_data
    test = data.test.load()
    arrays = {
        "classes": data.classes,
        "victims": outcomes.names,
        "test_ids": test.ids,
        "test_labels": test.labels,
        "test_predictions": [plan.clean_predictions(victim, data) for victim in plan.victims],
    }
    if not outcomes.read:
        return {"predictions.npz": npz(**arrays)}
    arrays |= {
        "ids": outcomes.chips.ids,
        "labels": outcomes.chips.labels,
        "trials": [json.dumps(asdict(trial)) for trial in outcomes.read],
        "predictions": np.array(list(outcomes.read.values())),
    }
    return {"predictions.npz": npz(**arrays), "subset.txt": "\n".join(outcomes.chips.ids) + "\n"}
