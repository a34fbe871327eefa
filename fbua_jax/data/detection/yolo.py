"""YOLO's label files, and the class lists and YAML files that describe them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import yaml

from fbua_jax.data.detection.labels import (
    Box,
    Labels,
    Numbers,
    centred,
    enclosing,
    numbers,
    read_bytes,
    read_lines,
    read_rows,
    shown,
)
from fbua_jax.data.files import abridged
from fbua_jax.data.names import class_key
from fbua_jax.errors import InputError, require

_CLASS_LISTS = re.compile(r"classes\.txt|labels\.txt|.*\.(names|labels)", re.IGNORECASE)
_SAMPLED_LINES = 200


class Description(NamedTuple):
    """What a folder's class lists and YAML files say about its label files."""

    names: dict[int, str]
    keypoint_values: int = 0  # after each box, from `kpt_shape`
    outlines: bool = False  # from `task`


def is_yaml(file: PurePosixPath | Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def read_yaml(file: Path) -> dict[str, Any]:
    """Read a YAML mapping with every value as text, so that a class may be called `no`."""
    try:
        content = yaml.load(read_bytes(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}.") from error
    return content if isinstance(content, dict) else {}


def describe(root: Path, files: Sequence[PurePosixPath]) -> Description:
    lists = {
        file: dict(enumerate(filter(None, read_lines(root / file))))
        for file in files
        if _CLASS_LISTS.fullmatch(file.name)
    }
    keypoint_values, outlines = 0, False
    for file in filter(is_yaml, files):
        content = read_yaml(root / file)
        try:
            lists[file] = _names(content.get("names", []))
            if shape := content.get("kpt_shape"):
                keypoint_values = math.prod(map(int, shape))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Cannot read {root / file}: {error}. Expected `names` such as [ship, boat], and "
                "any `kpt_shape` such as [2, 3]."
            ) from error
        outlines |= content.get("task") in ("segment", "obb")
    distinct = {tuple(map(class_key, names.values())): f for f, names in lists.items() if names}
    require(
        len(distinct) < 2,
        f"{root} holds class lists that differ: {abridged(distinct.values())}. Keep one.",
    )
    return Description(
        next(map(lists.__getitem__, distinct.values()), {}), keypoint_values, outlines
    )


def _names(names: Any) -> dict[int, str]:
    listed = [names] if isinstance(names, str) else names
    pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
    return {int(number): str.strip(name) for number, name in pairs}


def read_yolo(file: Path, description: Description, outlined: Callable[[], bool]) -> Labels:
    """Read lines of a class, then a centre and size with any extra values, or an outline.

    `outlined` says which of the two a long line is, where the description does not.
    """
    boxes, (names, keypoint_values, outlines) = [], description
    for origin, words in read_rows(file):
        label, *values = numbers(words, origin)
        expected = f"{origin}: expected a class number, x, y, width and height"
        require(
            label >= 0 and label.is_integer() and len(values) >= 4,
            f"{expected}; got {shown(words)}.",
        )
        require(
            not names or label in names,
            f"{origin}: class {label:g} is not in the class list, which has {len(names)}.",
        )
        extra = len(values) - 4
        if extra and keypoint_values:
            require(
                0 <= extra - keypoint_values <= 2,  # a score and a track may follow
                f"{expected}, then the {keypoint_values} values of kpt_shape; got {shown(words)}.",
            )
        is_outline = extra > 1 and not keypoint_values and (outlines or outlined())
        require(
            extra != 1 and not (is_outline and extra % 2),
            f"{expected}, or pairs of x and y; got {shown(words)}. The last value may be a score "
            "or an angle. Remove a score, and write a rotated box as its four corners.",
        )
        values = values if is_outline else values[:4]
        require(
            max(map(abs, values)) <= 2,
            f"{origin}: YOLO's values are shares of the image, 0 to 1; got {shown(words)}.",
        )
        corners = enclosing(values) if is_outline else centred(*values)
        boxes.append(Box(names.get(int(label), str(int(label))), corners, origin))
    return Labels(boxes, relative=True, numbers=tuple((name, n) for n, name in names.items()))


def holds_outlines(files: Iterable[Path]) -> bool:
    """Whether the long lines of a folder are outlines, and not boxes with extra values.

    One line can often be read both ways, so the folder's lines vote.
    """
    rows = (row for file in files for row in read_rows(file) if len(row[1]) > 6)
    sample = list(islice(rows, _SAMPLED_LINES))
    readings = [_reading(numbers(words[1:], origin)) for origin, words in sample]
    votes = Counter(readings)
    if votes["box"] == len(sample):
        return False
    if 2 * votes["outline"] > len(sample):
        return True
    origin, words = next(
        row for row, said in zip(sample, readings, strict=True) if said != "outline"
    )
    raise InputError(
        f"{origin}: cannot tell whether {shown(words)} is an outline, or a box and keypoints. "
        "Say which in data.yaml: `task: segment`, or `kpt_shape: [keypoints, 2 or 3]`."
    )


def _reading(values: Numbers) -> str:
    """Judge a line of six or more values as a `box` with extras, an `outline`, or `unclear`."""
    extra = np.array(values[4:])
    has_track = len(extra) == 2 and 0 <= extra[0] <= 1 <= extra[1] and extra[1].is_integer()
    has_visibility = len(extra) % 3 == 0 and np.isin(extra[2::3], (0, 1, 2)).all()
    if has_track or has_visibility:
        return "box"
    if len(extra) % 2:
        return "outline"  # with a score, which its reader refuses
    centre, size, points = np.array(values[:2]), np.array(values[2:4]), extra.reshape(-1, 2)
    points = points[points.any(1)]  # an absent keypoint is written as 0 0
    if not len(points):
        return "unclear"
    if (np.abs(points - centre) > 0.75 * size).any():
        return "outline"
    # An outline has its first point on its rim, and its second near the others.
    low, high = points.min(0), points.max(0)
    central = (np.abs(centre - (low + high) / 2) <= (high - low) / 4).all()
    low, high = np.minimum(low, centre), np.maximum(high, centre)
    remote = np.maximum(low - size, size - high).max() > (high - low).max()
    return "unclear" if central or remote else "outline"
