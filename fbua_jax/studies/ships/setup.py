"""From options to the scenes, detectors and attacks of one run. Mistakes are caught here, early."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fbua_jax import attacks, models
from fbua_jax.attacks import Method
from fbua_jax.data.scenes import FOLDS
from fbua_jax.errors import require, require_known
from fbua_jax.jobs import arguments
from fbua_jax.jobs.datasets import Data, open_scenes, other_world
from fbua_jax.jobs.detectors import detector_preset, trained_detector
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.opening import on_data, open_model
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import SUBSTITUTE_SEED, VICTIM_SEED
from fbua_jax.presets import ShipPreset
from fbua_jax.settings import given, sides
from fbua_jax.studies.options import ShipOptions
from fbua_jax.studies.ships.plan import Plan

_DF_UAP_RATE = 1 / 8  # of the budget


def prepare(options: ShipOptions) -> Plan:
    """Open what the options name, and put the user's choices in place of the preset's."""
    eps, store = arguments.budgets(options.eps), Store(options.store or options.out / "store")
    spec = other_world(options.substitute_data) if options.ssdd is None else options.ssdd
    named = *options.victims, *options.substitutes
    sizes = [
        models.read_card(n).size for n in named if n not in models.BUILT_IN and Path(n).is_dir()
    ]
    for size in sizes:
        options = replace(options, size=options.size or sides(size)[:1])
        require(
            options.size == (size,),
            f"A saved detector was trained with --size {size}, not {options.size[0]}.",
        )
    preset = detector_preset(options.preset, spec, options, options.epochs)
    chosen = arguments.methods(options.attack, preset.attacks)
    preset = replace(
        preset,
        attacks=tuple(chosen),
        seeds=arguments.seeds(options.seeds) or preset.seeds,
        budgets=arguments.sweep(options.budgets, preset.budgets, eps[0]),
        crafting=replace(preset.crafting, **given(steps=options.steps)),
        **given(folds=options.folds, rounds=options.rounds, candidates=options.candidates),
    )
    require(1 <= preset.folds <= FOLDS, f"--folds must be 1 to {FOLDS}; got {preset.folds}.")
    files = arguments.files(options.perturbation, eps, "l2", [(preset.size, preset.size, 1)])
    arguments.require_distinct("attacks", [*chosen, *[file.name for file in files]])
    methods = _methods(chosen, preset) | {file.name: file for file in files}

    def opened(names: Sequence[str], data: Data, seed: int) -> tuple[OpenModel, ...]:
        def train(name: str, data: Data) -> OpenModel:
            return trained_detector(name, data, preset, options, seed, store)

        found = [
            open_model(n, on_data(n, data), options, train, True) for n in dict.fromkeys(names)
        ]
        arguments.require_distinct("models", [model.name for model in found])
        for model in found:
            data.test.load().relabelled(model.classes)  # refuses classes that it lacks
        return tuple(found)

    victims = opened(options.victims or ["yolov3"], open_scenes(spec, preset, options), VICTIM_SEED)
    substitutes: tuple[OpenModel, ...] = ()
    if options.substitutes:
        theirs = replace(options, classes=(), validation=False)
        data = open_scenes(options.substitute_data, preset, theirs)
        substitutes = opened(options.substitutes, data, SUBSTITUTE_SEED)
    return Plan(preset, Engine(store), eps, methods, files, victims, substitutes, options.backbone)


def _methods(chosen: dict[str, Method], preset: ShipPreset) -> dict[str, Method]:
    """Every attack that works on a detector, with the preset's settings."""
    methods = {name: m for name, m in (attacks.ATTACKS | chosen).items() if m.detectors}
    for name in chosen:
        require_known("attack for a detector", name, methods)
    attacks.noe(preset.rounds, preset.candidates)  # refuses bad numbers
    noe = methods["noe"].with_options(rounds=preset.rounds, candidates=preset.candidates)
    methods["noe"] = replace(noe, passes=preset.rounds * preset.candidates)
    methods["df_uap"] = methods["df_uap"].with_options(rate=_DF_UAP_RATE)
    return {
        n: replace(m, crafting=preset.crafting) if m.is_crafted else m for n, m in methods.items()
    }
