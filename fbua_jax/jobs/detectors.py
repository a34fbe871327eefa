"""The preset of a detector's training, with the user's choices in place of its own."""

from dataclasses import replace

from fbua_jax.errors import require
from fbua_jax.jobs.datasets import Data, simulated_world
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import SceneOptions
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import normalised, trained
from fbua_jax.presets import PresetName, ShipPreset, ship_preset
from fbua_jax.settings import check_scene_size, given


def detector_preset(
    name: PresetName, spec: str, options: SceneOptions, epochs: int | None
) -> ShipPreset:
    preset = ship_preset(name, simulated=simulated_world(spec) is not None)
    require(not options.size[1:], "For a detector, --size is one number: the scenes' longer side.")
    require(options.width is None or 0 < options.width <= 2, "--width must be above 0, up to 2.")
    size = check_scene_size((*options.size, preset.size)[0])
    preset = replace(preset, size=size, **given(width=options.width))
    if epochs is None:
        return preset
    recipe = replace(preset.recipe, epochs=epochs)
    return replace(preset, recipe=recipe, fold_epochs=min(preset.fold_epochs, epochs))


def trained_detector(
    name: str, data: Data, preset: ShipPreset, options: SceneOptions, seed: int, store: Store
) -> OpenModel:
    width = {"width": preset.width} if name == "yolov3" else {}
    return trained(name, data, preset.recipe, seed, store, None, normalised(data, options), **width)
