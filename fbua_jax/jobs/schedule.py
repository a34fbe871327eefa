"""The order of jobs, and how many devices each gets."""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import jax

from fbua_jax.core.devices import on_cpu
from fbua_jax.jobs.store import Job
from fbua_jax.models.cost import multiply_adds
from fbua_jax.settings import Size, sides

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
_MOST_ON_A_CPU = 4  # jobs side by side, each of which holds a model in training
_LEAST_PIXELS = 12 * 224**2  # of a step on one accelerator; with fewer it waits on its links
_BUSY_ENOUGH = 0.9


class Schedule(NamedTuple):
    """Jobs in the order in which they start, each as soon as enough of `devices` are free."""

    widths: dict[Job, int]  # the devices that each takes
    devices: int

    @property
    def duration(self) -> float:
        """In units of `cost`, if a job on n devices ran n times as fast."""
        free = [0.0] * self.devices
        for job, width in self.widths.items():
            start = max(heapq.heappop(free) for _ in range(width))
            for _ in range(width):
                heapq.heappush(free, start + cost(job) / width)
        return max(free)


def stages(jobs: Iterable[Job]) -> list[list[Job]]:
    """Group the jobs and all that they need, so that each needs only those of earlier groups."""
    ranks: dict[Job, tuple[int, int]] = {}

    def rank(job: Job) -> tuple[int, int]:
        if job not in ranks:
            after_needs = [(kind, depth + 1) for kind, depth in map(rank, job.needs)]
            ranks[job] = max([(_KINDS.index(job.kind), 0), *after_needs])
        return ranks[job]

    def stage(job: Job) -> tuple:
        return rank(job), job.kind, job.one_device if on_cpu() else job.calls_back

    for job in jobs:
        rank(job)
    return [list(group) for _, group in groupby(sorted(ranks, key=stage), stage)]


def worth_sharing(batch: int, size: Size) -> int:
    """The most accelerators among which to share a step on so many images."""
    return max(batch * math.prod(sides(size)) // _LEAST_PIXELS, 1)


def cost(job: Job) -> float:
    """Estimate a job's work. On a CPU, many layers are what makes a network slow to compile."""
    weigh = (lambda net: len(jax.tree.leaves(net.shapes()))) if on_cpu() else multiply_adds
    return max(sum(count * weigh(network) for network, count in job.passes.items()), 1)


def schedule(stage: Sequence[Job], devices: int) -> Schedule:
    """Share devices among the jobs of one stage. Long jobs start first, so that none ends alone.

    On accelerators a job gets more than one only where they would otherwise stand idle.
    """
    if devices == 1 or (stage[0].calls_back and not on_cpu()):
        return Schedule(dict.fromkeys(stage, 1), 1)
    if on_cpu() and not stage[0].one_device:
        return Schedule(dict.fromkeys(stage, devices), devices)
    jobs = sorted(stage, key=cost, reverse=True)
    if on_cpu():
        return Schedule(dict.fromkeys(jobs, 1), min(devices, _MOST_ON_A_CPU))
    shortest = sum(map(cost, jobs)) / devices

    def lasting(longest: float) -> Schedule:
        widths = {
            job: min(math.ceil(cost(job) / longest), job.widest or devices, devices) for job in jobs
        }
        return Schedule(widths, devices)

    choices = [lasting(shortest * 2 ** (power / 4)) for power in range(12, -16, -1)]
    return min(choices, key=lambda choice: max(choice.duration, shortest / _BUSY_ENOUGH))
