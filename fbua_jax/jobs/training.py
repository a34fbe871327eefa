"""The job that trains a model, from the start or further."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax

from fbua_jax import models, train
from fbua_jax.attacks import Method
from fbua_jax.core.checkpoints import load_tree, save_tree
from fbua_jax.core.devices import chosen_precision
from fbua_jax.core.files import digest
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Model, Progress
from fbua_jax.errors import require
from fbua_jax.jobs.crafting import attack_settings
from fbua_jax.jobs.datasets import Data, Split
from fbua_jax.jobs.models import OpenModel, code_of, defence_of, require_kind
from fbua_jax.jobs.options import NO_CARE, Care, InputOptions
from fbua_jax.jobs.schedule import worth_sharing
from fbua_jax.jobs.store import SCRATCH, Job, Store
from fbua_jax.models.backbone import read_backbone, with_backbone
from fbua_jax.models.external.interface import External
from fbua_jax.presets import DETECTOR, Preset
from fbua_jax.settings import Hardening, Preprocessing, Recipe, SceneRecipe, Size, given

SUBSTITUTE_SEED, VICTIM_SEED = 0, 1  # so that the two never start from the same weights
_TRAINING_PASSES = 5  # a training step costs about so many forward passes of a frozen model
_BARE_WEIGHTS = "weights"  # of a model that no card can describe


def normalised(data: Data, options: InputOptions) -> Preprocessing:
    """Add `--mean` and `--std`, for a model of ours."""
    require(
        len(options.mean) <= 1 >= len(options.std),
        "A model trained here takes one --mean and one --std, for all its channels.",
    )
    return replace(data.preprocessing, mean=(*options.mean, 0.0)[0], std=(*options.std, 1.0)[0])


def trained(
    name: str,
    data: Data,
    recipe: Recipe,
    seed: int,
    store: Store,
    size: Size | None = None,
    preprocessing: Preprocessing | None = None,
    backbone: Path | None = None,
    **options: Any,
) -> OpenModel:
    """Plan the training of an architecture. `options` go to its module.

    Its weights start at random, but for those that the file `backbone` gives.
    """
    preprocessing, classes = preprocessing or data.preprocessing, len(data.classes)
    size = size or preprocessing.size
    network = models.build(name, classes, size, preprocessing, **options)
    require_kind(network, detector=isinstance(recipe, SceneRecipe))
    weights, origin = (
        backbone and read_backbone(backbone),
        given(backbone=backbone and digest(backbone)),
    )

    def start() -> Model:
        key = jax.random.key(seed)
        model = models.create(name, key, classes, size, preprocessing=preprocessing, **options)
        if not network.detects:
            return model
        boxes = data.train.load().boxes
        require(len(boxes), f"The training images of {data.name} hold no boxes.")
        if "anchors" not in model.variables:
            return with_backbone(model, weights) if weights else model
        return models.with_anchors(model, boxes[:, 2:4] - boxes[:, :2])

    settings = {
        "architecture": name,
        "code": code_of(network),
        "size": size,
        "preprocessing": preprocessing.saved(),
        "data": [data.name, data.train.digest],
        "recipe": recipe,
        "seed": seed,
        **origin,
        **options,
    }
    make = _training(start, data.train.load, recipe, seed, {"data": data.name, **origin})
    passes = {network: _TRAINING_PASSES * recipe.epochs * data.train.size}
    label = f"{name} on {data.name}"
    # Studies train many small models side by side. The default detector needs every core.
    job = Job(
        "train",
        label,
        settings,
        make,
        ("train",),
        data.train.needs,
        passes,
        one_device=name != DETECTOR,
        widest=_widest(recipe, size),
        calls_back=network.torch,
    )
    return OpenModel(
        name,
        data.classes,
        data,
        job,
        lambda: models.load(store.run(job), frozen=False, allow=[name]),
        network,
        trained_on=data.name,
        defence=defence_of(network, asdict(recipe)),
        enlarged=size,
        precision=recipe.precision,
    )


def trained_classifier(
    name: str,
    data: Data,
    preset: Preset,
    recipe: Recipe,
    options: InputOptions,
    seed: int,
    store: Store,
    care: Care = NO_CARE,
) -> OpenModel:
    """Plan the training of a classifier, at the size and normalisation that the user asks for."""
    size = options.enlarged or preset.size_of(name, data.preprocessing.size)
    precision = chosen_precision(options.precision)
    recipe = replace(recipe, brightness=care.brightness, noise=care.noise, precision=precision)
    chosen = given(standardise=care.standardise or None)
    return trained(name, data, recipe, seed, store, size, normalised(data, options), **chosen)


def trained_further(
    base: OpenModel,
    split: Split,
    recipe: Recipe,
    seed: int,
    store: Store,
    defence: str,
    hardening: Hardening | None = None,
    attack: Method | None = None,
) -> OpenModel:
    """Plan to go on training a model on `split`, under a defence or against an attack."""
    recipe = replace(recipe, precision=base.precision)
    card: dict[str, Any] = {"data": split.dataset, "defence": defence}
    settings = {"recipe": recipe, "seed": seed, "card": card, "data": split.digest}
    defended: dict[str, Any] = {}
    if hardening:
        threat = Threat(hardening.eps)
        card["eps"], defended["hardening"] = hardening.eps, hardening
        if hardening.defence == "smoothing":
            card["sigma"] = hardening.sigma
        if attack:
            settings["attack"] = attack_settings(attack, threat, base)
            defended["attack"] = attack.built(threat)

    def load() -> Model | External:
        folder = store.run(job)
        weights = models.read_card(folder).weights if has_card(base) else _BARE_WEIGHTS
        variables = jax.device_put(load_tree(folder / weights, base.unfrozen.variables))
        if isinstance(base.loaded, External) and base.loaded.with_variables:
            return base.loaded.with_variables(variables)
        return replace(base.unfrozen, variables=variables)

    def images() -> Any:
        return split.load().relabelled(base.classes)

    make = _training(
        lambda: base.unfrozen, images, recipe, seed, card if has_card(base) else None, **defended
    )
    job = Job(
        "tune",
        f"{base.name} on {split.dataset}, {defence}",
        settings | {"hardening": hardening},
        make,
        ("train", "attacks"),
        (base.job, *split.needs),
        base.passes(_TRAINING_PASSES * recipe.epochs * split.size),
        one_device=not hardening,
        widest=_widest(recipe, base.enlarged or base.shape[:2]),
        calls_back=base.calls_back,
    )
    return replace(base, job=job, load=load, defence=defence)


def _widest(recipe: Recipe, size: Size) -> int:
    return worth_sharing(recipe.batch, getattr(recipe, "window", None) or size)


def has_card(model: OpenModel) -> bool:
    """Whether it can be saved as a folder that `models.load` opens: its code has a name."""
    return not model.external or is_plugin(models.network_of(model.unfrozen).architecture)


def _training(
    start: Callable[[], Model],
    images: Callable[[], Any],
    recipe: Recipe,
    seed: int,
    card: dict[str, Any] | None,
    **defended: Any,
) -> Callable[[Path, Progress], None]:
    def make(folder: Path, progress: Progress) -> None:
        model = train.train(start(), images(), recipe, seed, folder / SCRATCH, progress, **defended)
        if card is None:
            save_tree(folder / _BARE_WEIGHTS, model.variables)
        else:
            models.save(
                model, folder, {"data": card["data"], "seed": seed, **asdict(recipe), **card}
            )

    return make
