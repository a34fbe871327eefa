"""The jobs of the chosen studies, and what is written from their results."""

from dataclasses import replace

from fbua_jax.jobs import predictions
from fbua_jax.jobs.outputs import Results
from fbua_jax.jobs.store import Job
from fbua_jax.report.blocks import Section
from fbua_jax.studies.options import TransferOptions
from fbua_jax.studies.transfer.outcomes import Outcomes, Study
from fbua_jax.studies.transfer.plan import Plan
from fbua_jax.studies.transfer.sections import STUDIES
from fbua_jax.studies.transfer.summary import summarise

SUBSET = "subset.txt"


def _chosen(options: TransferOptions) -> dict[str, Study]:
    """Every figure rests on the models' accuracy, so that table is always among them."""
    return {n: s for n, s in STUDIES.items() if n in ("models", *(options.study or STUDIES))}


def jobs(plan: Plan, options: TransferOptions) -> list[Job]:
    return [job for study in _chosen(options).values() for job in study.jobs(plan)]


def results(plan: Plan, options: TransferOptions) -> Results:
    """Read the finished jobs as a report, rows and files."""
    outcomes, studies = Outcomes(plan), _chosen(options)
    findings = {name: study.present(outcomes) for name, study in studies.items()}
    sections = [Section(n, studies[n].title, finding.blocks) for n, finding in findings.items()]
    report = replace(summarise(outcomes, options.preset, "transfer" in studies), sections=sections)
    report = replace(report, notes=[*report.notes, plan.victims[0].computing])
    answers = {predictions.describe(t): outcomes.predictions(t) for t in outcomes.scored}
    subset = plan.subset.load() if answers else None
    saved = predictions.of_chips(
        outcomes.names, plan.data.test.load(), plan.test_answers(), subset, answers
    )
    files: dict[str, bytes | str] = {predictions.FILE: saved, **plan.engine.perturbation_files()}
    if subset:
        files[SUBSET] = "\n".join(subset.ids) + "\n"
    rows = [row for finding in findings.values() for row in finding.rows]
    # An earlier run's subset is stale, unless it is what --subset points to.
    return Results(report, rows, files, () if options.subset else (SUBSET,))
