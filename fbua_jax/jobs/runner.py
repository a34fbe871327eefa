"""Run jobs in order of need, with progress bars."""

import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Future,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from contextlib import nullcontext
from datetime import timedelta

import jax
from rich import progress as bars

from fbua_jax.core.devices import is_leader, mesh, using
from fbua_jax.jobs.schedule import schedule, stages
from fbua_jax.jobs.store import Job, Store
from fbua_jax.report import terminal

_LOG_SECONDS = 30
_WORTH_A_LINE = 1  # seconds


def run_jobs(jobs: Iterable[Job], store: Store) -> None:
    """Do the jobs that are not done. On one host, those that need few devices run side by side."""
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
                _Stage(pending, store, display).run()


class _Stage:
    """Jobs of one kind, none of which needs another."""

    def __init__(self, jobs: list[Job], store: Store, display: bars.Progress) -> None:
        self.jobs, self.store, self.display = jobs, store, display
        self.bar = display.add_task(f"{jobs[0].kind}: {len(jobs)} to do", total=len(jobs))
        self.stopped = threading.Event()
        self.shares = dict.fromkeys(jobs, 0.0)
        self.began = self.logged = time.perf_counter()

    def run(self) -> None:
        if jax.process_count() > 1:
            for job in self.jobs:
                self._run_one(job)
        else:
            devices = list(mesh().devices)
            planned = schedule(self.jobs, len(devices))
            self._run_on(devices[: planned.devices], planned.widths)
        self.display.remove_task(self.bar)

    def _run_on(self, devices: list[jax.Device], widths: Mapping[Job, int]) -> None:
        every = mesh().size

        def run(job: Job, group: list[jax.Device]) -> list[jax.Device]:
            # A default device is in the key of each compiled program, so none is set needlessly.
            with using(group) if len(group) < every else nullcontext():
                self._run_one(job)
            return group

        if min(widths.values()) == len(devices):  # in this thread, where Ctrl-C stops it at once
            for job in widths:
                run(job, devices)
            return
        free, running = devices, set[Future]()
        with ThreadPoolExecutor(len(devices)) as pool:
            try:
                for job, width in widths.items():
                    while len(free) < width:
                        ended, running = wait(running, return_when=FIRST_COMPLETED)
                        free = [*free, *[device for each in ended for device in each.result()]]
                    free = sorted(free, key=devices.index)  # the same group compiles only once
                    running.add(pool.submit(run, job, free[:width]))
                    free = free[width:]
                for future in as_completed(running):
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
