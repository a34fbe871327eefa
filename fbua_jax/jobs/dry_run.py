"""List a study's jobs, and estimate from a short trial how long the rest would take here."""

import time
from collections.abc import Iterable
from functools import cache
from itertools import chain

import jax
import numpy as np

from fbua_jax import evaluate, models
from fbua_jax.jobs.runner import clock
from fbua_jax.jobs.schedule import stages
from fbua_jax.jobs.store import Job, Store
from fbua_jax.settings import sides


def describe(jobs: Iterable[Job], store: Store) -> str:
    """List the jobs, each as done or with the time that it would take."""
    pass_time = cache(_seconds_per_pass)
    lines, left = [], []
    for job in chain(*stages(jobs)):
        if not (done := store.is_done(job)):
            left.append(sum(pass_time(network) * count for network, count in job.passes.items()))
        state = "done" if done else f"to do {clock(left[-1])}"
        lines.append(f"{state:<15} {job.kind:<9} {job.label}")
    return "\n".join(
        [
            *lines,
            f"{len(lines)} jobs: {len(lines) - len(left)} done, {len(left)} to do. "
            f"Estimated time: {clock(sum(left))}, without compilation.",
        ]
    )


def _seconds_per_pass(network: models.Network) -> float:
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), network.shapes())
    model = models.freeze(network.bind(blank, ()))
    predict = evaluate.predictor(model)
    images = np.asarray(network.blank(evaluate.call_size(model, *sides(network.size))))
    predict(images)
    began = time.perf_counter()
    predict(images)
    return (time.perf_counter() - began) / len(images)
