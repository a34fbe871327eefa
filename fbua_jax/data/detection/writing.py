"""Scenes as lossless files with their labels, in the format that their data set came in."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import yaml

from fbua_jax.data.dataset import Layout
from fbua_jax.data.encoding import encode_image, file_stem
from fbua_jax.data.names import class_key
from fbua_jax.data.scenes import Scene, Scenes

type Files = Iterator[tuple[str, bytes]]


class _Entry(NamedTuple):
    stem: str
    file: str  # the image's name
    scene: Scene
    names: Sequence[str]  # of the classes, as the data set spells them

    @property
    def boxes(self) -> list[tuple[str, list[float]]]:
        return [(self.names[int(row[4])], row[:4]) for row in self.scene.boxes.tolist()]


def encode_scenes(
    splits: Mapping[str, Scenes], layout: Layout, scale: float | None = None, jpg: bool = False
) -> Files:
    """Yield the path and content of each image and label file.

    Args:
        splits: The scenes by the name of their split.
        layout: Their format, and the numbers of their classes.
        scale: What white is in a float file, which is written for a scene that is not 8-bit.
        jpg: Call Pascal VOC's images .jpg, as its loaders expect, though they stay PNG inside.
    """
    classes = next(iter(splits.values())).classes
    numbers = dict(layout.numbers) or {
        name: int(name) if name.isdecimal() else place for place, name in enumerate(classes)
    }
    spelled = {class_key(name): name for name in numbers}
    names = [spelled.get(class_key(name), next(iter(numbers))) for name in classes]
    is_voc, taken = layout.format == "Pascal VOC", set[str]()
    for split, scenes in splits.items():
        entries, folder = [], "JPEGImages" if is_voc else _folder(layout, "images", split)
        for scene in scenes.items:
            stem = file_stem(scene.id)
            stem += f"~{len(taken)}" * (stem.casefold() in taken)  # no stem holds a tilde
            taken.add(stem.casefold())
            suffix, content = encode_image(scene.image[..., None], scale or 1)
            suffix = ".jpg" if jpg and is_voc and suffix == ".png" else suffix
            entries.append(_Entry(stem, stem + suffix, scene, names))
            yield f"{folder}/{stem}{suffix}", content
        for path, text in _WRITERS[layout.format](entries, split, layout, numbers):
            yield path, text.encode()
    if layout.format == "YOLO":
        folders = {split: _folder(layout, "images", split) for split in splits}
        listed = {number: name for name, number in numbers.items()}
        every = {n: listed.get(n, str(n)) for n in range(max(listed) + 1)}
        yield "data.yaml", yaml.safe_dump(folders | {"names": every}, allow_unicode=True).encode()


def _folder(layout: Layout, kind: str, split: str) -> str:
    return f"{split}/{kind}" if layout.splits_first else f"{kind}/{split}"


type _Texts = Iterator[tuple[str, str]]


def _yolo(entries: Sequence[_Entry], split: str, layout: Layout, numbers: Mapping) -> _Texts:
    for entry in entries:
        lines = []
        for name, corners in entry.boxes:
            first, second = np.reshape(corners, (2, 2)) / entry.scene.image.shape[::-1]
            values = *(first + second) / 2, *(second - first)
            lines.append(f"{numbers[name]} {' '.join(f'{x:.10f}' for x in values)}\n")
        yield f"{_folder(layout, 'labels', split)}/{entry.stem}.txt", "".join(lines)


def _dota(entries: Sequence[_Entry], split: str, layout: Layout, numbers: Mapping) -> _Texts:
    for entry in entries:
        lines = [
            f"{left} {top} {right} {top} {right} {bottom} {left} {bottom} {name} 0\n"
            for name, (left, top, right, bottom) in entry.boxes
        ]
        yield f"{_folder(layout, 'labelTxt', split)}/{entry.stem}.txt", "".join(lines)


def _labelme(entries: Sequence[_Entry], split: str, layout: Layout, numbers: Mapping) -> _Texts:
    for entry in entries:
        height, width = entry.scene.image.shape
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [corners[:2], corners[2:]]}
            for name, corners in entry.boxes
        ]
        image = {"imagePath": entry.file, "imageHeight": height, "imageWidth": width}
        content = {"shapes": shapes, "imageData": None, **image}
        yield f"{_folder(layout, 'images', split)}/{entry.stem}.json", json.dumps(content)


def _voc(entries: Sequence[_Entry], split: str, layout: Layout, numbers: Mapping) -> _Texts:
    def add(parent: Element, tag: str, **fields: object) -> Element:
        element = SubElement(parent, tag)
        for key, value in fields.items():
            SubElement(element, key).text = str(value)
        return element

    for entry in entries:
        root, (height, width) = Element("annotation"), entry.scene.image.shape
        SubElement(root, "filename").text = entry.file
        add(root, "size", width=width, height=height, depth=1)
        for name, corners in entry.boxes:
            values = [int(x) if x.is_integer() else x for x in corners]
            fields = dict(zip(("xmin", "ymin", "xmax", "ymax"), values, strict=True))
            add(add(root, "object", name=name, difficult=0), "bndbox", **fields)
        yield f"Annotations/{entry.stem}.xml", tostring(root, "unicode")
    yield f"ImageSets/Main/{split}.txt", "".join(f"{entry.stem}\n" for entry in entries)


def _coco(entries: Sequence[_Entry], split: str, layout: Layout, numbers: Mapping) -> _Texts:
    images, annotations = [], list[dict]()
    for number, (_, file, scene, names) in enumerate(entries, 1):
        height, width = scene.image.shape
        images.append({"id": number, "file_name": file, "height": height, "width": width})
        rows = np.c_[np.r_[scene.boxes, scene.crowds], scene.truth()[:, 5:]].tolist()
        for left, top, right, bottom, kind, area, crowd in rows:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": numbers[names[int(kind)]],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": area * math.prod(scene.zoom),
                    "iscrowd": int(crowd),
                }
            )
    categories = [{"id": number, "name": name} for name, number in numbers.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    yield f"annotations/instances_{split}.json", json.dumps(content)


_WRITERS: dict[str, Callable[..., _Texts]] = {
    "YOLO": _yolo,
    "DOTA": _dota,
    "LabelMe": _labelme,
    "Pascal VOC": _voc,
    "COCO": _coco,
}
