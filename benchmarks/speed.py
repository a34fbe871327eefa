"""Time our steps beside PyTorch's: `python benchmarks/speed.py`, on an idle machine.

Each side runs in a process of its own, and they take turns, so that a slow spell of the machine
falls on both. Before any timing, their outputs on shared weights must agree.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import tyro

_WORKER: dict[str, Any] = {}  # each worker process's own model, data and step


def main(
    models: tuple[str, ...] = ("aconvnet", "mobilenet_v2", "shufflenet_v2"),
    size: int = 88,
    batch: int = 32,
    rounds: int = 3,
    one_device: bool = False,
) -> None:
    """Print a Markdown table of milliseconds an image: the median of the rounds.

    Args:
        models: Built-in architectures.
        size: The side of the images.
        batch: Images a step.
        rounds: Turns that each side gets.
        one_device: Craft on one CPU device, as Python code does without `split_cores()`.
    """
    rng, spawn = np.random.default_rng(0), multiprocessing.get_context("spawn")
    images = rng.random((batch, size, size, 1), np.float32)
    labels = rng.integers(10, size=batch, dtype=np.int32)
    print("| Step | Model | Ours | PyTorch | Speed-up | Our first call, s |")
    print("|---|---|--:|--:|--:|--:|")
    for work in "DF-UAP", "training":
        for name in models:
            with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as peer:
                task = work, name, images, labels
                split = work != "training" and not one_device  # one training has one CPU device
                weights, logits, first = ours.submit(_start_jax, *task, split).result()
                expected = peer.submit(_start_torch, *task, weights).result()
                np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
                turns = [[s.submit(_turn).result() for s in (ours, peer)] for _ in range(rounds)]
            own, other = map(statistics.median, zip(*turns, strict=True))
            print(
                f"| {work} | {name} | {own:.2f} | {other:.2f} | {other / own:.2f}× | {first:.1f} |"
            )


def _start_jax(work: str, name: str, images: np.ndarray, labels: np.ndarray, split: bool) -> tuple:
    import jax_side

    import fbua_jax

    if split:
        fbua_jax.split_cores()
    model = jax_side.random_model(name, images.shape[1])
    weights, logits = jax_side.weights_in_order(model), jax_side.logits(model, images)
    return weights, logits, _warm_up(jax_side.prepare(work, model, images, labels))


def _start_torch(
    work: str, name: str, images: np.ndarray, labels: np.ndarray, weights: list[np.ndarray]
) -> np.ndarray:
    import torch_side
    from torch_twins import load_weights, twin

    model = load_weights(twin(name, images.shape[1]), images.shape[1], weights)
    logits = torch_side.logits(model, images)
    _warm_up(torch_side.prepare(work, model, images, labels))
    return logits


def _warm_up(run: Callable[[], int]) -> float:
    _WORKER["run"], began = run, time.perf_counter()
    run()
    first = time.perf_counter() - began
    _turn()
    return first


def _turn(seconds: float = 0.7) -> float:
    time.sleep(0.1)  # the other side's threads spin for a moment after their work
    began, images = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        images += _WORKER["run"]()
    return 1000 * (time.perf_counter() - began) / images


if __name__ == "__main__":
    tyro.cli(main)
