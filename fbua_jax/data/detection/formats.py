"""Readers of Pascal VOC, DOTA, LabelMe and COCO labels. Any shape becomes its enclosing box."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fbua_jax.data.detection.labels import (
    Box,
    Labels,
    Numbers,
    centred,
    enclosing,
    numbers,
    read_bytes,
    read_rows,
    shown,
    stated_size,
)
from fbua_jax.errors import InputError, require

_UPRIGHT = "xmin", "ymin", "xmax", "ymax"
_ROTATED = "cx", "cy", "w", "h", "angle"
_POINT_TAG = re.compile(r"([xy])(\d+|_(?:left|right)_(?:top|bottom))")
_DOTA_HEADERS = "imagesource:", "gsd:"
_LABELME_AREAS = "polygon", "rectangle", "rotation", "oriented_rectangle", "circle", "mask"
_LABELME_RESERVED = "__ignore__", "_background_"


def read_voc(file: Path) -> Labels:
    try:
        root = ElementTree.fromstring(read_bytes(file).lstrip())
    except InputError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"Cannot read {file} as Pascal VOC: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    require(root.tag == "annotation", f"{file} is not Pascal VOC: it has no <annotation>.")
    boxes = []
    for number, found in enumerate(root.iter("object"), 1):
        origin = f"{file}, object {number}"
        boxes.append(Box(found.findtext("name", "").strip(), _voc_corners(found, origin), origin))
    size = [root.findtext(f"size/{key}", "").strip() for key in ("width", "height")]
    return Labels(boxes, size=stated_size(size, str(file)))


def _voc_corners(found: ElementTree.Element, origin: str) -> Numbers:
    for shape in "bndbox", "robndbox", "rotated_bndbox", "polygon":
        values = {field.tag: field.text for field in found.iterfind(f"{shape}/*")}
        if values.keys() >= {*_UPRIGHT}:
            return numbers([values[key] for key in _UPRIGHT], origin)
        points = {match[2] for tag in values if (match := _POINT_TAG.fullmatch(tag))}
        if len(points) > 2:
            pairs = [values.get(axis + point) for point in sorted(points) for axis in "xy"]
            return enclosing(numbers(pairs, origin))
        if values.keys() >= {*_ROTATED}:
            # Another order than roLabelImg's hints at another meaning: the box turned by 90°.
            require(
                [*values].index("w") < [*values].index("h"),
                f"{origin} lists <h> before <w>, and tools differ on which the angle belongs to. "
                "Write the side that lies along the angle first, as <w>.",
            )
            return _rotated(numbers([values[key] for key in _ROTATED], origin), origin)
    raise InputError(
        f"{origin} needs a <bndbox> with xmin, ymin, xmax and ymax, or a <robndbox> with cx, cy, "
        "w, h and angle."
    )


def _rotated(values: Numbers, origin: str) -> Numbers:
    x, y, width, height, angle = values
    require(min(width, height) >= 0, f"{origin}: the box has a negative width or height.")
    require(abs(angle) < 6.3, f"{origin}: the angle must be in radians; got {angle:g}. Convert it.")
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    return centred(x, y, width * cos + height * sin, width * sin + height * cos)


def is_dota(words: list[str]) -> bool:
    """Whether a line is DOTA's header, or has a class name after eight values."""
    return words[0].startswith(_DOTA_HEADERS) or (len(words) > 8 and words[8][0].isalpha())


def read_dota(file: Path) -> Labels:
    """Read lines of four corners in pixels, a class name, and perhaps a difficulty."""
    boxes = []
    for origin, words in read_rows(file):
        if words[0].startswith(_DOTA_HEADERS):
            continue
        require(
            is_dota(words),
            f"{origin}: expected x and y of four corners, then a class name; got {shown(words)}.",
        )
        name = " ".join(words[8:-1] if words[-1].isdecimal() else words[8:])
        corners = enclosing(numbers(words[:8], origin))
        require(
            max(corners) > 1 or not any(corners),
            f"{origin}: DOTA's corners are in pixels, not shares of the image; got {shown(words)}.",
        )
        boxes.append(Box(name, corners, origin))
    return Labels(boxes)


def read_json(file: Path) -> Labels | dict[str, Labels]:
    """Read a LabelMe file, or a COCO file by each image's `file_name`. Other JSON gives nothing."""
    with _reading(file, "JSON"):
        content = json.loads(read_bytes(file))
    keys = set(content) if isinstance(content, dict) else set()
    if {"images", "annotations"} <= keys:
        with _reading(file, "COCO"):
            return dict(_coco_images(content, file))
    if "shapes" in keys:
        with _reading(file, "LabelMe"):
            size = [content.get("imageWidth"), content.get("imageHeight")]
            return Labels(_labelme_boxes(content, file), size=stated_size(size, str(file)))
    return {}


@contextmanager
def _reading(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {file} as {kind}: {reason}.") from error


def _name(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _labelme_boxes(content: dict, file: Path) -> list[Box]:
    """One box for each shape, or for all the shapes that share a label and a `group_id`."""
    parts: dict[tuple[str, object], list[Box]] = defaultdict(list)
    for number, shape in enumerate(content["shapes"], 1):
        origin, name = f"{file}, shape {number}", _name(shape["label"])
        kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
        is_keypoint = kind == "point" and group is not None
        if is_keypoint or name in _LABELME_RESERVED:
            continue
        points = numbers([value for x, y in shape["points"] for value in (x, y)], origin)
        require(
            kind in _LABELME_AREAS and points,
            f"{origin} is a '{kind}' of {len(points) // 2} points, which gives no box. "
            "Draw a rectangle, polygon or circle, or remove it.",
        )
        if kind == "circle":
            diameter = 2 * math.dist(points[:2], points[2:])
            points = centred(points[0], points[1], diameter, diameter)
        parts[name, origin if group is None else group].append(Box(name, points, origin))
    return [
        boxes[0]._replace(corners=enclosing([value for box in boxes for value in box.corners]))
        for boxes in parts.values()
    ]


def _coco_images(content: dict, file: Path) -> Iterator[tuple[str, Labels]]:
    names = {str(kind["id"]): _name(kind["name"]) for kind in content["categories"]}
    boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in content["images"]}
    require(len(boxes) == len(content["images"]), f"{file} gives two images the same id.")
    for number, found in enumerate(content["annotations"], 1):
        origin = f"{file}, annotation {number}"
        image, kind = str(found["image_id"]), str(found["category_id"])
        require(image in boxes, f"{origin} is for image {image}, which the file does not list.")
        require(kind in names, f"{origin} is of category {kind}, which the file does not list.")
        require(len(found["bbox"]) == 4, f"{origin}: bbox must be left, top, width and height.")
        left, top, width, height = numbers(found["bbox"], origin)
        crowd, area = numbers([found.get(key) or 0 for key in ("iscrowd", "area")], origin)
        require(area >= 0, f"{origin}: area must not be negative; got {area:g}.")
        corners = left, top, left + width, top + height
        boxes[image].append(Box(names[kind], corners, origin, bool(crowd), area or math.nan))
    ids = tuple((_name(kind["name"]), kind["id"]) for kind in content["categories"])
    for image in content["images"]:
        size = stated_size([image.get("width"), image.get("height")], str(file))
        labels = Labels(boxes[str(image["id"])], size=size, numbers=ids)
        yield image["file_name"].replace("\\", "/"), labels
