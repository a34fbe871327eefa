"""From options to the data, models and attacks of one run. Mistakes are caught here, early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fbua_jax import attacks
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.threat import Threat
from fbua_jax.errors import InputError, require
from fbua_jax.jobs.store import Store
from fbua_jax.options import TransferOptions
from fbua_jax.perturbations import Perturbation
from fbua_jax.presets import PRESETS, Preset
from fbua_jax.settings import Norm
from fbua_jax.studies import choices, subjects
from fbua_jax.studies.crafting import has_labels_for
from fbua_jax.studies.sources import Source, open_source, simulated_world
from fbua_jax.studies.subjects import Subject

# A victim never starts from the weights that a substitute starts from.
_SUBSTITUTE_SEED, _VICTIM_SEED = 0, 1


@dataclass(frozen=True)
class Setup:
    preset: Preset  # with the user's choices in place of its own
    store: Store
    norm: Norm
    eps: tuple[float, ...]
    steps: int | None
    victim_data: Source
    substitute_data: Source
    victims: dict[str, Subject]
    substitutes: dict[str, Subject]
    files: dict[str, Perturbation]  # `meta["eps"]` is the budget at which each is scored
    pinned: tuple[str, ...] | None

    def side_of(self, subject: Subject) -> int:
        """The size at which perturbations meet this model's images."""
        return subject.network.size if self.preset.size else subject.network.preprocessing.crop


def prepare(options: TransferOptions) -> Setup:
    eps = choices.budgets(options.eps)
    preset = _chosen(PRESETS[options.preset], options, eps[0])
    for name in preset.attacks:
        attacks.named(name, Threat(eps[0], options.norm))
    files = choices.files(
        options.perturbation, eps, options.norm, options.preprocessing.crop, preset.size
    )
    store = Store(options.store or options.out / "store")
    other_world = f"sim:{0 if simulated_world(options.substitute_data) == 1 else 1}"
    victim_spec = other_world if options.mstar is None else options.mstar
    victim_data = open_source(
        victim_spec,
        options.preprocessing,
        store,
        options.classes,
        options.validation,
        options.condition,
    )
    validation = options.validation and simulated_world(options.substitute_data) is None
    substitute_data = open_source(
        options.substitute_data, options.preprocessing, store, validation=validation
    )

    def cast(names: Sequence[str], source: Source, seed: int, bright: bool) -> dict[str, Subject]:
        def subject(name: str) -> Subject:
            if not subjects.is_folder(name):
                recipe = preset.recipe_of(name, source.simulated, options.epochs, bright)
                size = preset.size_of(name, options.preprocessing.crop)
                return subjects.trained(name, source, recipe, size, seed, store)
            own = subjects.saved(name, options.allow, store)
            subjects.require_same_pixels(own, options.preprocessing)
            require(
                has_labels_for(own, source),
                f"{name} has other classes than the simulated chips. Name its data: --mstar for a "
                "victim, --substitute-data for a substitute.",
            )
            return own

        found = [subject(name) for name in dict.fromkeys(names)]
        choices.require_distinct("models", [subject.name for subject in found])
        return {subject.name: subject for subject in found}

    substitutes = cast(preset.substitutes, substitute_data, _SUBSTITUTE_SEED, False)
    return Setup(
        replace(preset, focus=_focus(preset, list(substitutes))),
        store,
        options.norm,
        eps,
        options.steps,
        victim_data,
        substitute_data,
        cast(preset.victims, victim_data, _VICTIM_SEED, options.brightness),
        substitutes,
        files,
        _pinned(options.subset, victim_data) if options.subset else None,
    )


def _chosen(preset: Preset, options: TransferOptions, eps: float) -> Preset:
    return replace(
        preset,
        attacks=choices.attack_names(options.attack, preset.attacks),
        victims=options.victims or preset.victims,
        substitutes=options.substitutes or preset.substitutes,
        seeds=choices.seeds(options.seeds) or preset.seeds,
        sweep_seeds=None if options.seeds else preset.sweep_seeds,
        budgets=choices.sweep(options.budgets, preset.budgets, eps),
    )


def _focus(preset: Preset, substitutes: list[str]) -> tuple[tuple[str, str], ...]:
    """The preset's pairs, as far as this run has them, and the user's own attacks."""
    pairs = [
        (attack, substitute if substitute in substitutes else substitutes[0])
        for attack, substitute in preset.focus
        if attack in preset.attacks
    ]
    pairs += [(attack, substitutes[0]) for attack in preset.attacks if is_plugin(attack)]
    return tuple(pairs) or ((preset.attacks[0], substitutes[0]),)


def _pinned(file: Path, data: Source) -> tuple[str, ...]:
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
