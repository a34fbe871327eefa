"""Train an open model further under a defence, and hand it back in the form that it came in."""

from dataclasses import replace
from typing import Any

from fbua_jax import attacks, models
from fbua_jax.auditing.options import HardenOptions
from fbua_jax.auditing.scene_attacks import defending_attack
from fbua_jax.core.types import Model
from fbua_jax.errors import import_extra, require, require_known
from fbua_jax.jobs import arguments
from fbua_jax.jobs.engine import require_fit
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.outputs import model_files
from fbua_jax.jobs.scene_data import in_tiles
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import has_card, trained_further
from fbua_jax.models.external.interface import External
from fbua_jax.presets import DETECTOR, DETECTOR_HARDENING, DETECTOR_TUNING, PRESETS
from fbua_jax.settings import Hardening, Recipe, given, show_eps
from fbua_jax.train.defences import DEFENCES, defence_epochs, named_defence
from fbua_jax.train.detector_defences import DETECTOR_DEFENCES

# An ONNX file's batch norms are folded or fixed, so nothing takes up a large step.
_ONNX_RATE = 3e-4


def hardened(base: OpenModel, options: HardenOptions, store: Store) -> tuple[OpenModel, str]:
    """Plan the training, and say what it is."""
    _require_trainable(base)
    if base.detects:
        return _hardened_detector(base, options, store)
    assert options.defence
    attack = _attack(options.defence)
    name, eps = attack.name if attack else options.defence, arguments.budgets(options.eps)[0]
    hardening = Hardening(name, eps, options.sigma, options.leave_out)
    if attack:
        require_fit(attack, base)
    else:
        named_defence(hardening)  # refuses its settings before any training
    recipe = _recipe(base, hardening.defence, options)
    defence = "+".join(filter(None, [base.defence, hardening.defence]))
    model = trained_further(
        base, base.data.train, recipe, options.seed, store, defence, hardening, attack
    )
    without = f", without {', '.join(options.leave_out)}" * bool(options.leave_out)
    settings = {"smoothing": f", at σ = {options.sigma:g}", "corruptions": without}
    at = settings.get(name, f", at {show_eps(eps)}")
    return model, f"Trained further for {recipe.epochs} epochs with --defence {name}{at}."


def _hardened_detector(
    base: OpenModel, options: HardenOptions, store: Store
) -> tuple[OpenModel, str]:
    name, attack = options.defence or DETECTOR_HARDENING.defence, None
    if name not in DETECTOR_DEFENCES:
        attack = defending_attack(name, DETECTOR_DEFENCES)
        name = attack.name
    hardening, data = Hardening(name, arguments.budgets(options.eps)[0]), base.data
    recipe = _with_choices(DETECTOR_TUNING, options)
    if not base.network or base.network.architecture != DETECTOR:
        recipe = replace(recipe, window=None)  # YOLOv3 sees too far to learn from small windows
    parts = in_tiles(data.train)
    model = trained_further(base, parts, recipe, options.seed, store, name, hardening, attack)
    return model, (
        f"Trained further for {recipe.epochs} epochs with --defence {name}, "
        f"at {show_eps(hardening.eps)}."
    )


def exported(model: OpenModel, given_as: Any, store: Store) -> tuple[Any, dict[str, bytes | str]]:
    """Return the trained model as the kind that was given, and its files."""
    files = model_files(store.run(model.job)) if has_card(model) else {}
    if isinstance(model.loaded, External) and model.loaded.export:
        value, more = model.loaded.export()
        return value, {**more, **files}
    network = models.network_of(model.unfrozen)
    if network.torch:
        from fbua_jax.models.external.torch_open import exported_module

        files = exported_module(network.module.source, model.unfrozen.variables)[1] | files
    keeps_form = isinstance(given_as, Model) and not models.network_of(given_as).frozen
    return model.unfrozen if keeps_form else model.model, files


def _require_trainable(model: OpenModel) -> None:
    require(not model.no_gradient, f"{model.name} cannot be trained: {model.no_gradient}.")
    require(
        model.network or model.external,
        f"{model.name} cannot be trained: a Model must come from models.create or models.load.",
    )
    require(
        model.network or (model.external and model.external.with_variables),
        f"{model.name} cannot be trained: it has no floating-point weights that we can change.",
    )
    require(
        not (model.network and model.network.frozen),
        "This model was edited after it was frozen, so it cannot be trained. Load it with "
        "frozen=False, and edit that.",
    )
    if model.kind == "torch" or (model.network and model.network.torch):
        import_extra("safetensors", "torch")  # before the work, not after it


def _attack(defence: Any) -> attacks.Method | None:
    """The attack to train against, unless `defence` is a built-in defence."""
    if defence in DEFENCES:
        return None
    usable = [name for name, method in attacks.ATTACKS.items() if method.kind != "search"]
    if isinstance(defence, str) and ":" not in defence:
        require_known("defence", defence, dict.fromkeys([*DEFENCES, *usable]))
    return attacks.find(defence)


def _recipe(model: OpenModel, defence: str, options: HardenOptions) -> Recipe:
    architecture = model.network.architecture if model.network else ""
    usual = PRESETS["cpu"].recipe_of(architecture, model.data.simulated)
    epochs = defence_epochs(defence, usual.epochs)
    usual = replace(usual, epochs=epochs, rate=_ONNX_RATE if model.kind == "onnx" else usual.rate)
    return _with_choices(usual, options)


def _with_choices[R: Recipe](recipe: R, options: HardenOptions) -> R:
    return replace(recipe, **given(epochs=options.epochs, batch=options.batch, rate=options.rate))
