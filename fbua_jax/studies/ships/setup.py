"""From options to the scenes, detectors and attacks of one run. Mistakes are caught here, early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fbua_jax import attacks, data
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.data import Dataset, Scene, Scenes
from fbua_jax.data.scenes import FOLDS, hold_out_scenes
from fbua_jax.errors import require, require_known
from fbua_jax.jobs.store import Store
from fbua_jax.options import Detecting, ShipOptions
from fbua_jax.perturbations import Perturbation
from fbua_jax.presets import PresetName, ShipPreset, ship_preset
from fbua_jax.settings import Preprocessing, check_scene_size, given
from fbua_jax.simulate.sea import sea_scene
from fbua_jax.studies import choices, subjects
from fbua_jax.studies.sources import (
    Source,
    in_memory,
    is_users_function,
    plugin_dataset,
    simulated_world,
    two_splits,
)
from fbua_jax.studies.subjects import Subject

_SUBSTITUTE_SEED, VICTIM_SEED = 0, 1


@dataclass(frozen=True)
class Setup:
    preset: ShipPreset  # with the user's choices in place of its own
    store: Store
    eps: tuple[float, ...]
    data: Source[Scenes]
    victims: list[Subject]  # the first is swept, defended and trained on folds
    substitutes: list[Subject]
    substitute_data: Source[Scenes] | None
    files: dict[str, Perturbation]


def chosen_preset(name: PresetName, spec: str, options: Detecting) -> ShipPreset:
    preset = ship_preset(name, simulated=simulated_world(spec) is not None)
    require(
        options.preprocessing.crop == Preprocessing().crop,
        "--crop applies to chips. Scenes are rescaled, to --size.",
    )
    require(options.width is None or 0 < options.width <= 2, "--width must be above 0, up to 2.")
    preset = replace(preset, **given(size=options.size, width=options.width))
    check_scene_size(preset.size)
    if options.epochs is None:
        return preset
    recipe = replace(preset.recipe, epochs=options.epochs)
    return replace(preset, recipe=recipe, fold_epochs=min(preset.fold_epochs, options.epochs))


def open_scenes(
    spec: str, preset: ShipPreset, options: Detecting, own: bool = True
) -> Source[Scenes]:
    """`--classes` and `--validation` apply to the run's `own` data, not a substitute's."""
    require(spec, "The data's path is empty. Is a shell variable unset?")
    preprocessing = replace(options.preprocessing, crop=preset.size)
    world, classes = simulated_world(spec), (own and options.classes) or None
    if world is not None:
        require(not classes, "--classes applies to folders; simulated scenes hold only ships.")
        dataset = _simulated(world, preset)
    elif is_users_function(spec):
        dataset = plugin_dataset(spec, Scenes)
        splits = {
            name: Scenes(tuple(scene.fitted(preset.size) for scene in s.items), s.classes)
            for name, s in dataset.splits.items()
        }
        dataset = replace(dataset, splits=splits)
    else:
        scale = preprocessing.scale
        dataset = data.read_scenes(spec, size=preset.size, scale=scale, classes=classes)
    train, test, notes = two_splits(dataset, own and options.validation, hold_out_scenes)
    require(len(test.boxes), f"The held-out images of '{dataset.name}' hold no boxes to score.")
    parts = in_memory(train), in_memory(test)
    return Source(dataset.name, dataset.classes, preprocessing, *parts, world is not None, notes)


def _simulated(world: int, preset: ShipPreset) -> Dataset[Scenes]:
    def scene(split: str, number: int) -> Scene:
        rng = np.random.default_rng([world, split == "test", number])
        image, boxes = sea_scene(rng, preset.size)
        labelled = np.c_[boxes, np.zeros(len(boxes))]
        return Scene(f"{split}/{number:04}", image / np.float32(255), labelled)

    splits = {
        split: Scenes(tuple(scene(split, number) for number in range(count)), ("ship",))
        for split, count in zip(("train", "test"), preset.simulated, strict=True)
    }
    return Dataset(f"sim:{world}", ("ship",), splits)


def module_options(name: str, preset: ShipPreset) -> dict[str, Any]:
    return {"width": preset.width} if name == "yolov3" else {}


def prepare(options: ShipOptions) -> Setup:
    eps, store = choices.budgets(options.eps), Store(options.store or options.out / "store")
    other_world = f"sim:{0 if simulated_world(options.substitute_data) == 1 else 1}"
    spec = other_world if options.ssdd is None else options.ssdd
    saved = {
        name: subjects.saved(name, options.allow, store, detector=True)
        for name in (*options.victims, *options.substitutes)
        if subjects.is_folder(name)
    }
    if saved and options.size is None:
        options = replace(options, size=next(iter(saved.values())).network.size)
    preset = _with_choices(chosen_preset(options.preset, spec, options), options, eps[0])
    files = choices.files(options.perturbation, eps, "l2", preset.size)
    choices.require_distinct("attacks", [*preset.attacks, *files])

    def cast(names: Sequence[str], source: Source[Scenes], seed: int) -> list[Subject]:
        def subject(name: str) -> Subject:
            if name not in saved:
                how = preset.recipe, preset.size, seed, store
                return subjects.trained(name, source, *how, **module_options(name, preset))
            subjects.require_same_pixels(saved[name], source.preprocessing)
            source.test.load().relabelled(saved[name].classes)  # refuses classes that it lacks
            return saved[name]

        found = [subject(name) for name in dict.fromkeys(names)]
        choices.require_distinct("models", [subject.name for subject in found])
        return found

    source = open_scenes(spec, preset, options)
    victims, substitutes, theirs = (
        cast(options.victims or ["yolov3"], source, VICTIM_SEED),
        [],
        None,
    )
    if options.substitutes:
        theirs = open_scenes(options.substitute_data, preset, options, own=False)
        substitutes = cast(options.substitutes, theirs, _SUBSTITUTE_SEED)
    return Setup(preset, store, eps, source, victims, substitutes, theirs, files)


def _with_choices(preset: ShipPreset, options: ShipOptions, eps: float) -> ShipPreset:
    names = choices.attack_names(options.attack, preset.attacks)
    for name in names:
        if not is_plugin(name):
            require_known("attack", name, preset.attacks)
        elif not attacks.is_per_image(name):
            attacks.named(name, Threat(eps))
    preset = replace(
        preset,
        attacks=names,
        seeds=choices.seeds(options.seeds) or preset.seeds,
        budgets=choices.sweep(options.budgets, preset.budgets, eps),
        crafting=replace(preset.crafting, **given(steps=options.steps)),
        **given(folds=options.folds, rounds=options.rounds, candidates=options.candidates),
    )
    require(1 <= preset.folds <= FOLDS, f"--folds must be 1 to {FOLDS}; got {preset.folds}.")
    attacks.noe(preset.rounds, preset.candidates)
    return preset
