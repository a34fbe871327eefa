"""Training batches of scenes: windows, most of them mosaics.

The geometry of a whole call's tiles is drawn at once. Only resampling is done tile by tile, and
Pillow does that outside the interpreter's lock, so threads share it.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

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
_MARGIN = 3  # pixels around a box in which its ship is looked for
_MOST_THREADS = 4


class _Cuts(NamedTuple):
    """How each tile is cut from its scene. Pairs are across and down, in the scene's own axes."""

    corner: np.ndarray  # [tiles, 2]; negative where the part overhangs the scene
    span: np.ndarray  # [tiles, 2]: the sides of the part
    sides: np.ndarray  # [tiles, 2]: what they are resampled to
    flipped: np.ndarray  # [tiles, 2]
    transposed: np.ndarray  # [tiles]
    gain: np.ndarray  # [tiles]


def scene_batches(scenes: Scenes, recipe: SceneRecipe) -> Draw:
    """Draw batches of windows. Scenes are picked by weight, so only the rows' shape counts."""
    canvas = next(iter(scenes.by_canvas()))
    height, width = (min(side, recipe.window or side) for side in canvas)
    chances, ships = _chances(scenes), scenes.no_boxes(len(scenes))
    for padded, scene in zip(ships, scenes.items, strict=True):
        padded[: len(scene.boxes)] = scene.boxes
    offset = np.r_[np.tile(label_offset(scenes), 2), 0]
    wholes = np.array([scene.image.shape[::-1] for scene in scenes.items])

    def draw(rng: np.random.Generator, rows: np.ndarray) -> Batch:
        images = np.zeros((rows.size, height, width), np.float32)
        labels, filled = scenes.no_boxes(rows.size), np.zeros(rows.size, int)
        tiles = np.array([(n, *t) for n in range(rows.size) for t in _tiles(rng, height, width)])
        picked = rng.choice(len(scenes), len(tiles), p=chances)
        cuts = _cuts(rng, wholes[picked], ships[picked], tiles[:, 3:] - tiles[:, 1:3], recipe)
        boxes, kept = _moved(ships[picked] + offset, cuts)
        boxes -= offset
        boxes[..., :4] += np.tile(tiles[:, None, 1:3], 2)
        pasted = []
        for index, (n, count) in enumerate(zip(tiles[:, 0], kept.sum(1), strict=True)):
            if filled[n] + count <= scenes.most_boxes:  # or else the tile stays black
                labels[n, filled[n] : filled[n] + count] = boxes[index, kept[index]]
                filled[n] += count
                pasted.append(index)
        listed = list(zip(*(field.tolist() for field in cuts), strict=True))

        def paste(indices: list[int]) -> None:
            for index in indices:
                n, left, top, right, bottom = tiles[index].tolist()
                pixels = _pixels(scenes.items[picked[index]].image, *listed[index])
                images[n, top:bottom, left:right] = pixels

        threads = min(os.process_cpu_count() or 1, _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(paste, [pasted[first::threads] for first in range(threads)]))
        return Batch(
            images.reshape(*rows.shape, height, width, 1), labels.reshape(*rows.shape, -1, 5)
        )

    return draw


def _chances(scenes: Scenes) -> np.ndarray:
    """How often each scene is drawn. Open sea is learnt at once; most errors are on coasts."""
    clutters = np.array([clutter(scene) for scene in scenes.items])
    weights = np.clip(clutters, *np.percentile(clutters, (40, 90))) + 0.005
    weights *= np.sqrt([max(len(scene.boxes), 1) for scene in scenes.items])
    return weights / weights.sum()


def label_offset(scenes: Scenes) -> np.ndarray:
    """How far a ship's bright pixels usually lie from the centre of its box, across and down.

    Labels are often a pixel or two off, all in one direction. Flipping such a box with its ship
    would turn that habit into noise, as large as a fifth of a small ship.
    """
    ships = [(scene.image, box[:4]) for scene in scenes.items for box in scene.boxes]
    ships.sort(key=lambda ship: np.prod(ship[1][2:] - ship[1][:2]))
    offsets = []
    for image, box in ships[: len(ships) // 2]:  # a large ship is not evenly bright
        left, top, right, bottom = (
            np.rint(box + _MARGIN * np.array([-1, -1, 1, 1])).clip(0).astype(int)
        )
        part = image[top:bottom, left:right]
        if part.size and (bright := part - (np.median(part) + part.max()) / 2).max() > 0:
            down, across = ndimage.center_of_mass(bright.clip(0))
            offsets.append(np.array([left + across, top + down]) + 0.5 - (box[:2] + box[2:]) / 2)
    return np.median(offsets, 0).clip(-_MARGIN, _MARGIN) if offsets else np.zeros(2)


def clutter(scene: Scene) -> float:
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

    across, down = spans(width), spans(height)
    return [(x, y, right, bottom) for y, bottom in down for x, right in across]


def _cuts(
    rng: np.random.Generator,
    wholes: np.ndarray,
    ships: np.ndarray,
    sides: np.ndarray,
    recipe: SceneRecipe,
) -> _Cuts:
    """Draw a part of each scene for a tile of these `sides`, mostly one that holds a ship."""
    n, either_way = len(sides), partial(rng.uniform, -1, 1)
    transposed = rng.random(n) < 0.5
    sides = np.where(transposed[:, None], sides[:, ::-1], sides)
    zoom = recipe.zoom ** either_way((n, 1)) * min(recipe.zoom, _STRETCH) ** either_way((n, 2))
    span, counts = np.rint(sides / zoom), (ships[..., 4] >= 0).sum(1)
    ship, spare = ships[np.arange(n), rng.integers(np.maximum(counts, 1))], wholes - span
    near = ship[:, :2] + rng.random((n, 2)) * (ship[:, 2:4] - ship[:, :2] - span)
    on_ship = (counts > 0) & (rng.random(n) < _AROUND_A_SHIP)
    corner = np.where(on_ship[:, None], near, rng.random((n, 2)) * spare)
    corner = np.rint(np.clip(corner, np.minimum(spare, 0), np.maximum(spare, 0)))
    gain = _GAIN ** either_way(n) if recipe.brightness else np.ones(n)
    flipped = rng.random((n, 2)) < 0.5
    return _Cuts(corner.astype(int), span.astype(int), sides, flipped, transposed, gain)


def _moved(ships: np.ndarray, cuts: _Cuts) -> tuple[np.ndarray, np.ndarray]:
    """Each scene's boxes in the pixels of its tile, and whether enough of each is in view."""
    corner, span, sides, flipped = (field[:, None, None] for field in cuts[:4])
    whole = (ships[..., :4].reshape(len(ships), -1, 2, 2) - corner) * sides / span
    cut = np.clip(whole, 0, sides)
    kept = np.diff(cut, axis=2).prod((2, 3)) > _VISIBLE * np.diff(whole, axis=2).prod((2, 3))
    cut = np.where(flipped, sides - cut[:, :, ::-1], cut)
    cut = np.where(cuts.transposed[:, None, None, None], cut[..., ::-1], cut)
    return np.c_[cut.reshape(len(ships), -1, 4), ships[..., 4:]], kept & (ships[..., 4] >= 0)


def _pixels(
    image: np.ndarray,
    corner: list[int],
    span: list[int],
    sides: list[int],
    flipped: list[bool],
    transposed: bool,
    gain: float,
) -> np.ndarray:
    (left, top), (across, down) = corner, span
    part = Image.fromarray(image[max(top, 0) : top + down, max(left, 0) : left + across])
    if part.size != (across, down):  # beyond the scene is black
        left, top = min(left, 0), min(top, 0)
        part = part.crop((left, top, left + across, top + down))
    pixels = np.minimum(gain * np.asarray(part.resize(sides, Image.Resampling.BILINEAR)), 1)
    pixels = pixels[:: -1 if flipped[1] else 1, :: -1 if flipped[0] else 1]
    return pixels.T if transposed else pixels
