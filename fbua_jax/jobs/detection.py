"""The task of detection: how scenes are changed, scored and counted.

Attacks are built for L-infinity, and their changes then scaled to the trial's root mean square.
"""

from collections.abc import Callable

import numpy as np

from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Progress, Shape
from fbua_jax.data import Scenes
from fbua_jax.evaluate import detect
from fbua_jax.evaluate.detection_metrics import SIZES, Measures, measure, summarised
from fbua_jax.evaluate.loop import Change
from fbua_jax.evaluate.metrics import Rate, Rates
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.task import Task
from fbua_jax.jobs.trials import Trial

WITHOUT_DUPLICATES = "without duplicates"
_EXAMPLES = 4
_LEARNED = 0.3  # AP50


def example_rows(scenes: Scenes) -> np.ndarray:
    """Rows to show: evenly spaced among those with ships, and so not picked by any result."""
    rows = np.flatnonzero([len(scene.boxes) for scene in scenes.items])
    return np.unique(rows[np.arange(1, 2 * _EXAMPLES, 2) * len(rows) // (2 * _EXAMPLES)])


def attacked(trial: Trial, change: Change, progress: Progress) -> Scenes:
    """Change the trial's scenes, labelled for the model under attack."""
    scenes = trial.split.load().relabelled(trial.target.classes)
    return scenes if trial.method.kind == "clean" else detect.changed(scenes, change, progress)


def _sample(trial: Trial) -> Batch:
    scenes = trial.split.load().relabelled(trial.target.classes)
    canvas, rows = next(iter(scenes.by_canvas().items()))
    return detect.letterbox(scenes, rows[:_EXAMPLES], canvas)


def _score(trial: Trial, change_for: Callable[[Shape], Change], progress: Progress) -> list[Arrays]:
    """Give each victim's detections and measures. Boxes are in the files' pixels, as in COCO."""
    changed, split = attacked(trial, change_for(trial.victim.shape), progress), trial.split
    pairs = zip(split.load().items, changed.items, strict=True)
    rms = np.array([np.sqrt(np.mean((new.image - old.image) ** 2)) for old, new in pairs])
    shared: Arrays = {"rms": rms, "changed": rms > 0}
    for row in () if split.part else example_rows(changed):
        shared[f"example{row}"] = changed.items[row].image.astype(np.float16)
    every = np.arange(split.size)
    views = {"": every} | ({WITHOUT_DUPLICATES: np.delete(every, split.seen)} if split.seen else {})
    results = []
    for victim in trial.victims:
        scenes = split.load().relabelled(victim.classes).items
        raw = zip(scenes, detect.detect(victim.model, changed), strict=True)
        found = np.array([scene.in_file_pixels(boxes) for scene, boxes in raw], np.float32)
        results.append(arrays := {"detections": found, **shared})
        for view, rows in views.items():
            scored = [found[row][found[row, :, 5] > 0] for row in rows]
            measures = measure([scenes[row].truth() for row in rows], scored)
            arrays |= {f"{name}{view}": array for name, array in measures._asdict().items()}
    return results


def _measures(arrays: Arrays, view: str) -> Measures:
    return Measures(*[arrays[f"{name}{view}"] for name in Measures._fields])


def _rates(trial: Trial, arrays: Arrays, clean: Arrays) -> Rates:
    found: dict[tuple[str, str], Rate | None] = {}
    for view in ["", WITHOUT_DUPLICATES][: 1 + bool(trial.split.seen)]:
        measures = _measures(arrays, view)
        for row, size in enumerate(SIZES[:1] if view else SIZES):
            found["ap50", view or size] = summarised(measures.ap50[row], len(measures.claims))
            found["ap", view or size] = summarised(measures.ap[row], len(measures.claims))
        found["precision", view], found["recall", view] = measures.precision(), measures.recall()
        if trial != trial.clean:
            found["success", view] = measures.success(_measures(clean, view))
    if trial != trial.clean:
        used, mean = arrays["rms"], float(arrays["rms"].mean())
        half = 1.96 * float(used.std()) / len(used) ** 0.5
        found["rms", ""] = Rate(mean, max(mean - half, 0), mean + half, len(used))
    return {key: rate for key, rate in found.items() if rate}


def sentence(trial: Trial, rates: Rates) -> str:
    """State a detector's clean AP50."""
    ap50, without = rates["ap50", ""], rates.get(("ap50", WITHOUT_DUPLICATES))
    text = (
        f"{trial.victim.name}: AP50 {ap50.value:.1%} on {ap50.n:,} clean held-out scenes of "
        f"{trial.split.dataset} (95% interval {ap50.low:.1%} to {ap50.high:.1%})"
    )
    if without:
        text += f", and {without.value:.1%} without the {len(trial.split.seen)} that it trained on"
    return f"{text}."


def warning(trial: Trial, rates: Rates) -> str | None:
    """Say so if a detector has hardly learned."""
    if ("ap50", "") not in rates or rates["ap50", ""].value >= _LEARNED:
        return None
    return (
        f"{trial.victim.name}, trained on {trial.victim.trained_on}, finds few ships: AP50 "
        f"{rates['ap50', ''].value:.1%} on clean scenes. Likely causes: too few epochs, ships "
        "too small for --size, scaling (--scale), or labels that do not fit the images."
    )


DETECTION = Task(
    delta=lambda trial, made, shape: made,  # controls are drawn for each scene
    adding=lambda trial, delta: (lambda b: b.images) if delta is None else detect.adding(delta),
    attacking=detect.attacking,
    attack_threat=lambda threat: Threat(threat.eps),
    sample=_sample,
    misleads=lambda trial: False,  # only a gradient of zero is noticed
    score=_score,
    rates=_rates,
)
