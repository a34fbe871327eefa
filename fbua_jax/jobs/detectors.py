"""How a detector is trained: a preset, with the user's choices in place of its own."""

from dataclasses import replace
from pathlib import Path

from fbua_jax import presets
from fbua_jax.core.devices import chosen_precision
from fbua_jax.errors import require
from fbua_jax.jobs.datasets import Data, simulated_world
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import SceneOptions
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import normalised, trained
from fbua_jax.models.backbone import backbone_file
from fbua_jax.presets import BACKBONE, DETECTOR, PresetName, ShipPreset
from fbua_jax.settings import check_scene_size, given


def detector_preset(
    name: PresetName,
    spec: str,
    options: SceneOptions,
    epochs: int | None,
    architecture: str = "yolov3",
) -> ShipPreset:
    """The default detector has a size and a recipe of its own; all others have YOLOv3's."""
    preset = presets.ship_preset(name, simulated=simulated_world(spec) is not None)
    if architecture == DETECTOR:
        preset = replace(preset, size=presets.DETECTOR_SIZE, recipe=presets.DETECTOR_RECIPES[name])
    require(not options.size[1:], "For a detector, --size is one number: the scenes' longer side.")
    require(options.width is None or 0 < options.width <= 2, "--width must be above 0, up to 2.")
    size = check_scene_size((*options.size, preset.size)[0])
    preset = replace(preset, size=size, **given(width=options.width))
    if epochs is None:
        return preset
    recipe = replace(preset.recipe, epochs=epochs)
    return replace(preset, recipe=recipe, fold_epochs=min(preset.fold_epochs, epochs))


def backbone_of(architecture: str, asked: str | None) -> Path | None:
    """The file of first weights that `--backbone` means, if the architecture takes any."""
    if architecture != DETECTOR or asked == "none":
        return None
    return backbone_file(BACKBONE if asked is None else asked)


def trained_detector(
    name: str, data: Data, preset: ShipPreset, options: SceneOptions, seed: int, store: Store
) -> OpenModel:
    """Plan the training of a detector."""
    widths = {"yolov3": preset.width, DETECTOR: options.width or 1.0}
    require(
        name != DETECTOR or widths[name] <= 1 or options.backbone == "none",
        f"A --width above 1 is wider than {DETECTOR}'s backbone. Add --backbone none.",
    )
    backbone = backbone_of(name, options.backbone)
    return trained(
        name,
        data,
        replace(preset.recipe, precision=chosen_precision(options.precision)),
        seed,
        store,
        preprocessing=normalised(data, options),
        backbone=backbone,
        **given(width=widths.get(name), fixed_stem=backbone and True),
    )
