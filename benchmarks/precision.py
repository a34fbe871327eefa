"""What bfloat16 costs in results: `python benchmarks/precision.py --mstar DIR`."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import jax
import numpy as np
import tyro

import fbua_jax
from fbua_jax import Batch, Model, Threat, attacks, evaluate
from fbua_jax.cli.running import start_jax
from fbua_jax.evaluate.metrics import balanced_sample
from fbua_jax.jobs.datasets import open_chips
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.jobs.store import Store
from fbua_jax.jobs.training import VICTIM_SEED, trained_classifier
from fbua_jax.jobs.trials import Trial, on_test_split, series
from fbua_jax.losses import task_loss
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Crafting, Precision

Check = Literal["accuracy", "fooling", "gradients", "autoattack"]
_SMALL_BUDGET = 4 / 255  # at the usual one, a white-box δ fools nearly all in either precision


def main(
    mstar: Path,
    checks: tuple[Check, ...] = get_args(Check),
    models: tuple[str, ...] = ("shufflenet_v2",),
    epochs: int | None = None,
    chips: int = 200,
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    store: Path = Path("runs/precision"),
) -> None:
    """Print a Markdown table of means and ranges. Figures are scored in float32.

    Args:
        mstar: The chips.
        checks: The rows to run.
        models: Trained by the cpu preset's recipes, and attacked.
        epochs: In place of the recipes' own.
        chips: That AutoAttack gets, and whose input gradients are compared.
        seeds: Of the training, and of a white-box DF-UAP.
        store: Keeps the models and perturbations.
    """
    start_jax()
    engine, preset, both = Engine(Store(store)), PRESETS["cpu"], get_args(Precision)
    data = open_chips(str(mstar), ChipOptions(), engine.store)

    def trained(name: str, seed: int = VICTIM_SEED, precision: Precision = "bfloat16") -> OpenModel:
        recipe, options = preset.recipe_of(name, False, epochs), ChipOptions(precision=precision)
        return trained_classifier(name, data, preset, recipe, options, seed, engine.store)

    def rates(trials: list[Trial], metric: str) -> list[float]:
        engine.run(trials)
        return [100 * engine.rates(trial)[metric, ""].value for trial in trials]

    def accuracy(name: str, precision: Precision) -> list[float]:
        return rates([on_test_split(trained(name, s, precision)) for s in seeds], "accuracy")

    def fooling(name: str, precision: Precision) -> list[float]:
        victim = replace(trained(name), precision=precision)
        attack = replace(attacks.find("df_uap"), crafting=Crafting(epochs=2))
        return rates(series((victim,), data.test, attack, Threat(_SMALL_BUDGET), seeds), "fooling")

    def autoattack(name: str, precision: Precision) -> list[float]:
        folder, eps = engine.store.run(trained(name).job), 1 / 255
        result = fbua_jax.audit(
            folder, mstar, eps=eps, only="per_image", limit=chips, precision=precision
        )
        (case,) = result.summary["models"][0]["rungs"]["per_image"].values()
        return [100 * case["accuracy"]["value"]]

    def cosines(name: str) -> np.ndarray:
        test, model = data.test.load(), trained(name)
        test = test.take(balanced_sample(test.labels, chips, 0))
        batch = Batch(np.asarray(test.images), test.labels)
        exact, rough = (
            evaluate.runner(_gradients, each)(batch) for each in (model.model, model.searched)
        )
        lengths = np.linalg.norm(exact, axis=1) * np.linalg.norm(rough, axis=1)
        return np.vecdot(exact, rough) / lengths

    print(f"| Check | Model | {' | '.join(both)} |\n|---|---|--:|--:|")
    for name in models:
        if "gradients" in checks:
            print(f"| gradients' cosine | {name} | | {_summary(cosines(name), 3)} |", flush=True)
        for check in accuracy, fooling, autoattack:
            if check.__name__ in checks:
                cells = " | ".join(_summary(check(name, precision), 1) for precision in both)
                print(f"| {check.__name__} | {name} | {cells} |", flush=True)


def _gradients(model: Model, batch: Batch) -> jax.Array:
    slopes = jax.grad(lambda x: task_loss(model(x), batch.labels).sum())(batch.images)
    return slopes.reshape(len(batch), -1)


def _summary(values: list[float] | np.ndarray, digits: int) -> str:
    mean, low, high = (f"{f(values):.{digits}f}" for f in (np.mean, np.min, np.max))
    return f"{mean}; {low}–{high}" if len(values) > 1 else mean


if __name__ == "__main__":
    tyro.cli(main)
