"""Tell what a detector's output means, and turn it into rows of corners, class and score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fbua_jax.core.boxes import MIN_SCORE, overlaps
from fbua_jax.errors import InputError, require
from fbua_jax.models.external.detectors.interface import MOST_DETECTIONS

_READABLE = (
    "We read [n, 4 + classes, cells] (YOLOv8, YOLO11), [n, anchors, 5 + classes] (YOLOv5), rows "
    "of corners, score and class in pixels (after NMS), and outputs called boxes, scores and "
    "labels. For any other, give a function that returns boxes."
)
_KEYS = {"boxes": ("box",), "scores": ("score", "conf"), "labels": ("label", "class", "cls")}
_ROUNDING = 1e-2  # of a probability in half precision


@dataclass(frozen=True)
class Dense:
    """The layout of a YOLO's output before suppression: a box and scores for each candidate."""

    transposed: bool  # the candidates are on the last axis
    objectness: bool  # it precedes the classes' scores, as in YOLOv5
    corners: bool  # in place of a centre and a size
    suppress_above: float  # IoU

    def rows(self, output: Any, xp: Any = np) -> Any:
        """[n, candidates, 6]. `xp` is NumPy, `jax.numpy` or PyTorch."""
        output = output.mT if self.transposed else output
        first, second, scores = output[..., :2], output[..., 2:4], output[..., 4:]
        if not self.corners:
            first, second = first - second / 2, first + second / 2
        if self.objectness:
            scores = scores[..., :1] * scores[..., 1:]
        best = xp.amax(scores, -1)[..., None]
        return xp.concatenate([first, second, scores.argmax(-1)[..., None] + 0 * best, best], -1)

    def detections(self, output: np.ndarray) -> list[np.ndarray]:
        return [suppressed(rows, self.suppress_above) for rows in self.rows(output)]


def dense_layout(output: np.ndarray, classes: int) -> Dense | None:
    """Recognise a YOLO's candidates, by their shape and their values."""
    if output.ndim != 3 or not output.size:
        return None
    transposed = output.shape[1] < output.shape[2]
    values = output.mT if transposed else output
    extra, scores = values.shape[2] - 4 - classes, values[..., 4:]
    if extra not in ((0,) if transposed else (0, 1)):
        return None
    # Logits are not yet decoded, and boxes of a pixel or two are shares of the image.
    if not (scores.min() >= 0 and scores.max() <= 1 + _ROUNDING and values[..., :4].max() > 4):
        return None
    # Each is suppressed at the IoU at which its maker validates.
    return Dense(transposed, bool(extra), _are_corners(values), 0.6 if extra else 0.7)


def _are_corners(rows: np.ndarray) -> bool:
    """Among centres and sizes, most sizes would be less than their centres."""
    return bool((rows[..., 2:4] >= rows[..., :2]).all(-1).mean() > 0.9)


def is_suppressed(output: np.ndarray) -> bool:
    """Whether this is [n, rows, 6] of corners, score and class, and not YOLOv5's for one class."""
    if output.ndim != 3 or output.shape[2] != 6:
        return False
    return not output.size or (_are_corners(output) and not (output[..., 5] % 1).any())


def suppressed(rows: np.ndarray, above: float) -> np.ndarray:
    """Keep the best row, drop those of its class that overlap it, and repeat."""
    rows = rows[rows[:, 5] > MIN_SCORE]
    rows, kept = rows[np.argsort(-rows[:, 5], kind="stable")], list[np.ndarray]()
    while len(rows) and len(kept) < MOST_DETECTIONS:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        rows = rows[(rows[:, 4] != best[4]) | (overlaps(rows, best) <= above)]
    return np.array(kept, np.float32).reshape(-1, 6)


def by_name(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the outputs whose names say that they are boxes, scores and labels."""
    return {
        key: output
        for key, words in _KEYS.items()
        for name, output in outputs.items()
        if any(word in str(name).lower() for word in words)
    }


def as_rows(model: object, answer: Any) -> np.ndarray:
    """Read one picture's detections: rows of corners, score and any class, or named arrays."""
    try:
        if isinstance(answer, Mapping):
            named = {key: _array(value) for key, value in by_name(answer).items()}
            columns = [named[key].ravel() for key in ("scores", "labels") if key in named]
            rows = np.column_stack([named["boxes"].reshape(-1, 4), *columns])
            rows = rows if "scores" in named else rows[:, :4]
        else:
            rows = _array(answer)
    except KeyError, TypeError, ValueError:
        raise unreadable(model, answer) from None
    if not rows.size:
        return np.zeros((0, 6), np.float32)
    if rows.ndim != 2 or rows.shape[1] not in (5, 6):
        raise unreadable(model, answer)
    return np.c_[rows[:, :4], rows[:, 5] if rows.shape[1] > 5 else 0 * rows[:, 4], rows[:, 4]]


def checked(model: object, rows: np.ndarray, shape: Sequence[int], classes: int) -> np.ndarray:
    """Refuse rows that cannot be detections. Cut the rest to the picture, best first."""
    require(np.isfinite(rows).all(), f"{model} gives NaN. Check its weights, --mean and --std.")
    require(
        ((rows[:, 5] >= 0) & (rows[:, 5] <= 1 + _ROUNDING)).all(),
        f"{model} gives scores outside [0, 1]. A row must be corners, score and class.",
    )
    rows = np.array(rows[rows[:, 5] > 0], np.float32)
    require(
        len(rows) == 0 or (rows[:, 2:4] >= rows[:, :2]).mean() > 0.7,
        f"{model} gives boxes that are not left, top, right and bottom.",
    )
    rows[:, 4] *= classes > 1  # a lone class may have any number
    require(
        np.isin(rows[:, 4], range(classes)).all(),
        f"{model} gives classes that are not 0 to {classes - 1}. A row must be corners, score and "
        "class, which is a position in --classes.",
    )
    rows[:, :4] = rows[:, :4].clip(0, np.tile(shape[::-1], 2))
    rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
    return rows[np.argsort(-rows[:, 5], kind="stable")]


def unreadable(model: object, output: Any, classes: int | None = None) -> InputError:
    among = f" of {classes} class{'es' * (classes != 1)}" if classes else ""
    return InputError(
        f"{model} gives {_shapes(output)}, which we cannot read as detections{among}. {_READABLE}"
    )


def _shapes(output: Any) -> str:
    if hasattr(output, "shape"):
        return f"an array of shape {list(output.shape)}"
    if isinstance(output, Mapping):
        return " and ".join(f"{_shapes(x)} as '{name}'" for name, x in output.items()) or "{}"
    if isinstance(output, list | tuple) and output:
        return f"a list of {len(output)}, which starts with {_shapes(output[0])}"
    return f"a {type(output).__name__}"


def _array(value: Any) -> np.ndarray:
    value = value.detach().cpu().float().numpy() if hasattr(value, "detach") else value
    return np.array(value, np.float32)
