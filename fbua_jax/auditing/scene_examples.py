"""The changed scenes of a detector's audit: in the report with their boxes, and as files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fbua_jax.auditing.verdict import Verdict, WorstCase
from fbua_jax.data import Scene, Scenes
from fbua_jax.data.dataset import Layout
from fbua_jax.data.detection.writing import encode_scenes
from fbua_jax.data.pixels import as_float
from fbua_jax.data.tiles import cut, tiles_of, window
from fbua_jax.evaluate import detect
from fbua_jax.jobs import detection
from fbua_jax.jobs.trials import Trial
from fbua_jax.report import figures
from fbua_jax.report.blocks import Plot


def _changed(verdict: Verdict, trial: Trial, scenes: Scenes) -> Scenes:
    """Some scenes as a trial changed them. A per-image attack kept them; others are quick."""
    if trial.method.kind == "per_image":
        kept = detection.kept_scenes(trial, verdict.engine.arrays(trial))
        by_id = {scene.id: scene for scene in kept.items}
        return replace(scenes, items=tuple(by_id[name] for name in scenes.ids))
    change = verdict.engine.change(trial, verdict.model.shape)
    return detect.changed(scenes, change, threat=trial.threat)


def scene_files(verdict: Verdict, case: WorstCase) -> dict[str, bytes]:
    """Encode every scene of a worst case without loss, as data that reads back."""
    scenes, data, assigned = case.split.load(), verdict.model.data, np.asarray(case.chosen)
    items = list(scenes.items)
    for number in np.unique(assigned):
        rows = np.flatnonzero(assigned == number)
        made = _changed(verdict, case.used[number], scenes.take(rows))
        for row, scene in zip(rows, made.items, strict=True):
            items[row] = replace(items[row], image=scene.image)
    splits = {"test": replace(scenes, items=tuple(items))}
    return dict(encode_scenes(splits, data.layout or Layout(), data.preprocessing.scale))


def _boxed(verdict: Verdict, trial: Trial, name: str) -> figures.Boxed:
    """One scene under a trial. Of a large one, the tile with most ships."""
    scenes = trial.split.load()
    row = scenes.ids.index(name)
    scene = scenes.items[row]
    tiles = tiles_of(scene.image.shape, scene.tile)
    pairs = zip(tiles, cut(scene, tiles), strict=True)
    tile, part = max(pairs, key=lambda pair: len(pair[1].boxes))
    shown: Scene = scene if trial.method.kind == "per_image" else part
    (after,) = _changed(verdict, trial, replace(scenes, items=(shown,))).items
    pixels = after.image[window(tile.region)] if shown is scene else after.image
    found = verdict.array(trial, "detections")[row]
    boxes = found[found[:, 5] >= verdict.model.threshold, :4] * (scene.zoom * 2)
    boxes -= tile.region[:2] * 2
    is_seen = ((boxes[:, 2:] > 0) & (boxes[:, :2] < pixels.shape[::-1])).all(1)
    return figures.Boxed(as_float(pixels), part.boxes[:, :4], boxes[is_seen])


def scenes_plot(verdict: Verdict, name: str, what: str, trials: Mapping[str, Trial]) -> Plot:
    """The same few scenes under each trial. A smaller sample is part of every larger one."""
    fewest = min((trial.split for trial in trials.values()), key=lambda split: split.size).load()
    ids = [fewest.ids[row] for row in detection.example_rows(fewest)]
    columns = {
        title: [_boxed(verdict, trial, each) for each in ids]
        for title, trial in {"clean": verdict.clean, **trials}.items()
    }
    caption = (
        f"{what}, on scenes that no result has picked. Ships are green, and detections that score "
        f"{verdict.model.threshold:g} or more are orange."
    )
    return Plot(name, caption, partial(figures.scenes, columns))


def worst_scenes(verdict: Verdict, cases: Sequence[WorstCase]) -> list[Plot]:
    """A figure for the rungs of noise, and one for each that follows gradients."""
    shown: dict[str, dict[str, Trial]] = {}
    for case in cases:
        if case.rung in ("white_box", "per_image"):
            shown[case.rung] = {trial.attack: trial for trial in case.trials}
        else:
            shown.setdefault("noise", {})[f"{case.rung}: {case.used[0].attack}"] = case.used[0]
    captions = {
        "noise": "The strongest changes made with no gradient",
        "white_box": "Universal perturbations",
        "per_image": "Attacks on each scene",
    }
    return [scenes_plot(verdict, f"scenes_{k}", captions[k], each) for k, each in shown.items()]
