"""Time our loops beside their peers: `python benchmarks/speed.py`, on an idle machine.

Each side runs in a process of its own, and they take turns, so that a slow spell of the machine
falls on both. Before any timing, their outputs on shared weights must agree.
"""

import statistics
import time
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
import sides
import tyro
from sides import Ready, Task

from fbua_jax.presets import EIGHT
from fbua_jax.settings import Precision

Work = Literal["df_uap", "training", "inference", "noe", "cosine_uap", "deepfool", "deepfool_uap"]
Setting = Literal["eager", "channels_last", "folded", "compiled"]
_WHOLE_RUN_CHIPS = 2160
_SMALL = 88  # the only size that AConvNet is made for


def main(
    work: tuple[Work, ...] = get_args(Work),
    models: tuple[str, ...] = (*EIGHT, "yolov3"),
    sizes: tuple[int, ...] = (88, 224),
    batch: int = 32,
    rounds: int = 5,
    settings: tuple[Setting, ...] = get_args(Setting),
    precision: Precision = "float32",
    peer_precision: Precision = "float32",
) -> None:
    """Print a Markdown table of milliseconds an image: the median of the rounds.

    Args:
        work: What to time. cosine_uap is five passes over 2,160 chips, from a process's start,
            beside a plain PyTorch loop. deepfool is beside Foolbox, and deepfool_uap beside ART.
        models: Built-in architectures. YOLOv3 has width 0.25, and the next multiple of 32 as size.
        sizes: Sides of the images.
        batch: Images a step.
        rounds: Turns that each side gets.
        settings: Of PyTorch, each on top of those before it. The fastest counts.
        precision: Ours, for training and for gradient attacks.
        peer_precision: PyTorch's, for the same.
    """
    print("| Work | Model | Size | Ours | Peer | Speed-up | Peer's setting ", end="")
    print("| First call, s | Peak GiB | Product, GFLOP/s | Our share |\n" + "|---" * 11 + "|")
    for kind in work:
        tasks = [task_of(kind, name, size, batch) for size in sizes for name in models]
        used = {"precision": precision, "peer_precision": peer_precision}
        used = {} if kind in ("inference", "noe") else used
        gains = [_compare(task._replace(**used), settings, rounds) for task in tasks if task]
        if gains:
            print(f"| {kind} | geometric mean | | | | {statistics.geometric_mean(gains):.2f}× |")


def task_of(work: Work, model: str, size: int, batch: int) -> Task | None:
    rng, detects = np.random.default_rng(0), model == "yolov3"
    if (model == "aconvnet" and size != _SMALL) or (
        detects and work not in ("training", "inference", "noe")
    ):
        return None
    count, side = _WHOLE_RUN_CHIPS if work == "cosine_uap" else batch, size + detects * (-size % 32)
    labels = rng.integers(10, size=count, dtype=np.int32)
    if detects:
        corners = rng.uniform(0, side - 24, (count, 3, 2))
        labels = np.float32(np.c_[corners, corners + 24, np.zeros((count, 3, 1))])
    return Task(work, model, rng.random((count, side, side, 1), np.float32), labels)


def _compare(task: Task, settings: tuple[Setting, ...], rounds: int) -> float:
    with sides.process() as ours, sides.process() as peer:
        weights, logits = ours(_our_answers, task)
        expected, flops = peer(_peers_answers, task, weights)
        np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
        if task.work.startswith("deepfool"):  # they start from chips that the model gets right
            task = task._replace(labels=np.int32(logits.argmax(1)))
        if task.work == "cosine_uap":
            (ready, mine), (theirs, other) = _whole(_ours, task), _whole(_peers, task, weights, ())
            times, memory = [ready.warm, theirs.warm], [mine, other]
        else:
            ready, theirs = ours(_ours, task), peer(_peers, task, weights, settings)
            times = sides.in_turns([ours, peer], rounds)
            memory = [side(sides.peak_memory) for side in (ours, peer)]
        rate = ours(_product_rate)  # for each row, as a shared machine's speed drifts
    passes = {"df_uap": 2, "training": 3, "inference": 1, "noe": 8, "cosine_uap": 2.2}
    share = (
        f"{passes[task.work] * flops / times[0] / 1e6 / rate:.0%}" if task.work in passes else ""
    )
    print(
        f"| {task.work} | {task.model} | {task.images.shape[1]} | {times[0]:.2f} | {times[1]:.2f} "
        f"| {times[1] / times[0]:.2f}× | {theirs.setting} | {ready.first_call:.0f}; "
        f"{theirs.first_call:.0f} | {memory[0]:.1f}; {memory[1]:.1f} | {rate:.0f} | {share} |",
        flush=True,
    )
    return times[1] / times[0]


def _whole(start: Callable, task: Task, *arguments: object) -> tuple[Ready, float]:
    """Five passes in a new process, with its imports and compilation."""
    began = time.perf_counter()
    with sides.process() as side:
        ready, seconds = side(start, task, *arguments), time.perf_counter() - began
        each = 1000 * seconds / (5 * len(task.images))
        return Ready(ready.setting, seconds, each), side(sides.peak_memory)


def _product_rate() -> float:
    import jax_side

    return 2 * 2048**3 / sides.best_time(jax_side.product()) / 1e6


def _our_answers(task: Task) -> tuple[list[np.ndarray], np.ndarray]:
    import jax_side

    jax_side.start(task.work)
    model = jax_side.random_model(task.model, task.images.shape[1])
    return jax_side.weights_in_order(model), jax_side.logits(model, task.images[:32])


def _peers_answers(task: Task, weights: list[np.ndarray]) -> tuple[np.ndarray, int]:
    import torch_side

    model = torch_side.model_of(task, weights)
    return torch_side.logits(model, task.images[:32]), torch_side.flops(model, task.images)


def _ours(task: Task) -> Ready:
    import jax_side

    if task.work == "cosine_uap":
        jax_side.start(task.work)
        jax_side.whole_cosine_uap(task)
        return Ready("", 0, 0)
    return sides.keep_fastest({"": lambda: jax_side.prepare(task)})


def _peers(task: Task, weights: list[np.ndarray], settings: tuple[Setting, ...]) -> Ready:
    import torch_side

    if task.work == "cosine_uap":
        torch_side.whole_cosine_uap(task, weights)
        return Ready("plain loop", 0, 0)
    return sides.keep_fastest(torch_side.choices(task, weights, settings))


if __name__ == "__main__":
    tyro.cli(main)
