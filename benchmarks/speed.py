"""Time our loops beside their peers: `python benchmarks/speed.py`, on an idle machine.

Each side runs in a process of its own, and they take turns, so that a slow spell of the machine
falls on both. Before any timing, their outputs on shared weights must agree.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import product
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
    precision: tuple[Precision, ...] = get_args(Precision),
    peer_precision: tuple[Precision, ...] = get_args(Precision),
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
        precision: Ours, for training and for gradient attacks. Each is a side of its own.
        peer_precision: PyTorch's, for the same.
    """
    print("| Work | Model | Size | Side | Time | Setting | First call, s | Peak GiB ", end="")
    print("| Product, GFLOP/s | Share of that |\n" + "|---" * 10 + "|")
    for kind in work:
        tasks = filter(None, (task_of(kind, n, size, batch) for size in sizes for n in models))
        exact = kind in ("inference", "noe")
        ours = ("float32",) if exact else precision
        # The plain PyTorch loop has no bfloat16 form.
        theirs = ("float32",) if exact or kind == "cosine_uap" else peer_precision
        times = [_compare(task, ours, theirs, settings, rounds) for task in tasks]
        for mine, other in product(ours, theirs) if times else ():
            gain = statistics.geometric_mean(t["peer", other] / t["ours", mine] for t in times)
            print(f"| {kind} | geometric mean | | ours in {mine}, peer in {other} | {gain:.2f}× |")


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


def _compare(
    task: Task,
    precisions: Sequence[Precision],
    peer_precisions: Sequence[Precision],
    settings: tuple[Setting, ...],
    rounds: int,
) -> dict[tuple[str, Precision], float]:
    """Print a row for each side, and return their times."""
    names = [*[("ours", p) for p in precisions], *[("peer", p) for p in peer_precisions]]
    with ExitStack() as stack:
        processes = [stack.enter_context(sides.process()) for _ in names]
        weights, logits = processes[0](_our_answers, task)
        expected, flops = processes[-1](_peers_answers, task, weights)
        np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
        for process in processes[1 : len(precisions)]:
            process(_start_ours, task)
        if task.work.startswith("deepfool"):  # they start from chips that the model gets right
            task = task._replace(labels=np.int32(logits.argmax(1)))
        starts = [(_ours, task._replace(precision=p)) for p in precisions]
        starts += [(_peers, task._replace(precision=p), weights, settings) for p in peer_precisions]
        if task.work == "cosine_uap":
            readies, memory = zip(*[_whole(*start) for start in starts], strict=True)
            times = [ready.warm for ready in readies]
        else:
            readies = [process(*start) for process, start in zip(processes, starts, strict=True)]
            times = sides.in_turns(processes, rounds)
            memory = tuple(process(sides.peak_memory) for process in processes)
        rate = processes[0](_product_rate)  # for each model, as a shared machine's speed drifts
    passes = {"df_uap": 2, "training": 3, "inference": 1, "noe": 8, "cosine_uap": 2.2}
    for name, took, ready, peak in zip(names, times, readies, memory, strict=True):
        share = (
            f"{passes[task.work] * flops / took / 1e6 / rate:.0%}" if task.work in passes else ""
        )
        print(
            f"| {task.work} | {task.model} | {task.images.shape[1]} | {', '.join(name)} "
            f"| {took:.2f} | {ready.setting} | {ready.first_call:.0f} | {peak:.1f} | {rate:.0f} "
            f"| {share} |",
            flush=True,
        )
    return dict(zip(names, times, strict=True))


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


def _start_ours(task: Task) -> None:
    import jax_side

    jax_side.start(task.work)


def _our_answers(task: Task) -> tuple[list[np.ndarray], np.ndarray]:
    import jax_side

    _start_ours(task)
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
