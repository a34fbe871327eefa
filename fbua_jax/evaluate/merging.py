"""Join the detections of a scene's overlapping tiles, so that each ship is counted once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from fbua_jax.core.boxes import overlaps

_SAME = 0.5  # IoU, on the ground that two tiles share
_EDGE = 0.01  # of a tile's side: a box that ends this near its edge may be cut by it


def merged(regions: Sequence[Sequence[int]], found: Sequence[np.ndarray]) -> np.ndarray:
    """Turn each tile's detections, in its own pixels, into the scene's.

    Boxes from two tiles are one ship if they agree where both tiles see. The ship gets the best
    box that no tile's edge cuts, or else the union of its pieces.

    Args:
        regions: The left, top, right and bottom of each tile.
        found: For each tile, rows of corners, class and score.
    """
    if len(found) == 1:
        return found[0]
    tiles = np.array(regions)
    owners = np.repeat(range(len(found)), list(map(len, found)))
    rows = np.concatenate(found) + np.c_[tiles[:, :2], tiles[:, :2], 0 * tiles[:, :2]][owners]
    side = (tiles[:, 2:] - tiles[:, :2]).max()
    margin, scene = max(_EDGE * side, 1.5), np.r_[0, 0, tiles[:, 2:].max(0)]
    edges = (np.abs(rows[:, :4] - tiles[owners]) < margin) & (tiles[owners] != scene)
    is_cut, taken = edges.any(1), np.zeros(len(rows), bool)
    twins: dict[int, list[int]] = defaultdict(list)
    for mine, theirs, other, shared in _neighbours(tiles, owners, side):
        # A piece is dropped if the other tile sees all of it, and beyond the edge that cut it.
        inside = np.c_[rows[mine, :2] - other[:2], other[2:] - rows[mine, 2:4]]
        seen = ((inside >= margin) | ((other == scene) & ~edges[mine])).all(1)
        taken[mine[seen & is_cut[mine]]] = True
        a, b = (rows[x, :4].clip(*np.tile(shared.reshape(2, 2), 2)) for x in (mine, theirs))
        same = (overlaps(a[:, None], b[None]) > _SAME) & (rows[mine, 4:5] == rows[theirs, 4])
        for row, matches in zip(mine[same.any(1)], same[same.any(1)], strict=True):
            twins[row] += theirs[matches].tolist()
    ships = []
    for row in np.lexsort((-rows[:, 5], is_cut)):
        if not taken[row]:
            pieces = rows[_claim(row, twins, is_cut, taken)]
            union = np.r_[pieces[:, :2].min(0), pieces[:, 2:4].max(0)]
            ships.append([*(union if is_cut[row] else rows[row, :4]), *pieces[:, 4:].max(0)])
    result = np.array(ships, np.float32).reshape(-1, 6)
    return result[np.argsort(-result[:, 5], kind="stable")]


def _neighbours(tiles: np.ndarray, owners: np.ndarray, side: int) -> Iterator[tuple]:
    """For each tile and each that overlaps it: their rows, the second, and what both see."""
    bounds = np.searchsorted(owners, range(len(tiles) + 1))
    for pair in sorted(KDTree(tiles[:, :2]).query_pairs(side - 1, p=np.inf)):
        shared = np.r_[tiles[pair, :2].max(0), tiles[pair, 2:].min(0)]
        for first, second in pair, pair[::-1]:
            mine, theirs = (np.arange(*bounds[tile : tile + 2]) for tile in (first, second))
            if len(mine):
                yield mine, theirs, tiles[second], shared


def _claim(row: int, twins: dict, is_cut: np.ndarray, taken: np.ndarray) -> list[int]:
    """Take a row and its twins. The pieces of a ship longer than a tile lead on to further ones."""
    group, taken[row] = [row], True
    for member in group:
        for twin in twins.get(member, ()) if is_cut[row] or member == row else ():
            if not taken[twin]:
                taken[twin] = True
                group.append(twin)
    return group
