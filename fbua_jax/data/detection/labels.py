"""The three formats of box labels, each read as `Labels`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from fbua_jax.errors import InputError, require

MAX_LABEL_BYTES = 2**30


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # left, top, right, bottom
    origin: str  # the file and line, for a message


@dataclass(frozen=True)
class Labels:
    """Those of one image."""

    boxes: Sequence[Box] = ()
    relative: bool = False  # corners are shares of the width and height, not pixels
    size: tuple[float, ...] | None = None  # the width and height that the labels were drawn on


def _content(file: Path) -> bytes:
    require(file.stat().st_size <= MAX_LABEL_BYTES, f"{file} is over 1 GiB, the limit for labels.")
    return file.read_bytes()


def read_lines(file: Path) -> list[str]:
    try:
        return [line.strip() for line in _content(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def _numbers(values: Sequence[Any], origin: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values))
        if all(map(math.isfinite, numbers)):
            return numbers
    except ValueError, TypeError:
        pass
    shown = " ".join(map(str, values))[:80]
    raise InputError(f"{origin}: expected plain numbers with a decimal point; got '{shown}'.")


def read_names(file: Path) -> dict[int, str]:
    """YOLO's class list: one name a line, or `names` in a YAML file."""
    lines = read_lines(file)
    if file.suffix.lower() not in (".yaml", ".yml"):
        return dict(enumerate(filter(None, lines)))
    try:
        names = (yaml.load(_content(file), yaml.BaseLoader) or {}).get("names", [])
        if isinstance(names, dict):
            return {int(number): str(name) for number, name in names.items()}
        return dict(enumerate([names] if isinstance(names, str) else map(str, names)))
    except (yaml.YAMLError, AttributeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot read the class names in {file}: {reason}.") from error


def read_yolo(file: Path, names: Mapping[int, str]) -> Labels:
    """A line is a class and then centre and size, or the points of an outline."""
    boxes = []
    for number, line in enumerate(read_lines(file), 1):
        if not line or line.startswith("#"):
            continue
        origin = f"{file}, line {number}"
        label, *values = _numbers(line.split(), origin)
        require(
            len(values) >= 4 and len(values) % 2 == 0 and label >= 0 and label.is_integer(),
            f"{origin}: expected a class number, x, y, width and height; got '{line[:80]}'.",
        )
        require(
            max(map(abs, values)) <= 2,
            f"{origin}: YOLO's values are shares of the image, 0 to 1; got '{line[:80]}'.",
        )
        require(
            not names or label in names,
            f"{origin}: class {label:g} is not in the class list, which has {len(names)}.",
        )
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            (x, width), (y, height) = xs, ys
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            corners = min(xs), min(ys), max(xs), max(ys)
        boxes.append(Box(names.get(int(label), str(int(label))), corners, origin))
    return Labels(boxes, relative=True)


def read_voc(file: Path) -> Labels:
    try:
        root = ElementTree.fromstring(_content(file).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"Cannot read {file} as Pascal VOC: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    require(root.tag == "annotation", f"{file} is not Pascal VOC: it has no <annotation>.")
    boxes = []
    for number, found in enumerate(root.iter("object"), 1):
        origin, name = f"{file}, object {number}", found.findtext("name", "").strip()
        corners = [found.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
        require(
            name and None not in corners,
            f"{origin} needs a <name>, and a <bndbox> with xmin, ymin, xmax and ymax.",
        )
        boxes.append(Box(name, _numbers(corners, origin), origin))
    size = [root.findtext(f"size/{key}", "").strip() for key in ("width", "height")]
    return Labels(boxes, size=_size(size, str(file)))


def _size(values: Sequence[Any], origin: str) -> tuple[float, ...] | None:
    """Tools write zero, or nothing, for a size that they do not know."""
    size = _numbers([value or 0 for value in values], origin)
    return size if all(size) else None


def read_coco(file: Path) -> dict[str, Labels]:
    """By each image's `file_name`. A JSON file of another kind gives nothing."""
    try:
        content = json.loads(_content(file))
        if not (isinstance(content, dict) and {"images", "annotations"} <= content.keys()):
            return {}
        return dict(_coco_images(content, file))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {file} as COCO: {reason}.") from error


def _coco_images(content: dict, file: Path) -> Iterator[tuple[str, Labels]]:
    names = {str(kind["id"]): str(kind["name"]).strip() for kind in content["categories"]}
    boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in content["images"]}
    require(len(boxes) == len(content["images"]), f"{file} gives two images the same id.")
    for number, found in enumerate(content["annotations"], 1):
        origin = f"{file}, annotation {number}"
        image, kind = str(found["image_id"]), str(found["category_id"])
        require(image in boxes, f"{origin} is for image {image}, which the file does not list.")
        require(kind in names, f"{origin} is of category {kind}, which the file does not list.")
        require(len(found["bbox"]) == 4, f"{origin}: bbox must be left, top, width and height.")
        left, top, width, height = _numbers(found["bbox"], origin)
        boxes[image].append(Box(names[kind], (left, top, left + width, top + height), origin))
    for image in content["images"]:
        size = _size([image.get("width"), image.get("height")], str(file))
        yield image["file_name"].replace("\\", "/"), Labels(boxes[str(image["id"])], size=size)
