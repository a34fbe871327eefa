"""The job that crafts a perturbation."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fbua_jax import attacks, evaluate, perturbations
from fbua_jax.attacks.crafting import Crafted, count_steps, craft, craft_on_scenes
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Progress
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.jobs.store import Job, Store
from fbua_jax.perturbations import Perturbation
from fbua_jax.settings import Crafting, show_eps
from fbua_jax.studies.aim import Aim
from fbua_jax.studies.choices import file_name
from fbua_jax.studies.sources import Source
from fbua_jax.studies.subjects import Subject

_FILE = "uap.npz"
# Forward passes that one chip costs in one step, for estimates of time.
_PASSES = {"deepfool_uap": 60, "fff": 0.3, "gd_uap": 0.3}
_GRADIENT_PASSES = 3


def crafting_job(
    aim: Aim,
    team: Sequence[Subject],
    source: Source,
    threat: Threat,
    crafting: Crafting,
    seed: int,
    side: int,
) -> Job:
    """Craft on the training images of `source`. Nothing else is read."""
    classes, names = team[0].classes, [subject.name for subject in team]
    require(
        all(subject.classes == classes for subject in team),
        f"Models crafted on together need the same classes in the same order: {', '.join(names)}.",
    )
    detects = team[0].network.detects
    attack = aim.build(threat, classes, detects)
    meta = {
        "eps": threat.eps,
        "norm": threat.norm,
        **asdict(aim),
        "substitutes": names,
        "data": source.name,
        "seed": seed,
        "preprocessing": asdict(team[0].network.preprocessing),
    }

    def make(folder: Path, progress: Progress) -> None:
        model = tuple(subject.model for subject in team) if team[1:] else team[0].model
        if detects:
            scenes = source.train.load().relabelled(classes)
            made = craft_on_scenes(attack, model, scenes, threat, crafting, seed, progress)
        else:
            chips = labelled_for(team[0], source, source.train.load())
            made = craft(attack, model, chips, threat, crafting, seed, side, progress)
        keep(made, meta, folder)

    settings = {
        "meta": meta,
        "crafting": crafting,
        "side": side,
        "data": source.train.digest,
        "version": attack_version(aim.attack, threat, team[0], side),
    }
    chips = min(crafting.chips or source.train.size, source.train.size)
    seen = count_steps(attack, crafting, chips) * crafting.batch
    passes = seen * _PASSES.get(aim.attack, _GRADIENT_PASSES) + 2 * chips
    return Job(
        "craft",
        f"{aim.attack} on {', '.join(names)}, {show_eps(threat.eps)}, seed {seed}",
        settings,
        make,
        (*[subject.job for subject in team], *source.train.needs),
        {subject.network: passes for subject in team},
        solitary=attack.replicated,
    )


def keep(made: Crafted, meta: dict, folder: Path) -> None:
    """Fill a crafting job's folder. `crafted` reads it back."""
    outcome = {
        "steps": made.steps,
        "moved": made.moved,
        "warning": made.warning,
        "fooled_in_crafting": made.fooled,
    }
    perturbations.save(Perturbation(made.delta, meta | outcome), folder / _FILE)


def crafted(job: Job, store: Store) -> Perturbation:
    return perturbations.load(store.run(job) / _FILE)


def as_files(jobs: Iterable[Job], store: Store) -> dict[str, bytes]:
    """What a study puts under `perturbations/`."""
    files = {}
    for made in (crafted(job, store) for job in jobs):
        meta = made.meta
        parts = meta["attack"], *meta["substitutes"], meta["norm"], show_eps(meta["eps"])
        if meta["moved"]:
            name = file_name(*parts, f"seed{meta['seed']}")
            files[f"perturbations/{name}.npz"] = perturbations.encode(made)
    return files


def has_labels_for(subject: Subject, source: Source) -> bool:
    """A simulated chip has no true label for a model of other classes."""
    return not source.simulated or set(subject.classes) == set(source.classes)


def labelled_for(subject: Subject, source: Source, chips: Chips) -> Chips:
    """Cropped chips in a model's own labels. Where there are none, its answers stand in."""
    chips = chips.cropped(source.preprocessing.crop)
    if has_labels_for(subject, source):
        return chips.relabelled(subject.classes)
    (logits,) = evaluate.scores([evaluate.predictor(subject.model)], chips.images)
    return replace(chips, labels=np.argmax(logits, -1), classes=subject.classes)


@lru_cache(maxsize=64)
def attack_version(attack: str, threat: Threat, subject: Subject, side: int) -> str:
    if not is_plugin(attack):
        return f"{attacks.VERSION}{attacks.REVISIONS.get(attack, '')}"
    outline = subject.network.bind(subject.network.shapes(), subject.classes)
    return attacks.plugin_version(attack, threat, outline, side)
