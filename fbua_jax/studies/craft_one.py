"""`fbua craft`: one perturbation, in a file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import platformdirs

from fbua_jax import evaluate, metrics, perturbations
from fbua_jax.data.names import find_class
from fbua_jax.errors import require
from fbua_jax.options import CraftOptions
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Preprocessing, check_seed, parse_eps
from fbua_jax.store import Store
from fbua_jax.studies import subjects
from fbua_jax.studies.crafting import Aim, crafted, crafting_job, labelled_for
from fbua_jax.studies.runner import run_jobs
from fbua_jax.studies.sources import Source, open_source
from fbua_jax.studies.subjects import Subject
from fbua_jax.threat import Threat


def run(options: CraftOptions, side_by_side: bool = False) -> None:
    threat, aim = Threat(parse_eps(options.eps), options.norm), _aim(options)
    crafting = replace(PRESETS["cpu"].crafting_of(aim.attack), steps=options.steps)
    _check_out(options.out)
    store = Store(options.store or platformdirs.user_cache_path("fbua-jax") / "store")
    team = [subjects.saved(folder, options.allow, store) for folder in options.model]
    usual = team[0].network.preprocessing if team else Preprocessing()
    preprocessing = Preprocessing(
        usual.crop if options.crop is None else options.crop,
        usual.scale if options.scale is None else options.scale,
    )
    for subject in team:
        subjects.require_same_pixels(subject, preprocessing)
    source = open_source(options.data, preprocessing, store)
    if not team:
        recipe = PRESETS["quick"].recipe_of("aconvnet", source.simulated)
        team = [subjects.trained("aconvnet", source, recipe, preprocessing.crop, 0, store)]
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
    if out.exists():
        require(
            "format" in perturbations.load(out).meta,
            f"{out} was not written by fbua, and would be replaced. Choose another --out.",
        )


def _held_out(subject: Subject, source: Source, aim: Aim, delta: np.ndarray) -> list[str]:
    """White-box rates on the held-out chips that the model gets right."""
    chips = labelled_for(subject, source, source.test.load())
    clean, attacked = (
        evaluate.scores([subject.predictor], chips.images, change)[0].argmax(-1)
        for change in (None, evaluate.adding(delta))
    )
    labels, answers = chips.labels[clean == chips.labels], attacked[clean == chips.labels]
    move = np.isin(labels, [find_class(name, chips.classes) for name in aim.move or chips.classes])
    hits = {
        "fooled" + " among the classes to move" * bool(aim.move): (answers != labels)[move],
        "fooled among the classes to keep": (answers != labels)[~move],
    }
    if aim.target is not None:
        target = find_class(aim.target, chips.classes)
        hits[f"sent to {aim.target}"] = answers[move & (labels != target)] == target
    return [
        f"{subject.name}, white-box: {rate.value:.1%} of {rate.n:,} held-out chips {what}."
        for what, outcome in hits.items()
        if (rate := metrics.rate(outcome))
    ]
