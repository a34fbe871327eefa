"""The audit's white-box search at each effort, beside a plain reference attack written apart from
it: `python benchmarks/white_box_check.py --model DIR --data DIR`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import fbua_jax.data
from fbua_jax import Model, Threat, evaluate, models
from fbua_jax.attacks.white_box import white_box_search
from fbua_jax.core.devices import split_cores, tuned_jit
from fbua_jax.data import Chips
from fbua_jax.settings import Effort, parse_eps


def reference(
    model: Model, chips: Chips, eps: float, seed: int = 0, steps: int = 300, batch: int = 64
) -> np.ndarray:
    """Signed momentum on clipped cross-entropy: the best of three random starts, on `chips`."""

    def loss(delta: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(model(jnp.clip(images + delta[None], 0, 1)).logits)
        return jnp.minimum(-scores[jnp.arange(len(labels)), labels], 9).sum()

    gradient, rng = tuned_jit(jax.grad(loss)), np.random.default_rng(seed)

    def attack() -> np.ndarray:
        delta = np.float32(rng.uniform(-eps, eps, chips.images.shape[1:]))
        velocity = np.zeros_like(delta)
        for rate in np.linspace(eps / 4, eps / 40, steps, dtype=np.float32):
            rows = rng.integers(len(chips), size=batch)
            parts = np.array_split(rows, -(-batch // model.micro_batch))
            slope = np.sum([gradient(delta, chips.images[p], chips.labels[p]) for p in parts], 0)
            velocity = 0.9 * velocity + slope / (np.abs(slope).mean() + 1e-30)
            delta = np.clip(delta + rate * np.sign(velocity), -eps, eps)
        return delta

    return min([attack() for _ in range(3)], key=partial(accuracy, model, chips))


def accuracy(model: Model, chips: Chips, delta: np.ndarray) -> float:
    scores = evaluate.predictor(model)(np.clip(chips.images + delta, 0, 1))
    return float(np.mean(scores.argmax(1) == chips.labels))


def main(
    model: Path,
    data: Path,
    eps: str = "16/255",
    efforts: tuple[Effort, ...] = ("quick", "standard", "thorough"),
    seed: int = 0,
) -> None:
    """Print a Markdown table of the accuracy that each attack leaves on the test chips.

    Args:
        model: The folder of a saved classifier.
        data: Its chips. Attacks are crafted on the training split.
        eps: The L-infinity budget.
        efforts: Those of the search to run.
        seed: Of all attacks.
    """
    split_cores()
    frozen, threat = models.load(model), Threat(parse_eps(eps))
    dataset = fbua_jax.data.read(data, crop=models.read_card(model).preprocessing.crop)
    train, test = (dataset.split(name).relabelled(frozen.classes) for name in ("train", "test"))

    def searched(effort: Effort) -> np.ndarray:
        return white_box_search(frozen, train, threat, effort, seed).delta

    attacks: dict[str, Callable[[], np.ndarray]] = {
        "none": lambda: np.zeros(1, np.float32),
        **{effort: partial(searched, effort) for effort in efforts},
        "reference": partial(reference, frozen, train, threat.eps, seed),
    }
    print("| Attack | Accuracy left, % | CPU seconds |\n|---|---|---|")
    for name, attack in attacks.items():
        began = time.process_time()
        delta, seconds = attack(), time.process_time() - began
        print(f"| {name} | {100 * accuracy(frozen, test, delta):.1f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
