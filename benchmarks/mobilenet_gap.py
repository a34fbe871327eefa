"""Why our MobileNetV2 transfers otherwise than the paper's, by one change at a time:
`python benchmarks/mobilenet_gap.py --mstar DIR`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from fbua_jax import Threat, attacks
from fbua_jax.cli.running import start_jax
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.datasets import open_chips
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import VICTIM_SEED, trained_classifier
from fbua_jax.jobs.trials import Trial, on_test_split
from fbua_jax.presets import EIGHT, PRESETS, PresetName


class Training(NamedTuple):
    recipe: PresetName = "cpu"  # AdamW; that of `gpu` is SGD, as in the paper
    size: int | None = None
    attacked_enlarged: bool = False


class Protocol(NamedTuple):
    substitute: Training = Training()
    victims: Training = Training()
    world: str = "sim"


_SGD, _ENLARGED, _PAPERS = Training("gpu"), Training("gpu", 224), Training("gpu", 224, True)
CHANGES = {
    "none": Protocol(),
    "substitute_sgd": Protocol(_SGD),
    "victims_sgd": Protocol(_SGD, _SGD),
    "victims_224": Protocol(_SGD, _ENLARGED),
    "added_after_enlarging": Protocol(_SGD, _PAPERS),
    "substitute_224": Protocol(_PAPERS, _PAPERS),
    "other_world": Protocol(_PAPERS, _PAPERS, "sim:2"),
}


def planned(
    mstar: Path, changes: Sequence[str], victims: Sequence[str], seeds: Sequence[int], store: Store
) -> dict[str, dict[str, list[Trial]]]:
    """The trials of each change, by what they measure. They differ in their seed."""
    options = ChipOptions()
    opened = cache(lambda spec: open_chips(spec, options, store))
    split = opened(str(mstar)).test
    test = split.load()
    rows = metrics.balanced_subset(test.labels, np.ones(len(test), bool), 100)
    chips = split.holding(test.take(rows))

    @cache
    def trained(name: str, spec: str, how: Training, seed: int) -> OpenModel:
        data, preset = opened(spec), replace(PRESETS[how.recipe], size=how.size)
        recipe = preset.recipe_of(name, data.simulated)
        model = trained_classifier(name, data, preset, recipe, options, seed, store)
        return replace(model, attacked_enlarged=how.attacked_enlarged)

    def trials(change: Protocol) -> dict[str, list[Trial]]:
        targets = tuple(trained(name, str(mstar), change.victims, VICTIM_SEED) for name in victims)
        made_on = {s: trained("mobilenet_v2", change.world, change.substitute, s) for s in seeds}
        cosine, uniform = attacks.find("cosine_uap"), attacks.find("uniform")
        cosine = replace(cosine, crafting=PRESETS["gpu"].crafting)
        return {
            "substitute": list(map(on_test_split, made_on.values())),
            "clean": [Trial(targets, chips)],
            "cosine_uap": [Trial(targets, chips, cosine, Threat(), s, made_on[s]) for s in seeds],
            "uniform": [Trial(targets, chips, uniform, Threat(), s) for s in seeds],
        }

    return {name: trials(CHANGES[name]) for name in changes}


def main(
    mstar: Path,
    changes: tuple[str, ...] = tuple(CHANGES),
    victims: tuple[str, ...] = EIGHT,
    seeds: tuple[int, ...] = (0, 1, 2),
    store: Path = Path("runs/gpu/store"),
) -> None:
    """Print a Markdown table in %, at 16/255: accuracy, or else fooling.

    Args:
        mstar: The victims' chips. Fooling counts those of 1,000 test chips that a victim gets right.
        changes: The rows to run. Each adds one change to the one before it.
        victims: Architectures. AConvNet takes 88 px whatever the change, as in the paper.
        seeds: Of the substitute's training and its δ, and of the noise.
        store: Keeps the models and perturbations. It can be that of `fbua transfer --preset gpu`.
    """
    start_jax()
    engine = Engine(Store(store))
    print(f"| Change | Of | Mean | Seeds' range | {' | '.join(victims)} |")
    for change, measured in planned(mstar, changes, victims, seeds, engine.store).items():
        for name, trials in measured.items():
            engine.run(trials)
            metric = "fooling" if trials[0].threat else "accuracy"
            places = range(len(trials[0].victims))
            rates = 100 * np.array(
                [[engine.rates(trial, n)[metric, ""].value for n in places] for trial in trials]
            )
            means, each = rates.mean(1), " | ".join(f"{rate:.1f}" for rate in rates.mean(0))
            spread = f"{means.min():.0f}–{means.max():.0f}"
            print(f"| {change} | {name} | {means.mean():.1f} | {spread} | {each} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
