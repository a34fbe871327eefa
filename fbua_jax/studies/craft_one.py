"""`fbua craft`: one perturbation, in a file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fbua_jax import evaluate, perturbations
from fbua_jax.core.threat import Threat
from fbua_jax.errors import require
from fbua_jax.jobs.outputs import require_replaceable
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Store
from fbua_jax.options import CraftOptions
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Preprocessing, check_seed, given, parse_eps
from fbua_jax.studies import subjects
from fbua_jax.studies.aim import Aim
from fbua_jax.studies.black_box import substitutes, users_store
from fbua_jax.studies.crafting import crafted, crafting_job, has_labels_for, labelled_for
from fbua_jax.studies.sources import Source, open_source
from fbua_jax.studies.subjects import Subject


def run(options: CraftOptions, side_by_side: bool = False) -> None:
    threat, aim = Threat(parse_eps(options.eps), options.norm), _aim(options)
    crafting = replace(PRESETS["cpu"].crafting_of(aim.attack), steps=options.steps)
    _check_out(options.out)
    store = Store(options.store) if options.store else users_store()
    team = [subjects.saved(folder, options.allow, store) for folder in options.model]
    usual = team[0].network.preprocessing if team else Preprocessing()
    preprocessing = replace(usual, **given(crop=options.crop, scale=options.scale))
    for subject in team:
        subjects.require_same_pixels(subject, preprocessing)
    source = open_source(options.data, preprocessing, store, options.classes)
    team = team or substitutes(source, store)
    seed = check_seed(options.seed)
    job = crafting_job(aim, team, source, threat, crafting, seed, preprocessing.crop)
    run_jobs([job, *source.test.needs], store, side_by_side)
    made = crafted(job, store)
    require(made.meta["moved"], f"{aim.attack} {made.meta['warning']}. Nothing was written.")
    perturbations.save(made, options.out)
    lines = [*source.notes, made.meta["warning"] and f"{aim.attack} {made.meta['warning']}."]
    lines += [line for subject in team for line in _held_out(subject, source, aim, made.delta)]
    print(*filter(None, lines), f"Perturbation: {options.out}", sep="\n")


def _aim(options: CraftOptions) -> Aim:
    if not options.move and options.target is None:
        return Aim(options.attack or "smooth_uap")
    require(not options.attack, "--target and --move choose their own objective; drop --attack.")
    return Aim("discriminative" if options.move else "targeted", options.target, options.move)


def _check_out(out: Path) -> None:
    require(out.suffix == ".npz", f"--out must be an .npz file, such as uap.npz; got {out}.")
    require_replaceable(out, out.exists() and "format" in perturbations.load(out).meta)


def _held_out(subject: Subject, source: Source, aim: Aim, delta: np.ndarray) -> list[str | None]:
    """White-box rates on the held-out chips that the model gets right."""
    chips = labelled_for(subject, source, source.test.load())
    clean, attacked = (
        evaluate.scores([subject.predictor], chips.images, change)[0].argmax(-1)
        for change in (None, evaluate.adding(delta))
    )
    right = clean == chips.labels
    rates = aim.rates(chips.labels[right], attacked[right], chips.classes)
    lines: list[str | None] = [
        f"{subject.name} from {subject.trained_on}, white-box {', '.join(filter(None, what))}: "
        f"{rate.value:.1%} of {rate.n:,} held-out chips of {source.name}."
        for what, rate in rates.items()
        if rate
    ]
    if not has_labels_for(subject, source):
        lines.append(
            f"{subject.name} has other classes than the simulated chips, so its own clean answers "
            "were the labels. Pass --data to craft on its own data."
        )
    return [*lines, subjects.accuracy_warning(subject.name, right.mean(), len(chips.classes))]
