"""The jobs of the chosen ship studies, and what is written from their results."""

from fbua_jax.evaluate.detection_metrics import THRESHOLD
from fbua_jax.jobs import detection, predictions
from fbua_jax.jobs.outputs import Results
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import on_test_split
from fbua_jax.report.blocks import Report, Section
from fbua_jax.studies.options import ShipOptions
from fbua_jax.studies.ships.outcomes import Outcomes, Study
from fbua_jax.studies.ships.plan import Plan
from fbua_jax.studies.ships.sections import STUDIES, attacks, generalisation


def _chosen(options: ShipOptions) -> dict[str, Study]:
    return {name: study for name, study in STUDIES.items() if name in (options.study or STUDIES)}


def jobs(plan: Plan, options: ShipOptions) -> list[Job]:
    wanted = [t for study in _chosen(options).values() for s in study.series(plan) for t in s]
    return plan.engine.jobs([*map(on_test_split, plan.victims), *wanted])


def results(plan: Plan, options: ShipOptions) -> Results:
    """Read the finished jobs as a report, rows and files."""
    outcomes, studies, clean = Outcomes(plan), _chosen(options), [*map(on_test_split, plan.victims)]
    findings = {name: study.present(outcomes) for name, study in studies.items()}
    report = Report(
        "Attacks on a SAR ship detector",
        [
            *[detection.sentence(trial, plan.engine.rates(trial)) for trial in clean],
            *(attacks.verdicts(outcomes) if "attacks" in studies else []),
            *(generalisation.verdicts(outcomes) if "generalisation" in studies else []),
            _settings(plan, options.preset),
        ],
        _warnings(plan),
        attacks.headline(outcomes) if "attacks" in studies else [],
        [Section(name, studies[name].title, finding.blocks) for name, finding in findings.items()],
        [*plan.data.notes, plan.victims[0].computing],
    )
    rows = [] if "attacks" in studies else outcomes.rows("attacks", [clean])
    rows += [row for finding in findings.values() for row in finding.rows]
    files = {predictions.FILE: predictions.of_scenes(plan.engine)}
    return Results(report, rows, files | plan.engine.perturbation_files())


def _settings(plan: Plan, name: str) -> str:
    preset = plan.preset
    return (
        f"Preset {name}: scenes of {preset.size} px; NOE with {preset.rounds} rounds of "
        f"{preset.candidates} candidates; seeds {', '.join(map(str, preset.seeds))}. Precision, "
        f"recall and success count detections scoring {THRESHOLD} or more, at IoU 0.5."
    )


def _warnings(plan: Plan) -> list[str]:
    engine, read = plan.engine, list(plan.engine.read)
    simulated = (
        "The scenes are simulated: these figures say nothing about measured radar data. "
        "Pass --ssdd DIR for that."
    )
    undefended = [t for t in read if t == t.clean and not t.victim.defence]
    weak = {t.victim: detection.warning(t, engine.rates(t)) for t in reversed(undefended)}
    failed = [f"{t.title} failed: it never moved from its start." for t in read if engine.failed(t)]
    lines = [simulated * plan.data.simulated, *weak.values(), *failed]
    return [line for line in dict.fromkeys(lines) if line]
