"""Run an audit's trials on each model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fbua_jax.auditing.plan import Plan, scored_splits
from fbua_jax.auditing.scene_verdict import SceneVerdict
from fbua_jax.auditing.verdict import ACCURACY, CLEAR_GAP, Verdict
from fbua_jax.errors import require
from fbua_jax.evaluate import conditions
from fbua_jax.jobs import detection
from fbua_jax.jobs.engine import Engine
from fbua_jax.jobs.models import LIKELY_CAUSES, OpenModel
from fbua_jax.jobs.runner import run_jobs
from fbua_jax.jobs.trials import Trial, on_test_split
from fbua_jax.settings import show_size

_DOUBTFUL = 0.9  # below this clean accuracy, transposed chips are tried
_COVERED = 0.75  # of the targets' brightest pixels, for the mask to count as hiding them
_SAMPLE = 256


def examine(models: Sequence[OpenModel], plan: Plan, engine: Engine) -> list[Verdict]:
    """Score the models on clean chips first, so that one that is plainly wrong costs no search."""
    run_jobs([job for model in models for job in model.data.test.needs], engine.store)
    splits = scored_splits(models, plan.options.limit, plan.options.seed)
    clean = [Trial((model,), split) for model, split in zip(models, splits, strict=True)]
    engine.run(clean)
    for trial in clean:
        _require_something_to_fool(trial, engine)
    transferred, verdicts = plan.transferred(engine.store), []
    samples = {
        rung: scored_splits(models, count, plan.options.seed)
        for rung, count in plan.samples.items()
        if count < splits[0].size
    }
    for place, trial in enumerate(clean):
        probes, untested = (
            {} if plan.detects else _probes(trial, engine),
            plan.untested(trial.victim),
        )
        trials = plan.trials(
            trial, {rung: each[place] for rung, each in samples.items()}, transferred
        )
        engine.run([*probes.values(), *[each for of_rung in trials.values() for each in of_rung]])
        whole = [rung for rung in plan.usual if rung not in untested]
        kind = SceneVerdict if plan.detects else Verdict
        verdicts.append(kind(engine, trial, probes, trials, whole, untested))
    return verdicts


def _require_something_to_fool(clean: Trial, engine: Engine) -> None:
    model, rates = clean.victim, engine.rates(clean)
    if model.detects:
        require(
            rates["recall", ""].value,
            f"{model.name} finds no held-out ship with a score of {model.threshold:g} or more "
            f"(--threshold), so there is nothing to fool. Its AP50 is {rates['ap50', ''].value:.1%}"
            f". {model.feeding} {detection.LIKELY_CAUSES}",
        )
    else:
        require(
            rates[ACCURACY].value,
            f"{model.name} gets no held-out chip right, so there is nothing to fool. "
            + LIKELY_CAUSES,
        )


def with_resizing_tried(verdict: Verdict, resized: OpenModel) -> Verdict:
    """Compare a model fed stretched crops with the same model fed whole chips at that size."""
    engine, model = verdict.engine, verdict.model
    engine.run(trials := [on_test_split(model), on_test_split(resized)])
    stretched, whole = (engine.rates(trial)[ACCURACY] for trial in trials)
    if whole.low <= stretched.high + CLEAR_GAP:
        return verdict
    size, crop = (
        show_size(s).replace(" ×", "") for s in (model.enlarged or 0, model.data.preprocessing.size)
    )
    misfed = (
        f"{model.name} gets {stretched.value:.1%} of stretched crops right, but {whole.value:.1%} "
        f"of whole chips. Pass --resize {size} for those, or --crop {crop} to confirm the crop."
    )
    return replace(verdict, misfed=misfed)


def _probes(clean: Trial, engine: Engine) -> dict[str, Trial]:
    """Clean chips under the conditions that can explain a model's figures."""
    images, external = clean.split.load().images, clean.victim.external
    sample = images[np.linspace(0, len(images) - 1, min(len(images), _SAMPLE)).astype(int)]
    is_doubtful = engine.rates(clean)[ACCURACY].value < _DOUBTFUL
    wanted = {
        conditions.MASKED: min(images.shape[1:3]) > 2
        and conditions.share_masked(sample) >= _COVERED,
        conditions.TRANSPOSED: is_doubtful and images.shape[1] == images.shape[2],
        conditions.REPEATED: bool(external and external.random),
    }
    return {name: replace(clean, condition=name) for name, is_wanted in wanted.items() if is_wanted}
