"""`smooth_uap` beside the papers' algorithms and the controls, on four kinds of victim:
`python benchmarks/smooth_uap.py --mstar DIR`.

Each attack has the substitutes of `fbua craft`, and the same seeds and compute.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import tyro

from fbua_jax import Threat, attacks, evaluate
from fbua_jax.attacks.layout import layout
from fbua_jax.cli.running import start_jax
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.crafting import crafted, crafting_job
from fbua_jax.jobs.datasets import open_chips
from fbua_jax.jobs.options import Care, ChipOptions
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.substitutes import substitutes
from fbua_jax.jobs.training import trained_classifier
from fbua_jax.presets import PRESETS
from fbua_jax.settings import CROP, Crafting, parse_eps

# smooth_uap runs 32 steps from four starts, each two gradients and one forward pass. That costs as
# much as 102 steps on all three substitutes.
_STEPS = {"smooth_uap": None, "cosine_uap": 102, "df_uap": 102}
_KINDS = {
    "Plain": Care(),
    "Jitter": Care(brightness=True),
    "Standardised": Care(standardise=True),
    "Jitter and noise": Care(brightness=True, noise=True),
}
_UNSEEDED = *attacks.OFFSETS, "layout alone"
type Maker = Callable[[Threat, int], np.ndarray]


def main(
    mstar: Path,
    victims: tuple[str, ...] = PRESETS["quick"].victims,
    victim_seed: int = 21,
    validation: bool = False,
    per_class: int = 30,
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    budgets: tuple[str, ...] = ("16/255", "8/255"),
    store: Path = Path("runs/smooth"),
) -> None:
    """Print a Markdown table of mean fooling in %: the median over seeds, and their range.

    Args:
        mstar: The victims' chips.
        victims: Architectures. Each is trained in four ways, with the quick preset's recipe.
        victim_seed: Of their training.
        validation: Score held-out training chips, to choose settings fairly.
        per_class: Chips of each class, of those that all victims get right.
        seeds: Of the attacks and random controls.
        budgets: L-infinity budgets.
        store: Keeps the models and perturbations.
    """
    start_jax()
    kept, options, preset = Store(store), ChipOptions(validation=validation), PRESETS["quick"]
    data = open_chips(str(mstar), options, kept)
    trained = [
        trained_classifier(
            name, data, preset, preset.recipe_of(name, False), options, victim_seed, kept, care
        )
        for care in _KINDS.values()
        for name in victims
    ]
    run_jobs([model.job for model in trained], kept)
    predictors, test = [model.predictor for model in trained], data.chips(data.test)
    right = np.argmax(evaluate.scores(predictors, test.images), -1) == test.labels
    chips = test.take(metrics.balanced_subset(test.labels, right.all(0), per_class))
    print(f"{len(chips)} chips. Accuracies: {np.round(100 * right.mean(1), 1)}")

    def fooling(delta: np.ndarray) -> np.ndarray:
        logits = evaluate.scores(predictors, chips.images, evaluate.adding(delta))
        return 100 * (np.argmax(logits, -1) != chips.labels).mean(1)

    print(f"| Budget | Perturbation | {' | '.join(_KINDS)} | Median by victim |")
    makers = _makers(kept)
    for budget in budgets:
        for name, make in makers.items():
            drawn = seeds[:1] if name in _UNSEEDED else seeds
            rates = np.array([fooling(make(Threat(parse_eps(budget)), s)) for s in drawn])
            means = rates.reshape(len(drawn), len(_KINDS), -1).mean(2).T
            cells = " | ".join(f"{np.median(m):.1f}; {m.min():.0f}–{m.max():.0f}" for m in means)
            print(f"| {budget} | {name} | {cells} | {np.median(rates, 0).round()} |", flush=True)


def _makers(store: Store) -> dict[str, Maker]:
    simulated = open_chips("sim", ChipOptions(), store)
    trained = substitutes(simulated, store)

    def attack(name: str, threat: Threat, seed: int) -> np.ndarray:
        method = replace(attacks.find(name), crafting=Crafting(steps=_STEPS[name]))
        job = crafting_job(method, trained, threat, seed)
        run_jobs([job], store)
        return crafted(job, store).delta

    def centred(threat: Threat, seed: int) -> np.ndarray:
        return np.asarray(threat.without_mean(attack("smooth_uap", threat, seed)))

    def layout_alone(threat: Threat, seed: int) -> np.ndarray:
        return threat.eps * np.sign(
            layout(simulated.chips(simulated.train).images.sum(0), threat.eps)
        )

    def control(name: str, threat: Threat, seed: int) -> np.ndarray:
        return np.asarray(attacks.control(name, jax.random.key(seed), (CROP, CROP, 1), threat))

    return {
        **{name: partial(attack, name) for name in _STEPS},
        "smooth_uap, mean removed": centred,
        "layout alone": layout_alone,
        **{name: partial(control, name) for name in attacks.CONTROLS},
    }


if __name__ == "__main__":
    tyro.cli(main)
