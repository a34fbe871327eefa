"""Run jobs in order of need, with progress bars."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from datetime import timedelta
from itertools import groupby
from queue import SimpleQueue

import jax
from rich import progress as bars

from fbua_jax.core.devices import is_leader
from fbua_jax.jobs.store import Job, Store
from fbua_jax.report import terminal

_KINDS = (
    "simulate",
    "copy",
    "train",
    "harden",
    "test",
    "measure",
    "choose",
    "craft",
    "attack",
    "tune",
    "score",
    "probe",
)
_LOG_SECONDS = 30
_MAX_SIDE_BY_SIDE = 4  # bounds memory: each job holds a model in training


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The jobs and all that they need, each once, kind by kind."""
    found: dict[Job, None] = {}

    def visit(job: Job) -> None:
        if job not in found:
            for need in job.needs:
                visit(need)
            found[job] = None

    for job in jobs:
        visit(job)
    return sorted(found, key=_stage)


def _stage(job: Job) -> tuple[int, bool]:
    return _KINDS.index(job.kind), job.solitary


def _length(job: Job) -> float:
    """A rough guess. A network of many layers is slow both to compile and to run."""
    return sum(count * len(jax.tree.leaves(own.shapes())) for own, count in job.passes.items())


def run_jobs(jobs: Iterable[Job], store: Store, side_by_side: bool = False) -> None:
    """Do what is not done. With `side_by_side`, each solitary job gets one device to itself."""
    console = terminal.console(stderr=True)
    console.quiet = not is_leader()
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        speed_estimate_period=3600,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as display:
        for (_, solitary), stage in groupby(in_order(jobs), _stage):
            if pending := [job for job in stage if not store.is_done(job)]:
                devices = jax.local_devices() if side_by_side and solitary else []
                _Stage(pending, store, display).run(devices[:_MAX_SIDE_BY_SIDE])


class _Stage:
    """Jobs of one kind, none of which needs another."""

    def __init__(self, jobs: list[Job], store: Store, display: bars.Progress) -> None:
        self.jobs, self.store, self.display = jobs, store, display
        self.bar = display.add_task(f"{jobs[0].kind}: {len(jobs)} to do", total=len(jobs))
        self.stopped = threading.Event()
        self.shares = dict.fromkeys(jobs, 0.0)
        self.began = self.logged = time.perf_counter()

    def run(self, devices: Sequence[jax.Device]) -> None:
        if len(devices) > 1:
            self._run_side_by_side(devices)
        else:
            for job in self.jobs:
                self._run_one(job)
        self.display.remove_task(self.bar)

    def _run_side_by_side(self, devices: Sequence[jax.Device]) -> None:
        free: SimpleQueue[jax.Device] = SimpleQueue()
        for device in devices:
            free.put(device)

        def run_on_free_device(job: Job) -> None:
            device = free.get()
            try:
                with jax.default_device(device):
                    self._run_one(job)
            finally:
                free.put(device)

        # Long jobs first, so that none is left to run alone at the end.
        jobs = sorted(self.jobs, key=_length, reverse=True)
        with ThreadPoolExecutor(len(devices)) as pool:
            try:
                for future in as_completed([pool.submit(run_on_free_device, j) for j in jobs]):
                    future.result()
            finally:
                self.stopped.set()

    def _run_one(self, job: Job) -> None:
        bar = self.display.add_task(f"  {job.label}", total=None)

        def progress(done: int, steps: int) -> None:
            if self.stopped.is_set():
                raise CancelledError
            self.shares[job] = done / steps
            self.display.update(bar, completed=done, total=steps if done else None)
            self.display.update(self.bar, completed=sum(self.shares.values()))
            if time.perf_counter() - self.logged > _LOG_SECONDS:
                self._log(f"{job.label} is at {done / steps:.0%}")

        progress(0, 1)
        self.store.run(job, progress)
        self.shares[job] = 1
        self.display.remove_task(bar)
        self._log(f"finished {job.label}")

    def _log(self, news: str) -> None:
        """Where there is no terminal to draw bars in."""
        self.logged, done = time.perf_counter(), sum(self.shares.values())
        if not self.display.console.is_terminal:
            left = clock((self.logged - self.began) * (len(self.jobs) / done - 1)) if done else "?"
            line = f"{self.jobs[0].kind} {done / len(self.jobs):.0%}, {left} left: {news}"
            self.display.console.print(line, soft_wrap=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
