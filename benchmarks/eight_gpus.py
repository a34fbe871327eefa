"""What the paper presets would do on eight H100s, found with no GPU. `gpu.py --compile` runs it.

Eight CPU devices stand in while the library plans as it does for GPUs. Nothing is timed, and no
kernel is autotuned, so cuDNN may want more memory than is found here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import h100
import jax
import numpy as np
from jax.tree_util import Partial

from fbua_jax import Batch, Threat, models
from fbua_jax.attacks.crafting import steps_of
from fbua_jax.core.devices import using
from fbua_jax.evaluate import classify, detect, loop
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.schedule import Schedule, cost, schedule, stages
from fbua_jax.jobs.store import Job
from fbua_jax.jobs.trials import Trial
from fbua_jax.studies.options import ShipOptions, TransferOptions
from fbua_jax.studies.ships import run as ships
from fbua_jax.studies.ships import setup as ships_setup
from fbua_jax.studies.transfer import run as transfer
from fbua_jax.studies.transfer import setup as transfer_setup
from fbua_jax.train import steps as training
from fbua_jax.train.loop import STEPS_PER_CALL

DEVICES, MOST_GB, LEAST_SHARE = 8, 16, 0.85


def within_bounds(names: Sequence[str], mstar: Path | None, ssdd: Path | None) -> bool:
    """Print each figure, and return whether all are within their bounds."""
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with TemporaryDirectory() as out, patch("jax.default_backend", lambda: "gpu"):
        chips = TransferOptions(preset="paper", out=Path(out), mstar=mstar and str(mstar))
        scenes = ShipOptions(preset="paper", out=Path(out), ssdd=ssdd and str(ssdd))
        plans = transfer_setup.prepare(chips), ships_setup.prepare(scenes)
        print("| Study | Jobs | On several GPUs | Replicated | Busy | Real rows |")
        print("|---|--:|--:|--:|--:|--:|")
        passed = [
            _counts("transfer", plans[0], partial(transfer.jobs, options=chips)),
            _counts("ships", plans[1], partial(ships.jobs, options=scenes)),
        ]
        print("\n| Model | Step | GB on one GPU |\n|---|---|--:|")
        for plan in plans:
            for victim in (each for each in plan.victims if each.name in names):
                for step, gigabytes in _memory(victim, plan):
                    print(f"| {victim.name} | {step} | {gigabytes:.1f} |", flush=True)
                    passed.append(gigabytes <= MOST_GB)
    return all(passed)


def _counts(name: str, plan: Any, jobs_of: Any) -> bool:
    trials: dict[Job, Trial] = {}
    planned = plan.engine.job

    def noted(trial: Trial, *rest: Any) -> Job:
        trials[job := planned(trial, *rest)] = trial
        return job

    with patch.object(plan.engine, "job", noted):
        schedules: list[Schedule] = [schedule(stage, DEVICES) for stage in stages(jobs_of(plan))]
    widths = {job: width for each in schedules for job, width in each.widths.items()}
    busy = sum(map(cost, widths)) / DEVICES / sum(each.duration for each in schedules)
    wide = [job for job, width in widths.items() if width > 1]
    replicated = sum(job.kind == "craft" and job.one_device for job in wide)
    rows = [
        _rows(victim.network, trial.split, widths[job])
        for job, trial in trials.items()
        for victim in trial.victims
        if job in widths
    ]
    real = np.divide(*np.sum(rows, 0))
    print(f"| {name} | {len(widths)} | {len(wide)} | {replicated} | {busy:.0%} | {real:.0%} |")
    return not replicated and min(busy, real) >= LEAST_SHARE


@cache
def _rows(network: models.Network, split: Any, width: int) -> tuple[int, int]:
    """The real rows, and all rows, that the scoring loop hands to the devices for a split."""
    masks, model = [], network.bind({}, ())

    def counting(function: Any, model: Any, batch: Batch) -> np.ndarray:
        masks.append(batch.mask)
        return np.zeros((len(batch), 1, 6))

    with patch.object(loop, "spread", lambda _: counting), using(jax.devices()[:width]):
        if network.detects and not split.needs:
            detect.found_in(split.load(), detect.finder(model, 1))
        elif not network.detects:  # a split that a job has yet to choose has only its size
            blank = np.broadcast_to(np.float32(0), (split.size, *network.shape))
            classify.scores([classify.predictor(model)], blank)
    return sum(map(np.sum, masks)), sum(map(len, masks))


def _memory(victim: OpenModel, plan: Any) -> Iterator[tuple[str, float]]:
    """Each kind of step with its whole batch on one GPU, which is the most that any gets."""
    network, key, threat = victim.network, jax.random.key(0), Threat()
    model = network.bind(network.shapes(), victim.classes)
    exact = jax.eval_shape(models.freeze, model)
    searched = jax.eval_shape(partial(models.freeze, precision=victim.precision), model)

    def batch(*rows: int) -> Batch:
        labels = (victim.data.test.load().most_boxes, 5) if network.detects else ()
        return Batch(
            jax.ShapeDtypeStruct((*rows, *network.shape), np.float32),
            np.zeros((*rows, *labels), np.float32 if labels else np.int32),
        )

    recipe = replace(plan.preset.recipe, precision=victim.precision)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model)
    steps = training.steps_of(network, recipe)
    rates, batches = np.zeros(STEPS_PER_CALL, np.float32), batch(STEPS_PER_CALL, recipe.batch)
    yield "training", h100.gigabytes(steps, training.start(zeros, recipe), key, rates, batches)
    call = batch(model.micro_batch)
    scoring = detect.detections(100) if network.detects else classify.logits_of
    if network.detects:
        call = replace(call, extent=np.zeros((model.micro_batch, 2), np.int32))
    yield "scoring", h100.gigabytes(loop.over_rows, Partial(scoring), exact, call)
    for name in plan.preset.attacks:
        method = plan.methods[name]
        attack = method.built(threat)
        if method.kind == "universal":
            state, batches = attack.init(key, network.shape), batch(2, method.crafting.batch)
            steps = steps_of(attack.step, None)
            yield name, h100.gigabytes(steps, state, False, 2, searched, batches)
        else:
            given = searched if method.needs == "gradients" else exact
            by_row = loop.attacking(attack, key, threat.eps)
            yield name, h100.gigabytes(loop.over_rows, by_row, given, call)
