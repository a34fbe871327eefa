"""Open scenes as their files hold them, and prepare them for the detector that is audited."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fbua_jax.core.plugins import resolve
from fbua_jax.data import Dataset, Scene, Scenes
from fbua_jax.data.detection import holds_scenes
from fbua_jax.data.tiles import tiled, tiles_of
from fbua_jax.jobs.datasets import Data, Split, is_function, is_named, simulated_world
from fbua_jax.settings import CELL, MAX_SIZE

_WHOLE_UP_TO = 1024  # px, or twice the detector's side; a longer scene is tiled


def resolved(source: Any) -> Any:
    """Call a plug-in, and wrap bare scenes, so that `is_scenes` can tell what the data is."""
    if is_named(source) and is_function(source):
        made = resolve("data set", str(source), {})()
        return made if isinstance(made, Dataset) and is_scenes(made) else source
    splits = source if isinstance(source, Mapping) else {"test": source}
    if splits and all(isinstance(split, Scenes) for split in splits.values()):
        return Dataset("scenes", next(iter(splits.values())).classes, dict(splits))
    return source


def is_scenes(source: Any) -> bool:
    """Whether this is detection data. A simulated world holds both kinds, and counts as chips."""
    if isinstance(source, Dataset):
        return any(isinstance(split, Scenes) for split in source.splits.values())
    if not is_named(source) or is_function(source) or simulated_world(source) is not None:
        return False
    return holds_scenes(source)


def for_detector(data: Data, side: int, tile: int | None, resizes: bool) -> Data:
    """Mark the scenes that are to be tiled, and bring all of them to a canvas.

    Args:
        data: Scenes at the size of their files.
        side: That of the square which the detector takes without rescaling.
        tile: The user's side of a tile, in pixels of the file; 0 for none.
        resizes: Whether the detector resizes scenes itself. For ours that is done here.
    """
    longest = max(_WHOLE_UP_TO, 2 * side) if tile is None else tile or np.inf
    span = tile or side

    def seen(scene: Scene) -> tuple[int, ...]:
        shape = scene.image.shape
        return shape if max(shape) <= longest else tuple(np.minimum(shape, span))

    def prepared(scene: Scene) -> Scene:
        length = max(scene.image.shape)
        if length <= longest:
            return scene if resizes else scene.fitted(side)
        if resizes or span == side:
            return replace(scene, tile=span)
        return replace(scene.fitted(round(length * side / span)), tile=side)

    splits = filter(None, [data.training, data.test])
    shapes = np.array([seen(scene) for split in splits for scene in split.load().items])
    height, width = (-(-shapes.max(0) // CELL) * CELL).tolist()
    canvas = (height, width) if resizes else None

    def of_split(split: Split) -> Split:
        def load() -> Scenes:
            scenes = split.load()
            return Scenes(tuple(map(prepared, scenes.items)), scenes.classes, canvas)

        return replace(split, load=cache(load), digest=[split.digest, side, tile, canvas])

    test = of_split(data.test)
    large = [scene for scene in test.load().items if scene.tile]
    count = sum(len(tiles_of(scene.image.shape, scene.tile)) for scene in large)
    note = (
        f"Scenes longer than {longest:,} px ({len(large):,} of {test.size:,}) are searched in "
        f"{count:,} overlapping tiles of {span} px, whose boxes are merged. --tile changes that."
    )
    return replace(
        data,
        preprocessing=replace(data.preprocessing, crop=min(side, MAX_SIZE)),
        training=data.training and of_split(data.training),
        test=test,
        notes=data.notes + (note,) * bool(large),
        audited=True,
    )


def in_tiles(split: Split) -> Split:
    """A split to train or craft on, with each large scene replaced by its tiles, as floats."""
    if not any(scene.tile for scene in split.load().items):
        return split
    scenes = tiled(split.load())
    items = tuple(replace(scene, image=scene.pixels) for scene in scenes.items)
    return replace(split, load=lambda: replace(scenes, items=items), size=len(items))
