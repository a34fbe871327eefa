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

from fbua_jax.core.devices import is_leader, mesh, on_cpu
from fbua_jax.jobs.store import Job, Store
from fbua_jax.report import terminal

_KINDS = (
    "simulate",
    "open",
    "train",
    "test",
    "measure",
    "choose",
    "craft",
    "attack",
    "tune",
    "score",
)
_LOG_SECONDS = 30
_WORTH_A_LINE = 1  # seconds
_MAX_SIDE_BY_SIDE = 4  # bounds memory: each job holds a model in training


def stages(jobs: Iterable[Job]) -> list[list[Job]]:
    """Group the jobs and all that they need, so that each needs only those of earlier groups."""
    ranks: dict[Job, tuple[int, int]] = {}

    def rank(job: Job) -> tuple[int, int]:
        if job not in ranks:
            after_needs = [(kind, depth + 1) for kind, depth in map(rank, job.needs)]
            ranks[job] = max([(_KINDS.index(job.kind), 0), *after_needs])
        return ranks[job]

    def stage(job: Job) -> tuple:
        return rank(job), job.kind, job.one_device

    for job in jobs:
        rank(job)
    return [list(group) for _, group in groupby(sorted(ranks, key=stage), stage)]


def _length(job: Job) -> float:
    """Guess how long a job takes. A network of many layers is slow both to compile and to run."""
    return sum(count * len(jax.tree.leaves(net.shapes())) for net, count in job.passes.items())


def run_jobs(jobs: Iterable[Job], store: Store) -> None:
    """Do the jobs that are not done. On a CPU, those that want one device run side by side."""
    side_by_side = on_cpu() and jax.process_count() == 1 and mesh().size > 1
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
        for stage in stages(jobs):
            if pending := [job for job in stage if not store.is_done(job)]:
                devices = jax.local_devices() if side_by_side and stage[0].one_device else []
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
        began = time.perf_counter()
        self.store.run(job, progress)
        self.shares[job] = 1
        self.display.remove_task(bar)
        if time.perf_counter() - began >= _WORTH_A_LINE:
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
