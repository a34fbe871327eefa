"""Substitutes and perturbations that need nothing of the user's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fbua_jax import attacks
from fbua_jax.core.cache import cache_folder
from fbua_jax.core.devices import chosen_precision
from fbua_jax.core.threat import Threat
from fbua_jax.jobs.crafting import crafting_job
from fbua_jax.jobs.datasets import Data, open_chips
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.jobs.store import Job, Store
from fbua_jax.jobs.training import trained
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Precision

_FURTHER_WORLDS = "sim:2", "sim:3"  # world 1 is where the transfer study simulates its victims


def shared_store() -> Store | None:
    """The store in the user's cache folder, if that can be written."""
    folder = cache_folder("store")
    return Store(folder) if folder else None


def substitutes(data: Data, store: Store, precision: Precision | None = None) -> list[OpenModel]:
    """Plan an AConvNet trained on the data. Simulated data gets two more, from other worlds."""
    worlds = [name for name in _FURTHER_WORLDS if data.simulated and name != data.name]
    others = [open_chips(name, ChipOptions(), store, data.preprocessing) for name in worlds]
    recipe = PRESETS["quick"].recipe_of("aconvnet", data.simulated)
    recipe = replace(recipe, precision=chosen_precision(precision))
    return [trained("aconvnet", d, recipe, seed, store) for seed, d in enumerate([data, *others])]


def black_box_jobs(
    threats: Iterable[Threat],
    seeds: Sequence[int],
    store: Store,
    precision: Precision | None = None,
) -> dict[Threat, list[Job]]:
    """Plan what `fbua craft` makes when given no model or data, for each budget and seed."""
    method = replace(attacks.find("smooth_uap"), crafting=PRESETS["cpu"].crafting_of("smooth_uap"))
    models = substitutes(open_chips("sim", ChipOptions(), store), store, precision)
    return {t: [crafting_job(method, models, t, seed) for seed in seeds] for t in threats}
