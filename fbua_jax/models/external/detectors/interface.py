"""What opening a detector from elsewhere is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fbua_jax.core.candidates import as_output
from fbua_jax.core.canvas import extents
from fbua_jax.core.types import Images, Model, Output
from fbua_jax.errors import require
from fbua_jax.models.external.torch_bridge import host_call
from fbua_jax.settings import Size

# From grey pictures [h, w] in [0, 1], of any sizes, to the detections of each: rows of corners in
# its own pixels, class and score, best first.
type Find = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

MOST_DETECTIONS = 300  # of one picture, as YOLO's makers keep


@dataclass(frozen=True)
class Request:
    """What the user and the data say about a detector."""

    classes: tuple[str, ...]  # of the data
    sample: Sequence[np.ndarray]  # a few of its pictures
    ordered: bool = False  # the user gave the classes, in the detector's order
    size: Size | None = None
    channels: int | None = None  # that a function takes
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def classes_of(self, model: object, stated: Sequence[str]) -> tuple[str, ...]:
        """The detector's classes: those that it names, or else the data's."""
        if any(not name.isdecimal() for name in stated):
            return tuple(stated)
        if not self.ordered and all(map(str.isdecimal, self.classes)):
            return tuple(stated or map(str, range(max(map(int, self.classes)) + 1)))
        require(
            self.ordered or not self.classes[1:],
            f"{model} does not name its classes. List the data's in its order, with --classes.",
        )
        return self.classes


@dataclass(frozen=True, eq=False)
class Detector:
    """An opened detector. Its resizing and padding are inside it."""

    fingerprint: str  # changes when the weights, code or feeding do
    find: Find  # judges every figure
    classes: tuple[str, ...]
    side: int  # of the square that it takes without rescaling
    feeding: str  # what it is fed, as a phrase
    model: Model | None = None  # differentiable, from canvases to candidate boxes on them
    no_gradient: str = ""  # why `model` is None, as a phrase for the report
    notes: tuple[str, ...] = ()  # sentences for the report

    @cached_property
    def black_box(self) -> Model:
        """A model that gives only the detections, for attacks that need no gradient."""
        return Model({}, _BlackBox(self.find, len(self.classes)), self.classes, micro_batch=4)


@dataclass(frozen=True, eq=False)
class _BlackBox:
    find: Find
    classes: int

    def __call__(self, variables: Any, images: Images) -> Output:
        like = jax.ShapeDtypeStruct((len(images), MOST_DETECTIONS, 6), np.float32)
        return as_output(host_call(self._rows, like, images), self.classes)

    def _rows(self, images: np.ndarray) -> np.ndarray:
        images = np.asarray(images)
        pictures = [x[:h, :w, 0] for x, (h, w) in zip(images, extents(images), strict=True)]
        rows = np.zeros((len(images), MOST_DETECTIONS, 6), np.float32)
        for row, found in zip(rows, self.find(pictures), strict=True):
            row[: len(found)] = found[:MOST_DETECTIONS]
        return rows
