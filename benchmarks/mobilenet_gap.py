"""Why our MobileNetV2 transfers worse than the paper's, by one change at a time:
`python benchmarks/mobilenet_gap.py --mstar DIR`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tyro

from fbua_jax import Threat, attacks
from fbua_jax.cli.running import start_jax
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.datasets import Data, open_chips
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import SUBSTITUTE_SEED, trained_classifier
from fbua_jax.jobs.trials import Trial, on_test_split, series
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Crafting

_OURS, _PAPERS = PRESETS["quick"], PRESETS["paper"]
_CRAFTING = Crafting(epochs=2)


@dataclass(frozen=True)
class Training:
    """Where a model departs from the quick preset, towards the paper."""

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
    victims: tuple[str, ...] = _OURS.victims,
    victim_seed: int = 21,
    per_class: int = 30,
    seeds: tuple[int, ...] = (0, 1, 2),
    store: Path = Path("runs/smooth"),
) -> None:
    """Print a Markdown table of each victim's fooling at 16/255: the mean over seeds, and range.

    Args:
        mstar: The victims' chips. The test split is scored.
        changes: The rows to run.
        victims: Architectures. AConvNet takes 88 px whatever the change, as in the paper.
        victim_seed: Of their training.
        per_class: Test chips of each class. Fooling counts those that a victim gets right.
        seeds: Of `cosine_uap` and of uniform noise.
        store: Keeps the models and perturbations.
    """
    start_jax()
    engine, options = Engine(Store(store)), ChipOptions()
    data = open_chips(str(mstar), options, engine.store)
    test = data.test.load()
    rows = metrics.balanced_subset(test.labels, np.ones(len(test), bool), per_class)
    chips = data.test.holding(test.take(rows))

    def trained(name: str, data: Data, how: Training, seed: int) -> OpenModel:
        recipe = _OURS.recipe_of(name, data.simulated)
        recipe = replace(_PAPERS.recipe, epochs=recipe.epochs) if how.sgd else recipe
        preset = replace(_OURS, size=how.size)
        model = trained_classifier(name, data, preset, recipe, options, seed, engine.store)
        return replace(model, attacked_enlarged=how.attacked_enlarged)

    def cells(trials: list[Trial], metric: str) -> list[str]:
        engine.run(trials)
        places = range(len(trials[0].victims))
        rates = 100 * np.array(
            [[engine.rates(t, n)[metric, ""].value for t in trials] for n in places]
        )
        return [f"{x.mean():.1f}" + f"; {x.min():.0f}–{x.max():.0f}" * (len(x) > 1) for x in rates]

    cosine = replace(attacks.find("cosine_uap"), crafting=_CRAFTING)
    columns = [f"{what}, {name}" for what in ("Clean", "Cosine", "Uniform") for name in victims]
    print(f"| Change | Substitute's accuracy | {' | '.join(columns)} |")
    for name in changes:
        change = CHANGES[name]
        world = open_chips(change.world, options, engine.store)
        substitute = trained("mobilenet_v2", world, change.substitute, SUBSTITUTE_SEED)
        targets = tuple(trained(victim, data, change.victims, victim_seed) for victim in victims)
        row = [
            *cells([on_test_split(substitute)], "accuracy"),
            *cells([Trial(targets, chips)], "accuracy"),
            *cells(series(targets, chips, cosine, Threat(), seeds, substitute), "fooling"),
            *cells(series(targets, chips, attacks.find("uniform"), Threat(), seeds), "fooling"),
        ]
        print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
