"""Time the three loops on some chips, and on ten times as many: `python benchmarks/scaling.py`."""

import time
from collections.abc import Callable

import jax
import numpy as np

from fbua_jax import Threat, attacks, evaluate, models, split_cores
from fbua_jax.attacks.crafting import craft
from fbua_jax.core.types import Progress
from fbua_jax.data import Chips
from fbua_jax.evaluate.classify import blocks
from fbua_jax.settings import Crafting, Recipe
from fbua_jax.train.loop import train

_FEW = 1024
Loop = Callable[[Chips, Progress], object]


def main() -> None:
    split_cores()
    model, threat = models.create("aconvnet", jax.random.key(0)), Threat()
    frozen, attack = models.freeze(model), attacks.df_uap(threat)
    predict = evaluate.predictor(frozen)
    loops: dict[str, Loop] = {
        "training": lambda chips, tell: train(model, chips, Recipe(epochs=1), progress=tell),
        "crafting": lambda chips, tell: craft(
            attack, frozen, chips, threat, Crafting(epochs=1), progress=tell
        ),
        "scoring": lambda chips, tell: [
            predict(block.images) for block in blocks(chips.images, progress=tell)
        ],
    }
    few, many = (_chips(count, model.classes) for count in (_FEW, 10 * _FEW))
    print(f"| Loop | {len(few):,} chips | {len(many):,} chips |\n|---|--:|--:|")
    for name, loop in loops.items():
        _measure(loop, few)  # compiles
        print(f"| {name} | {_measure(loop, few)} | {_measure(loop, many)} |", flush=True)


def _chips(count: int, classes: tuple[str, ...]) -> Chips:
    images = np.random.default_rng(0).random((count, 88, 88, 1), np.float32)
    return Chips(images, np.arange(count) % len(classes), tuple(map(str, range(count))), classes)


def _measure(loop: Loop, chips: Chips) -> str:
    """Seconds, and the most that arrays on the devices held whenever the loop reported."""
    held, began = [], time.perf_counter()
    loop(chips, lambda done, steps: held.append(sum(x.nbytes for x in jax.live_arrays())))
    return f"{time.perf_counter() - began:.1f} s, {max(held) / 2**20:.0f} MiB"


if __name__ == "__main__":
    main()
