"""Harden a detector that we cannot train: write attacked scenes for its own trainer to read."""

import json
from dataclasses import replace

from fbua_jax.auditing import record
from fbua_jax.auditing.gate import Gate
from fbua_jax.auditing.options import HardenOptions
from fbua_jax.auditing.plan import sample_of
from fbua_jax.auditing.scene_attacks import defending_attack, scene_attack
from fbua_jax.auditing.sentences import within
from fbua_jax.core.threat import Threat
from fbua_jax.data.dataset import Layout
from fbua_jax.data.detection.writing import encode_scenes
from fbua_jax.data.encoding import file_stem
from fbua_jax.errors import require
from fbua_jax.jobs import arguments
from fbua_jax.jobs.detection import kept_scenes
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.outputs import Results
from fbua_jax.jobs.trials import Trial
from fbua_jax.report.blocks import Report

FOLDER = "data/"


def training_set(model: OpenModel, options: HardenOptions, engine: Engine, command: str) -> Results:
    """The training scenes with an attacked copy of each, and the held-out scenes as they are."""
    require(
        not (options.floors or options.only or options.attack or options.save_images)
        and options.fail_above is options.epochs is options.batch is options.rate is None,
        f"We do not train {model.name}, so nothing is audited and no gate can be judged. Give only "
        "--defence, --eps, --norm and --limit; then audit what your trainer makes.",
    )
    data, threat = model.data, Threat(arguments.budgets(options.eps)[0], options.norm)
    split = sample_of(data.train, options.limit, options.seed)
    attack = defending_attack(options.defence or ("noe" if model.no_gradient else "pgd"))
    trial = Trial((model,), split, scene_attack(attack, options), threat, options.seed)
    engine.run([trial])
    require(not engine.failed(trial), f"{trial.attack} found no slope to follow in {model.name}.")
    clean, suffix = split.load(), file_stem(trial.attack)
    pairs = zip(clean.items, kept_scenes(trial, engine.arrays(trial)).items, strict=True)
    copies = [replace(s, id=f"{file_stem(s.id)}-{suffix}.png", image=x.image) for s, x in pairs]
    held_out = zip(("val", "test"), filter(None, [data.validation, data.test]), strict=False)
    splits = {"train": clean.joined(replace(clean, items=tuple(copies)))}
    splits |= {name: each.load() for name, each in held_out}
    layout = data.layout or Layout()
    encoded = encode_scenes(splits, layout, data.preprocessing.scale, jpg=True)
    files: dict[str, bytes | str] = {FOLDER + path: content for path, content in encoded}
    before, after = (engine.rates(each)["ap50", ""].value for each in (trial.clean, trial))
    lines = [
        f"We do not train {model.name}, so {FOLDER} holds a training set for its own trainer, with "
        f"{layout.format} labels: {len(clean):,} scenes, and a copy of each attacked by "
        f"{trial.attack} {within(threat)}. The held-out scenes are clean.",
        f"On those scenes its AP50 is {before:.1%}, and on their copies {after:.1%}.",
        "Next, train on it and audit the result. Fixed copies teach less than attacks made afresh "
        "at each step, so do not count on a gain until the audit shows one.",
    ]
    summary = record.summary([], options, Gate(None, []), [], command)
    files[record.FILE] = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
    report = Report(
        f"Training set for {model.name}", lines, [], [], [], [*data.notes, *model.notes]
    )
    rows = [row for each in (trial.clean, trial) for row in engine.rows("harden", each)]
    return Results(report, rows, files, (FOLDER,))
