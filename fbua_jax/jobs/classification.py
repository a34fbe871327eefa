"""The task of classification: how chips are changed, scored and counted."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from fbua_jax import attacks
from fbua_jax.attacks.gradient_check import predicts_changes
from fbua_jax.attacks.searching import Sample
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Progress, Shape
from fbua_jax.data.streaming import Spill
from fbua_jax.evaluate import classify, conditions, metrics
from fbua_jax.evaluate.loop import Change
from fbua_jax.evaluate.metrics import Rates
from fbua_jax.jobs.datasets import Split
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.task import Task
from fbua_jax.jobs.trials import Trial

_SAMPLE, _CANDIDATES = 16, 256
_without_mean = jax.jit(Threat.without_mean, static_argnums=0)


def _delta(trial: Trial, made: np.ndarray | None, shape: Shape) -> np.ndarray | None:
    """Fit a δ to the shape and the budget. Controls are drawn at that shape."""
    threat = trial.threat or Threat(0)
    if trial.method.kind == "control":
        delta = attacks.control(trial.attack, jax.random.key(trial.seed or 0), shape, threat)
    elif made is not None:
        delta = threat.project(np.broadcast_to(resize(made, (shape[0], shape[1])), shape))
    else:
        return None
    centred = trial.condition == conditions.MEAN_REMOVED
    return np.asarray(_without_mean(threat, delta) if centred else delta)


def _labelled(trial: Trial, batch: Batch) -> Batch:
    """Label chips for the model under attack. A substitute's own answers serve as its labels."""
    if trial.substitute:
        return replace(batch, labels=trial.substitute.predictor(batch.images).argmax(-1))
    positions = trial.victim.labels_in(trial.victim.data.classes)
    return replace(batch, labels=(batch.labels[:, None] == positions).argmax(1))


def _sample(trial: Trial) -> Batch:
    chips = trial.split.load()
    rows = np.linspace(0, len(chips) - 1, _SAMPLE).astype(int)
    return _labelled(trial, Batch(chips.images[rows], chips.labels[rows], ids=rows))


def _misleads(trial: Trial) -> bool:
    victim, rng = trial.victim, np.random.default_rng(0)
    chips = trial.split.load().relabelled(victim.classes)
    sample = Sample.draw(victim.predictor, chips, _CANDIDATES, rng)
    threat = trial.threat or Threat(0)
    return not predicts_changes(victim.searched, victim.predictor, sample, threat, rng)


def _score(trial: Trial, change_for: Callable[[Shape], Change], progress: Progress) -> list[Arrays]:
    """Give each victim's answers in the data's labels, and its margins for the true ones.

    The chips that a per-image attack gets wrong are kept on disk, as making them again is slow.
    """
    chips, per_image = trial.split.load(), trial.method.kind == "per_image"
    shapes = [chips.images.shape[1:] if per_image else v.shape for v in trial.victims]
    changes = {shape: change_for(shape) for shape in dict.fromkeys(shapes)}
    positions = [victim.labels_in(chips.classes) for victim in trial.victims]
    parts: list[dict[str, list]] = [defaultdict(list) for _ in trial.victims]
    mistaken = Spill(chips.images.shape[1:]) if per_image and not trial.substitute else None
    for batch in classify.blocks(chips.images, chips.labels, progress):
        given = _labelled(trial, batch) if per_image else batch
        changed = {shape: change(given) for shape, change in changes.items()}
        for victim, shape, labels, part in zip(
            trial.victims, shapes, positions, parts, strict=True
        ):
            logits = classify.checked(victim.predictor(changed[shape]))
            answers = labels[logits.argmax(-1)].astype(np.int32)
            truth = (batch.labels[:, None] == labels).argmax(1)
            part["predictions"].append(answers)
            part["margins"].append(metrics.margins(logits, truth))
            if per_image:
                part["changed"].append((changed[shape] != batch.images).any((1, 2, 3)))
            if mistaken and victim is trial.victim:
                mistaken.add(changed[shape][answers != batch.labels])
                part["mistaken_rows"].append(batch.ids[answers != batch.labels])
    results = [{name: np.concatenate(each) for name, each in part.items()} for part in parts]
    if mistaken:
        results[0]["mistaken"] = mistaken.mapped()
    return results


def _rates(trial: Trial, arrays: Arrays, clean: Arrays) -> Rates:
    labels = trial.split.load().labels
    right, was_right = arrays["predictions"] == labels, clean["predictions"] == labels
    return chip_rates(trial.split, right, None if trial == trial.clean else was_right)


def chip_rates(split: Split, right: np.ndarray, was_right: np.ndarray | None) -> Rates:
    """Count accuracy, and fooling among the chips that were right. Clean chips have no fooling."""
    chips = split.load()
    of_class = {name: chips.labels == label for label, name in enumerate(chips.classes)}
    if was_right is None:
        by_class = {("accuracy", name): right[rows] for name, rows in of_class.items()}
        return metrics.known_rates({("accuracy", ""): right} | by_class)
    by_class = {("fooling", name): ~right[rows & was_right] for name, rows in of_class.items()}
    return metrics.known_rates(
        {("fooling", ""): ~right[was_right], ("accuracy", ""): right} | by_class
    )


CLASSIFICATION = Task(
    delta=_delta,
    adding=lambda trial, delta: conditions.change_under(trial.condition, delta, trial.seed or 0),
    attacking=classify.attacking,
    attack_threat=lambda threat: threat,
    sample=_sample,
    misleads=_misleads,
    score=_score,
    rates=_rates,
)
