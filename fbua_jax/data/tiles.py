"""Overlapping tiles of a scene that is too large for a detector to take whole."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from fbua_jax.data.scenes import Scene, Scenes
from fbua_jax.settings import CELL

_LEAST_OVERLAP = 0.2  # of a tile's side
_VISIBLE = 0.3  # of a ship's box, for a tile to keep its label

type Region = tuple[int, int, int, int]  # left, top, right and bottom


class Tile(NamedTuple):
    region: Region
    core: Region  # the cores of a scene's tiles cover it, and do not overlap


def window(region: Region, origin: Region = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """The rows and columns of a region, in an image that starts at `origin`."""
    left, top, right, bottom = np.subtract(region, origin[:2] * 2)
    return slice(top, bottom), slice(left, right)


def tiles_of(shape: tuple[int, ...], side: int | None) -> list[Tile]:
    """Cover an image with squares of that side, row by row. With no side, one tile is all of it."""
    rows, columns = (_spans(length, side or length) for length in shape)
    return [
        Tile((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3])) for y, x in product(rows, columns)
    ]


def _spans(length: int, side: int) -> list[tuple[int, int, int, int]]:
    """Along one axis: where each tile starts and ends, and where its core does."""
    step = max(int(side * (1 - _LEAST_OVERLAP)), 1)
    step = step // CELL * CELL or step  # so that neighbours meet a network's grid alike
    starts = [*range(0, length - side, step), max(length - side, 0)]
    borders = [0, *[(first + side + second) // 2 for first, second in pairwise(starts)], length]
    return [
        (start, min(start + side, length), *core)
        for start, core in zip(starts, pairwise(borders), strict=True)
    ]


def cut(scene: Scene, tiles: list[Tile]) -> Iterator[Scene]:
    """The tiles as scenes, which share the pixels and hold the ships that they see enough of."""
    if len(tiles) == 1:
        yield scene
        return
    areas = (scene.boxes[:, 2:4] - scene.boxes[:, :2]).prod(1)
    for region, _ in tiles:
        left, top, right, bottom = region
        corners = (scene.boxes[:, :4] - [left, top] * 2).clip(0, [right - left, bottom - top] * 2)
        seen = (corners[:, 2:] - corners[:, :2]).prod(1) >= _VISIBLE * areas
        boxes = np.c_[corners, scene.boxes[:, 4]][seen]
        yield Scene(f"{scene.id}@{left},{top}", scene.image[window(region)], boxes, scene.zoom)


def tiled(scenes: Scenes) -> Scenes:
    """The same scenes, with each large one replaced by its tiles."""
    parts = (cut(scene, tiles_of(scene.image.shape, scene.tile)) for scene in scenes.items)
    return replace(scenes, items=tuple(tile for part in parts for tile in part))
