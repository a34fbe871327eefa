"""Substitutes and perturbations that need nothing of the user's."""

import platformdirs

from fbua_jax.core.threat import Threat
from fbua_jax.jobs.store import Job, Store
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Preprocessing
from fbua_jax.studies import subjects
from fbua_jax.studies.aim import Aim
from fbua_jax.studies.crafting import crafting_job
from fbua_jax.studies.sources import Source, open_source
from fbua_jax.studies.subjects import Subject

_FURTHER_WORLDS = "sim:2", "sim:3"  # world 1 is where the transfer study simulates its victims


def users_store() -> Store:
    return Store(platformdirs.user_cache_path("fbua-jax") / "store")


def substitutes(source: Source, store: Store) -> list[Subject]:
    """An AConvNet trained on the data. Simulated data gets two more, from other worlds."""
    worlds = [name for name in _FURTHER_WORLDS if source.simulated and name != source.name]
    sources = [source, *[open_source(name, source.preprocessing, store) for name in worlds]]
    recipe = PRESETS["quick"].recipe_of("aconvnet", source.simulated)
    crop = source.preprocessing.crop
    return [
        subjects.trained("aconvnet", own, recipe, crop, seed, store)
        for seed, own in enumerate(sources)
    ]


def black_box_job(threat: Threat, seed: int, store: Store) -> Job:
    """What `fbua craft` makes when given no model or data."""
    source, aim = open_source("sim", Preprocessing(), store), Aim("smooth_uap")
    how = threat, PRESETS["cpu"].crafting_of(aim.attack), seed, source.preprocessing.crop
    return crafting_job(aim, substitutes(source, store), source, *how)
