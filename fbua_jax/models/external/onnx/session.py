"""Run an ONNX file in onnxruntime, and find out how it takes images and where its scores are."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax.core.types import Shape
from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.interface import Feeding

_TYPES: dict[str, np.dtype] = {
    "tensor(float)": np.dtype(np.float32),
    "tensor(float16)": np.dtype(np.float16),
    "tensor(double)": np.dtype(np.float64),
    "tensor(uint8)": np.dtype(np.uint8),
}
_MOST_IMAGES = 64  # in one call
_MOST_PIXELS = 16 * 224**2
_FEW_CHANNELS = 16  # a longer axis is more likely a side


@dataclass(frozen=True)
class Input:
    """How a file takes its images."""

    name: str
    dtype: np.dtype
    sides: tuple[int, int]
    channels: scores.Channels
    channels_first: bool
    batch: int = 1  # the fewest images in a call
    fixed: bool = False  # and the most

    @property
    def order(self) -> tuple[int, ...]:
        """Which of its axes are the images, height, width and channels."""
        return (0, 2, 3, 1) if self.channels_first else (0, 1, 2, 3)

    @property
    def shape(self) -> Shape:
        """Of the smallest call."""
        lengths = self.batch, *self.sides, self.channels.taken
        return tuple(lengths[axis] for axis in np.argsort(self.order))


@dataclass(frozen=True)
class Session:
    """Call it on images [n, h, w, c] to get the file's raw scores. Threads may share it."""

    label: object  # names the file in messages
    runtime: Any
    input: Input
    output: str = ""

    def __call__(self, images: np.ndarray) -> np.ndarray:
        most = max(min(_MOST_IMAGES, _MOST_PIXELS // math.prod(self.input.sides)), 1)
        size = self.input.batch if self.input.fixed else max(most, self.input.batch)
        return scores.in_batches(self._scores, images, size)

    def _scores(self, images: np.ndarray) -> np.ndarray:
        rows = max(len(images), self.input.batch)
        (output,) = self.outputs(images, [self.output])
        return output.reshape(rows, -1)[: len(images)].astype(np.float32)

    def outputs(self, images: np.ndarray, names: list[str] | None = None) -> list[Any]:
        """Of one call, filled up with copies of the last image."""
        x = scores.feed(images, self.input.sides, self.input.channels)
        if len(x) < self.input.batch:
            x = x.take(range(self.input.batch), 0, mode="clip")
        if self.input.dtype == np.uint8:
            x = np.round(255 * x).clip(0, 255)
        x = np.ascontiguousarray(np.moveaxis(x, range(4), self.input.order), self.input.dtype)
        try:
            return self.runtime.run(names, {self.input.name: x})
        except Exception as error:  # onnxruntime's exceptions share no base
            raise InputError(
                f"{self.label} fails on images of shape {list(x.shape)}: "
                f"{scores.one_line(error)} {scores.size_choices()}"
            ) from error


def start_runtime(source: Path | bytes, threads: int | None = None) -> Any:
    """An onnxruntime session on the CPU. Raises whatever onnxruntime does."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised, and need not be printed too
    # By default it would count, and pin threads to, cores that this process may not use.
    options.intra_op_num_threads = threads or os.process_cpu_count() or 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def connect(
    label: object, runtime: Any, feeding: Feeding, images: np.ndarray, classes: int
) -> Session:
    """Find the first way to feed `images` that runs, and the output with the classes' scores."""
    _refuse_detector(label, runtime)
    session = first_session(label, runtime, feeding, images)
    return replace(session, output=_scores_output(session, images, classes))


def first_session(label: object, runtime: Any, feeding: Feeding, images: np.ndarray) -> Session:
    """Find the first way to feed `images` that runs."""
    errors = []
    for candidate in _inputs(label, runtime, feeding):
        try:
            return _with_batch(Session(label, runtime, candidate), images)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def fixed_sides(runtime: Any) -> tuple[int, int] | None:
    """The height and width of the file's input, unless it takes any."""
    lengths = [n for declared in runtime.get_inputs()[:1] for n in _lengths(declared)[1:]]
    found = [n for n in lengths if n and n > _FEW_CHANNELS]
    return (found[0], found[1]) if len(found) == 2 else None


def _lengths(declared: Any) -> list[int | None]:
    return [n if isinstance(n, int) and n > 0 else None for n in declared.shape or ()]


def _refuse_detector(label: object, runtime: Any) -> None:
    """By its declared outputs, before its user is asked for the size of its input."""
    shapes = [_lengths(output)[1:] for output in runtime.get_outputs()]
    if all(sum((n or 1) > 1 for n in shape) > 1 for shape in shapes):
        gives = " and ".join(str(output.shape[1:]) for output in runtime.get_outputs())
        raise InputError(scores.not_a_classifier(label, f"{gives} for each image"))


def _inputs(label: object, runtime: Any, feeding: Feeding) -> list[Input]:
    """The ways to feed the images that the file's declared input allows, likeliest first."""
    inputs = runtime.get_inputs()
    require(
        len(inputs) == 1 and len(inputs[0].shape) in (0, 4) and inputs[0].type in _TYPES,
        f"{label} must take one batch of images with four axes, as floats or uint8; it takes "
        f"{', '.join(f'{x.type} {x.shape}' for x in inputs) or 'nothing'}. Export it with "
        "images [n, channels, height, width] as its only input.",
    )
    name, dtype = inputs[0].name, _TYPES[inputs[0].type]
    require(
        dtype.kind == "f" or not (feeding.mean or feeding.std),
        f"{label} takes whole grey levels from 0 to 255, so leave out --mean and --std.",
    )
    batch, a, b, c = _lengths(inputs[0]) or [None] * 4
    choices = scores.channel_choices(feeding.preprocessing.channels)

    def fits(layout: tuple) -> bool:
        _, channels, sides = layout
        same = (side in (None, fed) for side, fed in zip(sides, feeding.sides, strict=True))
        return channels in (None, *choices) and all(same)

    layouts = sorted([(True, a, (b, c)), (False, c, (a, b))], key=lambda x: x[1] or _FEW_CHANNELS)
    if not any(map(fits, layouts)):
        _, channels, sides = layouts[0]
        scores.channels_for(feeding, channels or choices[0])
        scores.require_size(label, feeding, sides)
    normalised = max(len(feeding.mean), len(feeding.std))  # several values tell the channels
    choices = (normalised,) if normalised > 1 else choices
    return [
        Input(
            name,
            dtype,
            feeding.sides,
            scores.channels_for(feeding, taken),
            first,
            batch or 1,
            bool(batch),
        )
        for first, channels, _ in filter(fits, layouts)
        for taken in ([channels] if channels else choices)
    ]


def _with_batch(session: Session, images: np.ndarray) -> Session:
    """Check that it runs. Some files declare any batch size, but need one image, or several."""
    if session.input.fixed:
        session.outputs(images[:1])
        return session
    failures = {}
    for count in 1, 3:
        try:
            session.outputs(images[:count])
        except InputError as error:
            failures[count] = error
    if len(failures) == 2:
        raise failures[1]
    batch = 3 if 1 in failures else 1
    return replace(session, input=replace(session.input, batch=batch, fixed=3 in failures))


def _scores_output(session: Session, images: np.ndarray, classes: int) -> str:
    rows = session.input.batch if session.input.fixed else 3
    names = [output.name for output in session.runtime.get_outputs()]
    found = dict(zip(names, session.outputs(images[:rows]), strict=True))
    shapes = {  # a file for one image may have squeezed its first axis away
        name: x.shape if x.shape[:1] == (rows,) else (1, *x.shape)
        for name, x in found.items()
        if isinstance(x, np.ndarray) and x.dtype.kind == "f"
    }
    by_image = {name: shape for name, shape in shapes.items() if shape[0] == rows}
    for name, shape in by_image.items():
        if scores.holds_scores(shape, classes):
            return name
    require(shapes, f"{session.label} gives no scores, only labels. Export it with its scores.")
    if not by_image or any(0 in shape for shape in shapes.values()):
        raise InputError(scores.not_a_classifier(session.label, "lists whose lengths vary"))
    scores.require_scores(session.label, max(by_image.values(), key=math.prod), classes)
    raise AssertionError
