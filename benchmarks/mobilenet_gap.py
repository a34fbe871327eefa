"""Why our MobileNetV2 transfers worse than the paper's, by one change at a time:
`python benchmarks/mobilenet_gap.py --mstar DIR`."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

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
from fbua_jax.jobs.training import SUBSTITUTE_SEED, trained_classifier
from fbua_jax.jobs.trials import Trial, on_test_split, series
from fbua_jax.presets import PRESETS, PresetName
from fbua_jax.settings import Crafting


@dataclass(frozen=True)
class Training:
    """Where a model departs from our preset, towards the paper."""

    sgd: bool = False  # the paper preset's optimiser, for our number of epochs
    size: int | None = None
    attacked_enlarged: bool = False


@dataclass(frozen=True)
class Protocol:
    victims: Training = Training()
    substitute: Training = Training()
    world: str = "sim"


CHANGES = {
    "none": Protocol(),
    "substitute_sgd": Protocol(substitute=Training(sgd=True)),
    "other_world": Protocol(world="sim:2"),
    "victims_sgd": Protocol(victims=Training(sgd=True)),
    "victims_224": Protocol(victims=Training(size=224)),
    "victims_224_added_after": Protocol(victims=Training(size=224, attacked_enlarged=True)),
    "substitute_224": Protocol(substitute=Training(size=224, attacked_enlarged=True)),
}


def main(
    mstar: Path,
    changes: tuple[str, ...] = tuple(CHANGES),
    preset: PresetName = "quick",
    victims: tuple[str, ...] = (),
    victim_seed: int = 21,
    per_class: int = 30,
    seeds: tuple[int, ...] = (0, 1, 2),
    retrain: bool = False,
    passes: int = 2,
    store: Path = Path("runs/smooth"),
) -> None:
    """Print a Markdown table in %, at 16/255: each victim's mean over seeds, and each seed's.

    Args:
        mstar: The victims' chips. The test split is scored.
        changes: The rows to run.
        preset: Whose recipes the changes start from.
        victims: In place of the preset's. AConvNet takes 88 px whatever the change.
        victim_seed: Of their training.
        per_class: Test chips of each class. Fooling counts those that a victim gets right.
        seeds: Of `cosine_uap` and of uniform noise.
        retrain: Have each seed train a substitute of its own, to measure training's luck.
        passes: Over the crafting chips.
        store: Keeps the models and perturbations. It can be that of `fbua transfer`.
    """
    start_jax()
    engine, options = Engine(Store(store)), ChipOptions()
    ours, opened = PRESETS[preset], cache(lambda spec: open_chips(spec, options, engine.store))
    victims, split = victims or ours.victims, opened(str(mstar)).test
    test = split.load()
    rows = metrics.balanced_subset(test.labels, np.ones(len(test), bool), per_class)
    chips = split.holding(test.take(rows))

    @cache
    def trained(name: str, spec: str, how: Training, seed: int) -> OpenModel:
        data, sized = opened(spec), replace(ours, size=how.size)
        recipe = ours.recipe_of(name, data.simulated)
        recipe = replace(PRESETS["paper"].recipe, epochs=recipe.epochs) if how.sgd else recipe
        model = trained_classifier(name, data, sized, recipe, options, seed, engine.store)
        return replace(model, attacked_enlarged=how.attacked_enlarged)

    def cells(trials: list[Trial]) -> str:
        engine.run(trials)
        metric = "fooling" if trials[0].threat else "accuracy"
        places = range(len(trials[0].victims))
        rates = 100 * np.array(
            [[engine.rates(trial, n)[metric, ""].value for n in places] for trial in trials]
        )
        means = [rates.mean()], rates.mean(1), rates.mean(0)
        return " | ".join("; ".join(f"{rate:.1f}" for rate in each) for each in means)

    cosine = replace(attacks.find("cosine_uap"), crafting=Crafting(epochs=passes))
    print(f"| Change | Of | Mean | By seed | By model: {'; '.join(victims)} |")
    for name in changes:
        change = CHANGES[name]
        substitute = partial(trained, "mobilenet_v2", change.world, change.substitute)
        made_on = {seed: substitute(seed if retrain else SUBSTITUTE_SEED) for seed in seeds}
        targets = tuple(trained(each, str(mstar), change.victims, victim_seed) for each in victims)
        measured = {
            "the substitute's accuracy": list(map(on_test_split, made_on.values())),
            "the victims' accuracy": [Trial(targets, chips)],
            "cosine_uap": [Trial(targets, chips, cosine, Threat(), s, made_on[s]) for s in seeds],
            "uniform": series(targets, chips, attacks.find("uniform"), Threat(), seeds),
        }
        for what, trials in measured.items():
            print(f"| {name} | {what} | {cells(trials)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
