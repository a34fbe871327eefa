"""Training batches of scenes: windows, most of them mosaics.

A window has the shape that most scenes are scored at. A detector trained on smaller ones learns
where its coarsest map ends, and raises false alarms on whole scenes.
"""

from functools import partial
from itertools import pairwise

import numpy as np
from PIL import Image

from fbua_jax.core.types import Batch
from fbua_jax.data import Scene, Scenes
from fbua_jax.settings import SceneRecipe
from fbua_jax.train.augment_chips import Draw

_MOSAICS = 0.75
_TILE = 112  # pixels, about
_AROUND_A_SHIP = 0.75  # of the tiles; the rest lie anywhere
_VISIBLE = 0.35  # a box with less of its area in the tile is dropped
_GAIN, _STRETCH = 1.4, 1.1
_BLOCK = 8


def scene_batches(scenes: Scenes, recipe: SceneRecipe) -> Draw:
    """Draw batches of windows. Scenes are picked by weight, so only the rows' shape counts."""
    shape, most = next(iter(scenes.by_canvas())), scenes.most_boxes
    clutter = np.array([_clutter(scene) for scene in scenes.items])
    # Open sea is learnt at once. Nearly all errors are on coasts, which are few.
    weights = np.clip(clutter, *np.percentile(clutter, (40, 90))) + 0.02
    chances = np.cumsum(weights / weights.sum())[:-1]

    def draw(rng: np.random.Generator, rows: np.ndarray) -> Batch:
        images = np.zeros((*rows.shape, *shape, 1), np.float32)
        labels = scenes.no_boxes(*rows.shape)
        for place in np.ndindex(rows.shape):
            filled = 0
            for left, top, right, bottom in _tiles(rng, *shape):
                scene = scenes.items[chances.searchsorted(rng.random())]
                pixels, boxes = tile(rng, scene, right - left, bottom - top, recipe)
                if filled + len(boxes) <= most:
                    images[place][top:bottom, left:right, 0] = pixels
                    corner = np.array([left, top, left, top, 0])
                    labels[place][filled : filled + len(boxes)] = boxes + corner
                    filled += len(boxes)
        return Batch(images, labels)

    return draw


def _clutter(scene: Scene) -> float:
    """How much the brightness varies from block to block, away from the ships."""
    blocks = np.array(Image.fromarray(scene.image).reduce(_BLOCK))
    sea = np.ones(blocks.shape, bool)
    for left, top, right, bottom in (scene.boxes[:, :4] // _BLOCK).astype(int):
        sea[top : bottom + 1, left : right + 1] = False
    return float(blocks[sea].std()) if sea.any() else 0


def _tiles(rng: np.random.Generator, height: int, width: int) -> list[tuple[int, int, int, int]]:
    if rng.random() > _MOSAICS:
        return [(0, 0, width, height)]

    def spans(length: int) -> list[tuple[int, int]]:
        count = max(round(length / _TILE), 2)
        cuts = (np.arange(1, count) + rng.uniform(-0.3, 0.3, count - 1)) * length / count
        return list(pairwise([0, *cuts.astype(int).tolist(), length]))

    return [(x, y, right, bottom) for y, bottom in spans(height) for x, right in spans(width)]


def tile(
    rng: np.random.Generator, scene: Scene, width: int, height: int, recipe: SceneRecipe
) -> tuple[np.ndarray, np.ndarray]:
    """A random part of a scene, rescaled, flipped and transposed, with its boxes."""
    either_way = partial(rng.uniform, -1, 1)
    transposed = rng.random() < 0.5
    sides = np.array([height, width] if transposed else [width, height])
    zoom = recipe.zoom ** either_way() * min(recipe.zoom, _STRETCH) ** either_way(2)
    whole, span = np.array(scene.image.shape[::-1]), np.rint(sides / zoom)
    corner = rng.random(2) * (whole - span)
    if len(scene.boxes) and rng.random() < _AROUND_A_SHIP:
        ship = scene.boxes[rng.integers(len(scene.boxes))]
        corner = ship[:2] + rng.random(2) * (ship[2:4] - ship[:2] - span)
    corner = np.rint(np.clip(corner, np.minimum(whole - span, 0), np.maximum(whole - span, 0)))
    part = Image.fromarray(scene.image).crop((*corner, *(corner + span)))
    pixels = np.asarray(part.resize(sides.tolist(), Image.Resampling.BILINEAR))
    corners = (scene.boxes[:, :4].reshape(-1, 2, 2) - corner) * sides / span
    cut = np.clip(corners, 0, sides)
    kept = np.diff(cut, axis=1).prod((1, 2)) > _VISIBLE * np.diff(corners, axis=1).prod((1, 2))
    for axis in np.flatnonzero(rng.random(2) < 0.5).tolist():
        pixels, cut[..., axis] = np.flip(pixels, 1 - axis), sides[axis] - cut[:, ::-1, axis]
    if transposed:
        pixels, cut = pixels.T, cut[..., ::-1]
    if recipe.brightness:
        pixels = np.minimum(_GAIN ** either_way() * pixels, 1)
    return pixels, np.c_[cut.reshape(-1, 4), scene.boxes[:, 4]][kept]
