"""`smooth_uap` beside the papers' algorithms, on the substitutes of `fbua craft` and with the same
seeds and compute: `python benchmarks/smooth_uap.py --mstar DIR --victims DIR ...`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import tyro

from fbua_jax import Threat, attacks, data, evaluate, models
from fbua_jax.attacks.smooth import layout
from fbua_jax.cli.running import start_jax
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.crafting import crafted, crafting_job
from fbua_jax.jobs.datasets import open_chips
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.substitutes import shared_store, substitutes
from fbua_jax.settings import Crafting, parse_eps

# smooth_uap runs 32 steps from four starts, each two gradients and one forward pass. That costs as
# much as 102 steps on all three substitutes. GD-UAP sees no chips, and keeps its own 300 steps.
_STEPS = {"smooth_uap": None, "cosine_uap": 102, "df_uap": 102, "gd_uap": None}
_CROP = 88
Maker = Callable[[Threat, int], np.ndarray]


def main(
    mstar: Path,
    victims: tuple[Path, ...],
    per_class: int = 30,
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    budgets: tuple[str, ...] = ("16/255", "8/255"),
) -> None:
    """Print a Markdown table of mean fooling in %: the median over seeds, and their range.

    Args:
        mstar: The victims' chips. The test split is scored.
        victims: Folders of saved models. Those trained with --brightness get their own column.
        per_class: Test chips of each class, of those that all victims get right.
        seeds: Of the attacks and random controls.
        budgets: L-infinity budgets.
    """
    start_jax()
    makers, test = _makers(), data.read(mstar, crop=_CROP).split("test")
    loaded = [models.load(folder) for folder in victims]
    predictors, test = list(map(evaluate.predictor, loaded)), test.relabelled(loaded[0].classes)
    bright = np.array([models.read_card(folder).training["brightness"] for folder in victims])
    right = np.argmax(evaluate.scores(predictors, test.images), -1) == test.labels
    chips = test.take(metrics.balanced_subset(test.labels, right.all(0), per_class))
    print(f"{len(chips)} chips. Accuracies: {np.round(100 * right.mean(1), 1)}")

    def fooling(delta: np.ndarray) -> np.ndarray:
        logits = evaluate.scores(predictors, chips.images, evaluate.adding(delta))
        return 100 * (np.argmax(logits, -1) != chips.labels).mean(1)

    print("| Budget | Perturbation | Plain | Brightness-augmented | Median by victim |")
    for budget in budgets:
        for name, make in makers.items():
            drawn = seeds[:1] if name in (*attacks.OFFSETS, "layout alone") else seeds
            rates = np.array([fooling(make(Threat(parse_eps(budget)), s)) for s in drawn])
            means = [rates[:, kind].mean(1) for kind in (~bright, bright)]
            cells = " | ".join(f"{np.median(m):.1f} ({m.min():.1f}–{m.max():.1f})" for m in means)
            print(f"| {budget} | {name} | {cells} | {np.median(rates, 0).round()} |", flush=True)


def _makers() -> dict[str, Maker]:
    store = shared_store()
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
        return threat.eps * np.asarray(layout(simulated.chips(simulated.train).images.sum(0)))

    def control(name: str, threat: Threat, seed: int) -> np.ndarray:
        return np.asarray(attacks.control(name, jax.random.key(seed), (_CROP, _CROP, 1), threat))

    return {
        **{name: partial(attack, name) for name in _STEPS},
        "smooth_uap, mean removed": centred,
        "layout alone": layout_alone,
        **{name: partial(control, name) for name in ("smooth", "sign", *attacks.OFFSETS)},
    }


if __name__ == "__main__":
    tyro.cli(main)
