"""Finished jobs on disk, each under a hash of everything that it depends on."""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from filelock import FileLock, Timeout

from fbua_jax.core.devices import is_leader, leaders_answer
from fbua_jax.core.files import (
    digest,
    files_under,
    npz,
    read_json,
    read_npz,
    write_file,
    write_json,
)
from fbua_jax.core.types import Progress, silent
from fbua_jax.errors import require_readable_format
from fbua_jax.jobs.keys import Algorithm, key

FORMAT = 1
type Arrays = dict[str, Any]
_RECEIPT = "job.json"
_ARRAYS = "arrays.npz"
SCRATCH = "scratch"  # in a job's folder: survives a kill, and is removed when the job ends


@dataclass(frozen=True, eq=False)
class Job:
    """A piece of work: `make` fills a folder from `settings` and the folders of `needs`."""

    kind: str
    label: str
    settings: dict[str, Any]
    make: Callable[[Path, Progress], None]
    algorithms: tuple[Algorithm, ...] = ()  # the code that its result depends on
    needs: tuple[Job, ...] = ()
    passes: Mapping[Any, float] = field(default_factory=dict)  # forward passes, by network
    one_device: bool = False  # on a CPU, it runs best on one core, beside other such jobs
    widest: int | None = 1  # the most accelerators that it gains from; None for any number
    calls_back: bool = False  # it runs the user's Python code, so on accelerators it runs alone


def saving(compute: Callable[[Progress], Arrays]) -> Callable[[Path, Progress], None]:
    """The `make` of a job whose result is arrays. `Store.arrays` reads them back."""

    def make(folder: Path, progress: Progress) -> None:
        arrays = compute(progress)
        for name in [name for name, x in arrays.items() if isinstance(x, np.memmap)]:
            np.save(folder / name, arrays.pop(name))  # it may be larger than memory
        write_file(folder / _ARRAYS, npz(**arrays))

    return make


@cache
def environment() -> dict[str, Any]:
    """What computes the results: the backend, and the versions of the libraries."""
    libraries = "fbua-jax", "jax", "jaxlib", "flax", "optax", "numpy", "onnxruntime"
    versions = {name: version(name) for name in libraries}
    return {"backend": jax.default_backend(), "libraries": versions}


def _lock(file: Path, progress: Progress) -> AbstractContextManager:
    """Wait for another run in short spells, so that the wait is shown and can be stopped."""
    while True:
        try:
            return FileLock(file).acquire(timeout=1)
        except Timeout:
            progress(0, 1)


class _Finished(NamedTuple):
    folder: Path
    digest: str


class Store:
    """A folder of finished jobs. Running a job that it holds costs nothing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._finished: dict[Job, _Finished] = {}

    def arrays(self, job: Job) -> Arrays:
        folder = self.run(job)
        mapped = {file.stem: np.load(file, "r") for file in folder.glob("*.npy")}
        return read_npz(folder / _ARRAYS) | mapped

    def digest(self, job: Job) -> str:
        """A hash of what the job made."""
        self.run(job)
        return self._finished[job].digest

    def is_done(self, job: Job) -> bool:
        if job not in self._finished and all(map(self.is_done, job.needs)):
            receipt = self._place(job) / _RECEIPT
            if leaders_answer(is_leader() and receipt.exists()):
                fields = read_json(receipt)
                require_readable_format(fields["format"], FORMAT, receipt)
                self._finished[job] = _Finished(receipt.parent, fields["digest"])
        return job in self._finished

    def run(self, job: Job, progress: Progress = silent) -> Path:
        """Do the job and those that it needs, unless they are done, and return its folder."""
        for need in job.needs:
            self.run(need)
        if not self.is_done(job):
            place = self._place(job)
            place.parent.mkdir(parents=True, exist_ok=True)
            with _lock(place.with_suffix(".lock"), progress) if is_leader() else nullcontext():
                if not self.is_done(job):  # another run may have held the lock
                    self._make(job, place, progress)
                    self.is_done(job)
        return self._finished[job].folder

    def _make(self, job: Job, place: Path, progress: Progress) -> None:
        partial, began = place.with_suffix(".partial"), time.perf_counter()
        if is_leader():
            (partial / SCRATCH).mkdir(parents=True, exist_ok=True)
            for stale in set(partial.iterdir()) - {partial / SCRATCH}:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        job.make(partial, progress)
        if is_leader():
            made = [f for f in files_under(partial) if not f.is_relative_to(partial / SCRATCH)]
            receipt = {
                "format": FORMAT,
                "label": job.label,
                "digest": digest(*made),
                "seconds": round(time.perf_counter() - began, 2),
                **environment(),
            }
            write_json(partial / _RECEIPT, receipt)
            shutil.rmtree(place, ignore_errors=True)  # it has no receipt, so it is not whole
            partial.rename(place)
            shutil.rmtree(place / SCRATCH)

    def _place(self, job: Job) -> Path:
        inputs = [self._finished[need].digest for need in job.needs]
        return self.root / job.kind / key(job.settings, job.algorithms, inputs)
