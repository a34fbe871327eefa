"""Scenes with boxes in memory."""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from fbua_jax.data.names import find_class
from fbua_jax.data.pixels import as_float
from fbua_jax.data.raster import MAX_PIXELS
from fbua_jax.errors import require, require_pixels
from fbua_jax.settings import CELL, DETECTIONS

Picture = NDArray[np.float32]
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Scene:
    """One grey image and the boxes of its ships."""

    id: str
    image: np.ndarray
    """[height, width], float32 in [0, 1]; or uint8 or uint16, as very large scenes are."""
    boxes: NDArray[np.float32]
    """[ships, 5]: left, top, right and bottom in pixels of `image`, and the class's position."""
    zoom: tuple[float, float] = 1, 1
    """Pixels of `image` for one pixel of the file, across and down."""
    crowds: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 5), np.float32))
    """Like `boxes`, but each holds ships that were not labelled one by one: COCO's `iscrowd`."""
    areas: NDArray[np.float64] | None = None
    """[ships]: COCO's `area`, in pixels of the file. By default, and for NaN, that of the box."""
    tile: int | None = None
    """The side of the overlapping tiles in which a detector sees it. By default it is whole."""

    def __post_init__(self) -> None:
        is_levels = getattr(self.image, "dtype", None) in (np.uint8, np.uint16)
        image = self.image if is_levels else np.ascontiguousarray(self.image, np.float32)
        boxes, crowds = (np.array(b, np.float32).reshape(-1, 5) for b in (self.boxes, self.crowds))
        areas = None if self.areas is None else np.array(self.areas, np.float64)
        require(image.ndim == 2, f"{self.id} must be [height, width]; got {list(image.shape)}.")
        if not is_levels:
            require_pixels(image)
        require(
            all(np.isfinite(b).all() and (b[:, 2:4] > b[:, :2]).all() for b in (boxes, crowds)),
            f"{self.id}: boxes must be left, top, right, bottom and class, and have an area.",
        )
        require(
            areas is None or areas.shape == (len(boxes),),
            f"{self.id}: areas must hold one number for each of its {len(boxes)} boxes.",
        )
        # Frozen, so through the dictionary.
        vars(self).update(image=image, boxes=boxes, crowds=crowds, areas=areas)

    @cached_property
    def content(self) -> bytes:
        """A hash of the pixels."""
        content = hashlib.sha256(repr(self.image.shape).encode())
        content.update(np.ascontiguousarray(self.image).data)
        return content.digest()

    @property
    def pixels(self) -> Picture:
        """The image as float32 in [0, 1]."""
        return as_float(self.image)

    @property
    def key(self) -> np.uint32:
        """A seed for its noise, which so does not depend on the scenes around it."""
        return np.uint32(zlib.crc32(self.id.encode(errors="replace")))

    @property
    def canvas(self) -> tuple[int, int]:
        """The shape to pad it to: square, or three quarters as high. Each shape costs a compile."""
        side = -(-max(self.image.shape) // CELL) * CELL
        low = -(-3 * side // (4 * CELL)) * CELL
        return low if len(self.image) <= low else side, side

    def in_file_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Scale the corners of boxes or detections from pixels of `image` to those of the file."""
        return np.c_[boxes[:, :4] / (self.zoom * 2), boxes[:, 4:]]

    def truth(self) -> NDArray[np.float64]:
        """The labels as `measure` takes them: the ships, then the crowds.

        A row holds the corners in pixels of the file, the class, the area, and 1 for a crowd.
        """
        rows = self.in_file_pixels(np.r_[self.boxes, self.crowds])
        areas, ships = (rows[:, 2:4] - rows[:, :2]).prod(1), len(self.boxes)
        if self.areas is not None:
            np.copyto(areas[:ships], self.areas, where=~np.isnan(self.areas))
        return np.c_[rows, areas, np.arange(len(rows)) >= ships]

    def fitted(self, size: int) -> "Scene":
        """Rescale it so that its longer side is `size`. Unless very large, it becomes floats."""
        before = np.array(self.image.shape[::-1])
        after = np.maximum(np.rint(before * size / before.max()), 1).astype(int)
        image = self.pixels if self.image.size <= MAX_PIXELS else self.image
        if (before != after).any():
            image = np.asarray(
                Image.fromarray(image).resize(tuple(after), Image.Resampling.BILINEAR)
            )
            image = as_float(image).clip(0, 1) if image.size <= MAX_PIXELS else image
        if image is self.image:
            return self
        across, down = after / before
        boxes, crowds = (b * (across, down, across, down, 1) for b in (self.boxes, self.crowds))
        zoom = float(self.zoom[0] * across), float(self.zoom[1] * down)
        return replace(self, image=image, boxes=boxes, zoom=zoom, crowds=crowds)


@dataclass(frozen=True, eq=False)
class Scenes:
    """Scenes that share one list of classes."""

    items: tuple[Scene, ...]
    classes: tuple[str, ...]
    canvas: tuple[int, int] | None = None
    """One shape to pad them all to, in place of each one's own."""

    def __post_init__(self) -> None:
        labelled = np.vstack([self.boxes, *[scene.crowds for scene in self.items]])
        require(
            np.isin(labelled[:, 4], range(len(self.classes))).all(),
            f"A box's class must be 0 to {len(self.classes) - 1}, a position in the classes.",
        )

    def __len__(self) -> int:
        return len(self.items)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(scene.id for scene in self.items)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """The boxes of all scenes."""
        return np.concatenate([np.zeros((0, 5), np.float32), *[s.boxes for s in self.items]])

    @cached_property
    def most_boxes(self) -> int:
        """Rows that hold any scene's boxes. Rounded up, so that subsets compile alike."""
        return max(32, 1 << (max(len(scene.boxes) for scene in self.items) - 1).bit_length())

    @cached_property
    def most_detections(self) -> int:
        """How many detections to keep of a scene: twice the most ships in one, in hundreds."""
        ships = max((len(scene.boxes) for scene in self.items), default=0)
        return DETECTIONS * max(1, math.ceil(2 * ships / DETECTIONS))

    @cached_property
    def digest(self) -> str:
        """A hash of the classes, names, labels and pixels."""
        content = hashlib.sha256(json.dumps(self.classes).encode())
        for scene in self.items:
            content.update(json.dumps([scene.id, scene.zoom, scene.boxes.tolist()]).encode())
            content.update(scene.content)
            if len(scene.crowds) or scene.areas is not None:
                content.update(scene.truth().tobytes())
            if scene.tile or self.canvas:
                content.update(repr((scene.tile, self.canvas)).encode())
        return content.hexdigest()

    def brightness(self) -> tuple[NDArray, NDArray]:
        """Each box's label, and the mean within it."""
        means = [
            as_float(scene.image[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]).mean()
            for scene in self.items
            for left, top, right, bottom, _ in scene.boxes
        ]
        return self.boxes[:, 4], np.array(means)

    def by_canvas(self) -> dict[tuple[int, int], list[int]]:
        """The rows of each canvas, the commonest first."""
        rows = defaultdict(list)
        for row, scene in enumerate(self.items):
            rows[self.canvas or scene.canvas].append(row)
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
        """Label the boxes by position in `classes`, matched by name. A lone class needs no name."""
        if tuple(classes) == self.classes or len(classes) == len(self.classes) == 1:
            return replace(self, classes=tuple(classes))
        labels = np.array([find_class(name, classes) for name in self.classes])

        def renumbered(boxes: np.ndarray) -> np.ndarray:
            return np.c_[boxes[:, :4], labels[boxes[:, 4].astype(int)]]

        items = [
            replace(s, boxes=renumbered(s.boxes), crowds=renumbered(s.crowds)) for s in self.items
        ]
        return Scenes(tuple(items), tuple(classes), self.canvas)


def _parts(scenes: Scenes) -> NDArray[np.intp]:
    """Put each scene in one of five parts, at random but always the same. Duplicates share one."""
    first: dict[bytes, int] = {}
    groups = [first.setdefault(scene.content, len(first)) for scene in scenes.items]
    return np.random.default_rng(0).permutation(len(first))[groups] % FOLDS


def hold_out_scenes(scenes: Scenes) -> tuple[Scenes, Scenes]:
    """Split the scenes into four fifths to train on and one to hold out."""
    held = _parts(scenes) == 1
    return scenes.take(~held), scenes.take(held)


def fold(scenes: Scenes, number: int) -> tuple[Scenes, Scenes, Scenes]:
    """Split into 40% to train on, 20% to test on, and 40% held out. Folds 0 to 4 differ."""
    parts = (_parts(scenes) - 2 * number) % FOLDS
    return scenes.take(parts < 2), scenes.take(parts == 2), scenes.take(parts > 2)
