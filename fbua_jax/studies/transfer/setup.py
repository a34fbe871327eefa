"""From options to the data, models and attacks of one run. Mistakes are caught here, early."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fbua_jax.attacks import Method
from fbua_jax.errors import InputError, require
from fbua_jax.jobs import arguments
from fbua_jax.jobs.datasets import Data, open_chips, other_world, simulated_world
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.opening import on_data, open_model
from fbua_jax.jobs.options import NO_CARE, Care
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import SUBSTITUTE_SEED, VICTIM_SEED, trained_classifier
from fbua_jax.presets import PRESETS, Preset
from fbua_jax.settings import sides
from fbua_jax.studies.options import TransferOptions
from fbua_jax.studies.transfer.plan import Plan


def prepare(options: TransferOptions) -> Plan:
    """Open what the options name, and put the user's choices in place of the preset's."""
    eps, preset = arguments.budgets(options.eps), PRESETS[options.preset]
    methods = {
        name: replace(method, crafting=replace(preset.crafting_of(name), steps=options.steps))
        for name, method in arguments.methods(options.attack, preset.attacks).items()
    }
    preset = replace(
        preset,
        seeds=arguments.seeds(options.seeds) or preset.seeds,
        sweep_seeds=None if options.seeds else preset.sweep_seeds,
        budgets=arguments.sweep(options.budgets, preset.budgets, eps[0]),
        crafting=replace(preset.crafting, steps=options.steps),
    )
    store = Store(options.store or options.out / "store")
    spec = other_world(options.substitute_data) if options.mstar is None else options.mstar
    data = open_chips(spec, options, store)
    validation = options.validation and simulated_world(options.substitute_data) is None
    theirs = replace(options, classes=(), condition="standard", validation=validation)
    substitute_data = open_chips(options.substitute_data, theirs, store, data.preprocessing)
    shape = data.preprocessing.shape
    shapes = shape, (*sides(preset.size or data.preprocessing.size), shape[2])
    files = arguments.files(options.perturbation, eps, options.norm, shapes)
    arguments.require_distinct("attacks", [*methods, *[file.name for file in files]])

    def opened(names: Sequence[str], data: Data, seed: int, care: Care) -> tuple[OpenModel, ...]:
        def train(name: str, data: Data) -> OpenModel:
            recipe = preset.recipe_of(name, data.simulated, options.epochs)
            return trained_classifier(name, data, preset, recipe, options, seed, store, care)

        found = [open_model(n, on_data(n, data), options, train) for n in dict.fromkeys(names)]
        arguments.require_distinct("models", [model.name for model in found])
        for model in found:
            require(
                model.knows_labels,
                f"{model.name} has other classes than the simulated chips. Name its data: --mstar "
                "for a victim, --substitute-data for a substitute.",
            )
            model.labels_in(data.classes)  # refuses classes that it lacks
        return tuple(replace(model, attacked_enlarged=bool(preset.size)) for model in found)

    substitutes = opened(
        options.substitutes or preset.substitutes, substitute_data, SUBSTITUTE_SEED, NO_CARE
    )
    return Plan(
        replace(preset, focus=_focus(preset, methods, [model.name for model in substitutes])),
        Engine(store),
        options.norm,
        eps,
        methods,
        files,
        opened(options.victims or preset.victims, data, VICTIM_SEED, options),
        substitutes,
        _pinned(options.subset, data) if options.subset else None,
    )


def _focus(
    preset: Preset, methods: dict[str, Method], substitutes: list[str]
) -> tuple[tuple[str, str], ...]:
    """The preset's pairs, as far as this run has them, and the user's universal attacks."""
    universal = [name for name, method in methods.items() if method.is_crafted]
    pairs = [
        (attack, substitute if substitute in substitutes else substitutes[0])
        for attack, substitute in preset.focus
        if attack in universal
    ]
    pairs += [(attack, substitutes[0]) for attack in universal if methods[attack].plugin]
    return tuple(pairs or [(attack, substitutes[0]) for attack in universal[:1]])


def _pinned(file: Path, data: Data) -> tuple[str, ...]:
    try:
        lines = file.read_text("utf-8-sig").replace("\\", "/").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"--subset {file} is not UTF-8 text. Save it as UTF-8.") from error
    ids = tuple(sorted({line.strip() for line in lines} - {""}))
    require(ids, f"--subset {file} names no chips.")
    unknown = sorted(set(ids) - set(data.test.load().ids))
    require(
        not unknown, f"--subset {file} names chips not in the test split, such as {unknown[:3]}."
    )
    return ids
