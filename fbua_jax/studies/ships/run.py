"""Run the chosen ship studies and write what they found."""

import json

import numpy as np

from fbua_jax.core.files import npz
from fbua_jax.evaluate.detection_metrics import THRESHOLD
from fbua_jax.jobs import dry_run, outputs
from fbua_jax.options import ShipOptions
from fbua_jax.report.blocks import Report, Section
from fbua_jax.report.results import CLEAN
from fbua_jax.studies.crafting import as_files
from fbua_jax.studies.ships import trials
from fbua_jax.studies.ships.outcomes import Outcomes
from fbua_jax.studies.ships.plan import Plan
from fbua_jax.studies.ships.sections import STUDIES, attacks, generalisation
from fbua_jax.studies.ships.setup import prepare
from fbua_jax.studies.ships.trials import Trial


def run(options: ShipOptions, side_by_side: bool = False) -> None:
    outputs.check_free(options.out, outputs.STUDY_FILES)
    plan = Plan(prepare(options))
    studies = {name: STUDIES[name] for name in STUDIES if name in (options.study or STUDIES)}
    clean = [Trial(victim, plan.test) for victim in plan.setup.victims]
    wanted = [trial for study in studies.values() for s in study.series(plan) for trial in s]
    jobs = [plan.score_job(own) for trial in clean + wanted for own in (trial.clean, trial)]
    if not dry_run.run_or_list(jobs, plan.setup.store, options.dry_run, side_by_side):
        return
    outcomes = Outcomes(plan)
    findings = {name: study.present(outcomes) for name, study in studies.items()}
    report = Report(
        "Attacks on a SAR ship detector",
        [
            *[trials.sentence(trial, outcomes.figures(trial)) for trial in clean],
            *(attacks.verdicts(outcomes) if "attacks" in studies else []),
            *(generalisation.verdicts(outcomes) if "generalisation" in studies else []),
            _settings(plan, options.preset),
        ],
        _warnings(outcomes),
        attacks.headline(outcomes) if "attacks" in studies else [],
        [Section(name, studies[name].title, finding.blocks) for name, finding in findings.items()],
        plan.setup.data.notes,
    )
    rows = [] if "attacks" in studies else outcomes.rows("attacks", [clean])
    rows += [row for finding in findings.values() for row in finding.rows]
    files = {"predictions.npz": _predictions(outcomes)}
    files |= as_files(plan.crafts.values(), plan.setup.store)
    outputs.publish_report(options.out, report, rows, files)


def _settings(plan: Plan, name: str) -> str:
    preset = plan.setup.preset
    return (
        f"Preset {name}: scenes of {preset.size} px; NOE with {preset.rounds} rounds of "
        f"{preset.candidates} candidates; seeds {', '.join(map(str, preset.seeds))}. Precision, "
        f"recall and success count detections scoring {THRESHOLD} or more, at IoU 0.5."
    )


def _warnings(outcomes: Outcomes) -> list[str]:
    simulated = (
        "The scenes are simulated: these figures say nothing about measured radar data. "
        "Pass --ssdd DIR for that."
    )
    undefended = [t for t in outcomes.read if t.attack == CLEAN and not t.victim.defence]
    weak = {t.victim: trials.warning(t, outcomes.figures(t)) for t in reversed(undefended)}
    failed = [
        f"{t.title} failed: it never moved from its start."
        for t in outcomes.read
        if outcomes.failed(t)
    ]
    lines = [simulated * outcomes.plan.setup.data.simulated, *weak.values(), *failed]
    return [line for line in dict.fromkeys(lines) if line]


def _predictions(outcomes: Outcomes) -> bytes:
    """Every detection of every trial, so that any figure can be recomputed."""
    grounds = dict.fromkeys(trial.ground for trial in outcomes.read)
    ids = {
        own: row for row, own in enumerate(dict.fromkeys(i for g in grounds for i in g.scenes.ids))
    }
    described, places, detections = [], [], []
    for number, (trial, arrays) in enumerate(outcomes.read.items()):
        rows = np.array([ids[own] for own in trial.ground.scenes.ids])
        described.append(
            json.dumps(trial.labels | {"classes": trial.victim.classes, "scenes": rows.tolist()})
        )
        scene, rank = np.nonzero(arrays["detections"][..., 5])
        places.append(np.c_[np.full(len(scene), number), rows[scene]])
        detections.append(arrays["detections"][scene, rank])
    return npz(
        ids=list(ids),
        trials=described,
        places=np.concatenate(places).astype(np.int32),
        detections=np.concatenate(detections),
    )
