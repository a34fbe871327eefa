"""The task of detection: how scenes are changed, scored and counted.

Under a root mean square, an attack that also suits classifiers is built for L-infinity, and its
change is then scaled to the budget, as in the NOE paper.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import numpy as np

from fbua_jax import attacks
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Progress, Shape, silent
from fbua_jax.data import Scenes
from fbua_jax.data.pixels import as_float
from fbua_jax.data.streaming import mapped_bytes
from fbua_jax.data.tiles import tiled
from fbua_jax.evaluate import detect
from fbua_jax.evaluate.detection_metrics import SIZES, Measures, measure, summarised
from fbua_jax.evaluate.loop import Change
from fbua_jax.evaluate.metrics import Rate, Rates, wilson
from fbua_jax.jobs.models import OpenModel
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.task import Task
from fbua_jax.jobs.trials import Trial

WITHOUT_DUPLICATES = "without duplicates"
LIKELY_CAUSES = (
    "Likely causes: too few epochs, ships too small for --size or --tile, scaling (--scale), or "
    "labels that do not fit the images."
)
_FEW_SCENES = 20  # too few for their resampling to give an interval
_STRIP = 256  # rows of a scene that are held as floats at once
_EXAMPLES = 4
_LEARNED = 0.3  # AP50


def example_rows(scenes: Scenes) -> np.ndarray:
    """Rows to show: evenly spaced among those with ships, and so not picked by any result."""
    rows = np.flatnonzero([len(scene.boxes) for scene in scenes.items])
    picked = np.arange(1, 2 * _EXAMPLES, 2) * len(rows) // (2 * _EXAMPLES)
    return np.unique(rows[picked]) if len(rows) else rows


def attacked(trial: Trial, change: Change, progress: Progress) -> Scenes:
    """Change the trial's scenes, labelled for the model under attack."""
    scenes = trial.split.load().relabelled(trial.target.classes)
    if trial.method.kind == "clean":
        return scenes
    # An audit holds every scene to the budget. The ship study reports the RMS that was used.
    threat = trial.threat if trial.victim.data.audited else None
    return detect.changed(scenes, change, progress, threat)


def kept_scenes(trial: Trial, arrays: Arrays) -> Scenes:
    """The scenes that a per-image attack made in an audit, mapped from the store."""
    scenes, items, start = trial.split.load(), [], 0
    for scene, kind in zip(scenes.items, map(np.dtype, arrays["types"]), strict=True):
        end = start + scene.image.size * kind.itemsize
        image = np.frombuffer(arrays["kept"][start:end], kind).reshape(scene.image.shape)
        items.append(replace(scene, image=image))
        start = end
    return replace(scenes, items=tuple(items))


def _delta(trial: Trial, made: np.ndarray | None, shape: Shape) -> np.ndarray | None:
    """Under a root mean square, a control is drawn for each scene, and scaled to it."""
    if trial.method.kind != "control" or not trial.threat or trial.threat.norm == "l2":
        return made
    key = jax.random.key(trial.seed or 0)
    return np.asarray(attacks.control(trial.attack, key, shape, trial.threat))


def _sample(trial: Trial) -> Batch:
    scenes = tiled(trial.split.load().relabelled(trial.target.classes))
    canvas, rows = next(iter(scenes.by_canvas().items()))
    return detect.letterbox(scenes, rows[:_EXAMPLES], canvas)


def _rms(before: np.ndarray, after: np.ndarray) -> float:
    strips = (slice(top, top + _STRIP) for top in range(0, len(before), _STRIP))
    squares = [np.square(as_float(after[rows]) - as_float(before[rows])).sum() for rows in strips]
    return float(np.sqrt(np.sum(squares, dtype=float) / before.size))


def _score(trial: Trial, change_for: Callable[[Shape], Change], progress: Progress) -> list[Arrays]:
    """Give each victim's detections and measures. Boxes are in the files' pixels, as in COCO."""
    is_slow, split = trial.method.kind == "per_image", trial.split
    changed = attacked(trial, change_for(trial.victim.shape), progress if is_slow else silent)
    pairs = zip(split.load().items, changed.items, strict=True)
    rms = np.array(
        [0.0 if new.image is old.image else _rms(old.image, new.image) for old, new in pairs]
    )
    shared: Arrays = {"rms": rms, "changed": rms > 0}
    if not trial.victim.data.audited:
        for row in () if split.part else example_rows(changed):
            shared[f"example{row}"] = changed.items[row].pixels.astype(np.float16)
    elif is_slow:
        images = [scene.image for scene in changed.items]
        shared |= {"kept": mapped_bytes(images), "types": np.array([x.dtype.name for x in images])}
    every = np.arange(split.size)
    views = {"": every} | ({WITHOUT_DUPLICATES: np.delete(every, split.seen)} if split.seen else {})
    results = []
    for victim in trial.victims:
        limit = tiled(changed).most_detections
        raw = detect.found_in(changed, victim.finder(limit), silent if is_slow else progress)
        in_files = [s.in_file_pixels(rows) for s, rows in zip(changed.items, raw, strict=True)]
        found = detect.stacked(in_files, limit)
        results.append(arrays := {"detections": found, **shared})
        for view, rows in views.items():
            measures = measured(victim, split.load().take(rows), found[rows])
            arrays |= {f"{name}{view}": array for name, array in measures._asdict().items()}
    return results


def measured(victim: OpenModel, scenes: Scenes, found: Iterable[np.ndarray]) -> Measures:
    """Score a victim's detections, whose unused rows score 0."""
    truths = [scene.truth() for scene in scenes.relabelled(victim.classes).items]
    return measure(truths, [rows[rows[:, 5] > 0] for rows in found], victim.threshold)


def stored_measures(arrays: Arrays, view: str = "") -> Measures:
    return Measures(*[arrays[f"{name}{view}"] for name in Measures._fields])


def scene_rates(measures: Measures, clean: Measures | None, view: str = "") -> Rates:
    """AP overall and by size, precision and recall; and the share of `clean`'s finds lost."""
    found: dict[tuple[str, str], Rate | None] = {}
    for row, size in enumerate(SIZES[:1] if view else SIZES):
        found["ap50", view or size] = _with_interval(measures.ap50[row], measures)
        found["ap", view or size] = _with_interval(measures.ap[row], measures)
    found["precision", view], found["recall", view] = measures.precision(), measures.recall()
    if clean:
        found["success", view] = measures.success(clean)
    return {key: rate for key, rate in found.items() if rate}


def _with_interval(figures: np.ndarray, measures: Measures) -> Rate | None:
    """With few scenes, the interval is at least that of a share of their ships."""
    rate = summarised(figures, len(measures.claims))
    if not rate or rate.n >= _FEW_SCENES:
        return rate
    least = wilson(rate.value, len(measures.found))
    return rate._replace(low=min(rate.low, least.low), high=max(rate.high, least.high))


def mean_by_scene(values: np.ndarray) -> Rate:
    """The mean of a quantity that is never negative, with its 95% interval."""
    mean, half = float(values.mean()), 1.96 * float(values.std()) / len(values) ** 0.5
    return Rate(mean, max(mean - half, 0), mean + half, len(values))


def _rates(trial: Trial, arrays: Arrays, clean: Arrays) -> Rates:
    rates: Rates = {}
    is_changed = trial != trial.clean
    for view in ["", WITHOUT_DUPLICATES][: 1 + bool(trial.split.seen)]:
        before = stored_measures(clean, view) if is_changed else None
        rates |= scene_rates(stored_measures(arrays, view), before, view)
    return rates | ({("rms", ""): mean_by_scene(arrays["rms"])} if is_changed else {})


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


def is_weak(ap50: float) -> bool:
    return ap50 < _LEARNED


def warning(trial: Trial, rates: Rates) -> str | None:
    """Say so if a detector has hardly learned."""
    if ("ap50", "") not in rates or not is_weak(rates["ap50", ""].value):
        return None
    return (
        f"{trial.victim.name}, trained on {trial.victim.trained_on}, finds few ships: AP50 "
        f"{rates['ap50', ''].value:.1%} on clean scenes. {LIKELY_CAUSES}"
    )


DETECTION = Task(
    delta=_delta,
    adding=lambda trial, delta: (lambda b: b.images) if delta is None else detect.adding(delta),
    attacking=detect.attacking,
    attack_threat=lambda threat: Threat(threat.eps),
    sample=_sample,
    misleads=lambda trial: False,  # only a gradient of zero is noticed
    score=_score,
    rates=_rates,
    corrupting=detect.corrupting,
)
