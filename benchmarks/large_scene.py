"""Lay a data set's test scenes side by side as one large scene, to audit it:
`python benchmarks/large_scene.py --data DIR --out DIR`."""

from itertools import cycle
from pathlib import Path

import numpy as np
import tifffile
import tyro

from fbua_jax.data import read_scenes


def main(data: Path, out: Path, side: int = 20_000) -> None:
    """Write `test/images/scene.tif` and its YOLO labels. The scenes must be of 8 bits."""
    scenes = read_scenes(data, levels=True).split("test").items
    image, boxes = np.zeros((side, side), np.uint8), []
    left = top = bottom = 0
    for scene in cycle(scenes):
        height, width = scene.image.shape
        if left + width > side:
            left, top = 0, bottom
        if top + height > side:
            break
        image[top : top + height, left : left + width] = scene.image
        boxes += list(scene.boxes + np.array([left, top, left, top, 0]))
        left, bottom = left + width, max(bottom, top + height)
    rows = np.array(boxes) / [side, side, side, side, 1]
    for folder in "images", "labels":
        (out / "test" / folder).mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(out / "test/images/scene.tif", image)
    lines = np.c_[rows[:, 4], (rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]]
    np.savetxt(out / "test/labels/scene.txt", lines, "%.9g")
    print(f"{len(boxes):,} ships in {out}")


if __name__ == "__main__":
    tyro.cli(main)
