"""Scenes with boxes in memory."""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from fbua_jax.data.names import find_class
from fbua_jax.errors import require, require_pixels
from fbua_jax.settings import CELL

Picture = NDArray[np.float32]
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Scene:
    id: str
    image: Picture
    """[height, width], in [0, 1]."""
    boxes: NDArray[np.float32]
    """[ships, 5]: left, top, right and bottom in pixels of `image`, and the class's position."""
    zoom: tuple[float, float] = 1, 1
    """Pixels of `image` for one pixel of the file, across and down."""

    def __post_init__(self) -> None:
        image = np.ascontiguousarray(self.image, np.float32)
        boxes = np.array(self.boxes, np.float32).reshape(-1, 5)
        require(image.ndim == 2, f"{self.id} must be [height, width]; got {list(image.shape)}.")
        require_pixels(image)
        require(
            np.isfinite(boxes).all() and (boxes[:, 2:4] > boxes[:, :2]).all(),
            f"{self.id}: boxes must be left, top, right, bottom and class, and have an area.",
        )
        vars(self).update(image=image, boxes=boxes)  # frozen, so through the dictionary

    @cached_property
    def content(self) -> bytes:
        """Equal for equal pixels."""
        return hashlib.sha256(repr(self.image.shape).encode() + self.image.tobytes()).digest()

    @property
    def key(self) -> np.uint32:
        """Seeds its noise, so that this does not depend on the scenes around it."""
        return np.uint32(zlib.crc32(self.id.encode(errors="replace")))

    @property
    def canvas(self) -> tuple[int, int]:
        """Square, or three quarters as high if that will do. Each further shape costs a compile."""
        side = -(-max(self.image.shape) // CELL) * CELL
        low = -(-3 * side // (4 * CELL)) * CELL
        return low if len(self.image) <= low else side, side

    def in_file_pixels(self, boxes: np.ndarray) -> np.ndarray:
        return np.c_[boxes[:, :4] / (self.zoom * 2), boxes[:, 4:]]

    def fitted(self, size: int) -> "Scene":
        """Rescaled so that its longer side is `size`."""
        before = np.array(self.image.shape[::-1])
        after = np.maximum(np.rint(before * size / before.max()), 1).astype(int)
        if (before == after).all():
            return self
        picture = Image.fromarray(self.image).resize(tuple(after), Image.Resampling.BILINEAR)
        across, down = after / before
        boxes = self.boxes * (across, down, across, down, 1)
        zoom = float(self.zoom[0] * across), float(self.zoom[1] * down)
        return Scene(self.id, np.asarray(picture).clip(0, 1), boxes, zoom)


@dataclass(frozen=True, eq=False)
class Scenes:
    items: tuple[Scene, ...]
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        require(
            np.isin(self.boxes[:, 4], range(len(self.classes))).all(),
            f"A box's class must be 0 to {len(self.classes) - 1}, a position in the classes.",
        )

    def __len__(self) -> int:
        return len(self.items)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(scene.id for scene in self.items)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """Those of all scenes."""
        return np.concatenate([np.zeros((0, 5), np.float32), *[s.boxes for s in self.items]])

    @cached_property
    def most_boxes(self) -> int:
        """Rows that hold any scene's boxes. Rounded up, so that subsets compile alike."""
        return max(32, 1 << (max(len(scene.boxes) for scene in self.items) - 1).bit_length())

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256(json.dumps(self.classes).encode())
        for scene in self.items:
            content.update(json.dumps([scene.id, scene.zoom, scene.boxes.tolist()]).encode())
            content.update(scene.content)
        return content.hexdigest()

    def brightness(self) -> tuple[NDArray, NDArray]:
        """Each box's label, and the mean within it."""
        means = [
            scene.image[int(top) : math.ceil(bottom), int(left) : math.ceil(right)].mean()
            for scene in self.items
            for left, top, right, bottom, _ in scene.boxes
        ]
        return self.boxes[:, 4], np.array(means)

    def by_canvas(self) -> dict[tuple[int, int], list[int]]:
        """The rows of each canvas, the commonest first."""
        rows = defaultdict(list)
        for row, scene in enumerate(self.items):
            rows[scene.canvas].append(row)
        return dict(sorted(rows.items(), key=lambda pair: -len(pair[1])))

    def no_boxes(self, *shape: int) -> NDArray[np.float32]:
        """Labels for a batch of that shape, all of them still padding."""
        return np.tile(np.array([0, 0, 1, 1, -1], np.float32), (*shape, self.most_boxes, 1))

    def take(self, rows: ArrayLike) -> "Scenes":
        """The scenes picked by positions or a mask."""
        picked = np.arange(len(self))[np.asarray(rows).tolist()]
        return replace(self, items=tuple(self.items[row] for row in picked))

    def sample(self, count: int | None) -> "Scenes":
        """Up to `count` scenes, evenly spaced."""
        count = min(count or len(self), len(self))
        return self.take(np.arange(count) * len(self) // count)

    def joined(self, *others: "Scenes") -> "Scenes":
        return replace(self, items=self.items + sum((other.items for other in others), ()))

    def relabelled(self, classes: Sequence[str]) -> "Scenes":
        """Labelled by position in other classes, matched by name. A lone class needs no name."""
        if tuple(classes) == self.classes or len(classes) == len(self.classes) == 1:
            return replace(self, classes=tuple(classes))
        places = np.array([find_class(name, classes) for name in self.classes])
        items = [
            replace(s, boxes=np.c_[s.boxes[:, :4], places[s.boxes[:, 4].astype(int)]])
            for s in self.items
        ]
        return Scenes(tuple(items), tuple(classes))


def _parts(scenes: Scenes) -> NDArray[np.intp]:
    """A fifth for each scene, at random but always the same. Duplicates share theirs."""
    first: dict[bytes, int] = {}
    groups = [first.setdefault(scene.content, len(first)) for scene in scenes.items]
    return np.random.default_rng(0).permutation(len(first))[groups] % FOLDS


def hold_out_scenes(scenes: Scenes) -> tuple[Scenes, Scenes]:
    """Four fifths, and the other."""
    held = _parts(scenes) == 1
    return scenes.take(~held), scenes.take(held)


def fold(scenes: Scenes, number: int) -> tuple[Scenes, Scenes, Scenes]:
    """40% to train on, 20% to test on, and 40% held out. Folds 0 to 4 differ."""
    parts = (_parts(scenes) - 2 * number) % FOLDS
    return scenes.take(parts < 2), scenes.take(parts == 2), scenes.take(parts > 2)
