"""Run each side of a comparison in a process of its own, and let them take turns."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbua_jax.core.memory import keep_freed_memory
from fbua_jax.settings import Precision

ANCHOR = 24.0  # the side of all the detector's anchors
Run = Callable[[], int]  # does some of the work, waits for it, and returns the images done
_WORKER: dict[str, Run] = {}  # in each worker process: the work that it was given last


class Task(NamedTuple):
    work: str
    model: str
    images: np.ndarray
    labels: np.ndarray
    precision: Precision = "float32"


class Ready(NamedTuple):
    setting: str
    first_call: float  # seconds, compilation included
    warm: float  # milliseconds an image


@contextmanager
def process() -> Iterator[Callable[..., Any]]:
    """Peers get our commands' allocator settings too, which make PyTorch up to twice as fast."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def keep_fastest(settings: dict[str, Callable[[], Run]]) -> Ready:
    """Try each setting, and keep the fastest for `turn`."""
    best = None
    for name, prepare in settings.items():
        began, run = time.perf_counter(), prepare()
        run()
        first_call = time.perf_counter() - began
        ready = Ready(name, first_call, best_time(run) if len(settings) > 1 else 0)
        if best is None or ready.warm < best.warm:
            best, _WORKER["run"] = ready, run
    assert best
    return best


def best_time(run: Run) -> float:
    """In milliseconds an image."""
    return min(_timed(run) for _ in range(2))


def in_turns(sides: Sequence[Callable[..., Any]], rounds: int) -> list[float]:
    """Each side's median, in milliseconds an image."""
    turns = [[side(_turn) for side in sides] for _ in range(rounds)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def peak_memory() -> float:
    """Of this process, in GiB, on Linux. `getrusage` would count its parent's peak too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def _turn() -> float:
    time.sleep(0.1)  # the other side's threads spin for a moment after their work
    return _timed(_WORKER["run"])


def _timed(run: Run, seconds: float = 0.4) -> float:
    began, images = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        images += run()
    return 1000 * (time.perf_counter() - began) / images
