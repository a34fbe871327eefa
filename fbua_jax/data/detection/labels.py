"""What every format of box labels is read as, and the steps that their readers share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fbua_jax.errors import InputError, require

MAX_LABEL_BYTES = 2**30
NULLS = "", "~", "null"  # as YAML spells nothing

Numbers = tuple[float, ...]


class Box(NamedTuple):
    name: str
    corners: Numbers  # left, top, right, bottom
    origin: str  # the file and line, for a message
    crowd: bool = False
    area: float = math.nan  # of the ship itself, where the labels state it


@dataclass(frozen=True)
class Labels:
    """The labels of one image."""

    boxes: Sequence[Box] = ()
    relative: bool = False  # corners are shares of the width and height, not pixels
    size: Numbers | None = None  # the width and height that the labels were drawn on
    numbers: tuple[tuple[str, int], ...] = ()  # of all classes by name, where the format has such


def read_bytes(file: Path) -> bytes:
    try:
        size = file.stat().st_size
        require(size <= MAX_LABEL_BYTES, f"{file} is over 1 GiB, the limit for labels.")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Mend or remove it.") from error


def read_lines(file: Path) -> list[str]:
    try:
        return [line.strip() for line in read_bytes(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def read_rows(file: Path) -> list[tuple[str, list[str]]]:
    """Read the origin and the words of each line that is neither blank nor a comment."""
    return [
        (f"{file}, line {number}", line.split())
        for number, line in enumerate(read_lines(file), 1)
        if line and not line.startswith("#")
    ]


def numbers(values: Sequence[Any], origin: str) -> Numbers:
    try:
        parsed = tuple(map(float, values))
        if all(map(math.isfinite, parsed)):
            return parsed
    except ValueError, TypeError, OverflowError:
        pass
    raise InputError(f"{origin}: expected plain numbers with a decimal point; got {shown(values)}.")


def shown(values: Sequence[Any]) -> str:
    """Quote the start of a line, for a message."""
    return f"'{' '.join(map(str, values))[:80]}'"


def stated_size(values: Sequence[Any], origin: str) -> Numbers | None:
    """Parse a width and height. Tools write zero, or nothing, for a size that they do not know."""
    size = numbers([value or 0 for value in values], origin)
    return size if all(size) else None


def enclosing(points: Sequence[float]) -> Numbers:
    """The corners of the upright box around points given as x, y, x, y and so on."""
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def centred(x: float, y: float, width: float, height: float) -> Numbers:
    """The corners of a box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
