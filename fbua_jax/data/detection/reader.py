"""Reading a detection folder into a `Dataset`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from fbua_jax.data import prepared
from fbua_jax.data.dataset import MAX_BYTES, Dataset, Layout, assemble
from fbua_jax.data.detection.labels import NULLS, Box, Labels
from fbua_jax.data.detection.layout import survey
from fbua_jax.data.detection.recognition import holds_boxes
from fbua_jax.data.detection.yolo import is_yaml
from fbua_jax.data.files import abridged, list_files, root_of
from fbua_jax.data.large import MAX_SCENE_PIXELS, count_pixels, read_levels
from fbua_jax.data.listing import text
from fbua_jax.data.names import class_key, find_class
from fbua_jax.data.pixels import Decoded, check_scale, compact, read_pixels, to_pixels
from fbua_jax.data.raster import MAX_PIXELS
from fbua_jax.data.scenes import Scene, Scenes
from fbua_jax.errors import require, require_known
from fbua_jax.settings import Unlabelled

MAX_BOXES = 1024  # an image, and for each 4 megapixels of a larger one


class Entry(NamedTuple):
    """A scene that has been found but not yet decoded."""

    id: str
    labels: Labels
    read: Callable[[float | None], Decoded]  # given the scale
    count_pixels: Callable[[], int]


type _Found = tuple[str, dict[str, list[Entry]], list[str], Layout]  # a name, splits and notes


def read_scenes(
    path: str | os.PathLike[str],
    *,
    size: int | None = None,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
    unlabelled: Unlabelled | None = None,
    levels: bool = False,
) -> Dataset[Scenes]:
    """Read images with YOLO, Pascal VOC, COCO, LabelMe or DOTA labels.

    Args:
        path: The folder, a YOLO `data.yaml`, or `tfds:NAME`.
        size: Rescale each image so that its longer side is this. By default, leave it as it is.
        scale: The raw magnitude that maps to white, for 16-bit and float files.
        classes: The classes to read, in order. By default all that have a box, sorted by name.
        unlabelled: Whether an image with no label file is `empty` sea, or one to `skip`. By
            default it is empty, but if most images of a folder have none, you must choose.
        levels: Keep 8-bit images as uint8, in a quarter of the memory.
    """
    check_scale(scale)
    if unlabelled is not None:
        require_known("--unlabelled", unlabelled, get_args(Unlabelled))
    root = root_of(path)
    is_prepared = str(path).startswith(prepared.PREFIX)
    found = _prepared(str(path)) if is_prepared else _surveyed(root, unlabelled)
    name, entries, notes, layout = found
    every = [entry for split in entries.values() for entry in split]
    _check_memory(every, size, 1 if levels else 4)
    names, label_of = _classes((box for e in every for box in e.labels.boxes), classes, notes)
    require(names, f"The labels in {root} hold no boxes.")
    remarks: Counter[str] = Counter()
    splits, resized = {}, []
    for split, rows in entries.items():
        scenes = []
        for file, labels, read, _ in rows:
            image, remark = read(scale)
            scene, changes = _scene(file, compact(image) if levels else image, labels, label_of)
            remarks.update([remark, *sorted(changes)])
            resized += [file] if labels.size not in (None, image.shape[::-1]) else []
            scenes.append(scene.fitted(size) if size else scene)
        splits[split] = Scenes(tuple(scenes), names)
    # Public sets hold a few wrong sizes; where most are wrong, the images have been rescaled.
    require(
        2 * len(resized) <= len(every),
        f"The labels in {root} were drawn on images of another size: {abridged(resized, 3)}. "
        "Use the original images, or rescale the labels too.",
    )
    notes += [f"The labels state another size for {abridged(resized)}."] if resized else []
    dataset = assemble(name, splits, notes, remarks, lambda s: [x.content for x in s.items])
    return replace(dataset, layout=layout)


def holds_scenes(path: str | os.PathLike[str]) -> bool:
    """Whether `read_scenes` is the reader for this data, and not `read`."""
    if str(path).startswith(prepared.PREFIX):
        return prepared.has_boxes(str(path))
    root = root_of(path)
    return holds_boxes(root, list_files(root)) if root.is_dir() else is_yaml(root)


def _surveyed(root: Path, unlabelled: Unlabelled | None) -> _Found:
    if is_yaml(root) and not root.is_dir():
        require(root.exists(), f"{root} does not exist. Give a data.yaml, or its folder.")
        chosen, root = root.name, root.parent
        files = [file for file in list_files(root) if not is_yaml(file) or str(file) == chosen]
    else:
        files = list_files(root)
    splits, notes, layout = survey(root, files, unlabelled)

    def entry(file: str, labels: Labels) -> Entry:
        path = root / file
        return Entry(file, labels, partial(_read, path), partial(count_pixels, path))

    entries = {split: [entry(str(f), labels) for f, labels in splits[split]] for split in splits}
    return root.resolve().name, entries, notes, layout


def _prepared(spec: str) -> _Found:
    names, (splits, notes) = prepared.box_names(spec), prepared.records(spec)

    def entry(record: dict) -> Entry:
        name, objects, image = text(record["id"]), record["objects"], record["image"]
        origin, pairs = f"{name} of {spec}", zip(objects["label"], objects["bbox"], strict=True)
        boxes = [Box(names[label], tuple(box[[1, 0, 3, 2]]), origin) for label, box in pairs]
        read = partial(to_pixels, image, origin)
        return Entry(name, Labels(boxes, relative=True), read, lambda: image[..., 0].size)

    entries = {split: list(map(entry, records)) for split, records in splits.items()}
    return spec, entries, notes, Layout()


def _read(file: Path, scale: float | None) -> tuple[np.ndarray, str]:
    return (read_levels if count_pixels(file) > MAX_PIXELS else read_pixels)(file, scale)


def _check_memory(entries: Sequence[Entry], size: int | None, depth: int) -> None:
    counts = [size**2 if size else entry.count_pixels() for entry in entries]
    # An image over its own limit is refused by the decoder, which names it.
    needed = sum(n * (depth if n <= MAX_PIXELS else 2) for n in counts if n <= MAX_SCENE_PIXELS)
    require(
        needed <= MAX_BYTES,
        f"{len(entries):,} images {f'of {size} px' if size else 'at their full size'} need "
        f"{needed / 2**30:.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB. "
        "Use fewer images, or a smaller --size where the command takes one.",
    )


def _classes(
    boxes: Iterable[Box], asked: Sequence[str] | None, notes: list[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and the label of each spelling that is kept."""
    counts: Counter[str] = Counter()
    for box in boxes:
        require(
            box.name.casefold() not in NULLS,
            f"{box.origin}: its class is named {box.name or 'nothing'}. Give the class a name.",
        )
        counts[box.name] += 1
    found = sorted({class_key(n): n for n, _ in reversed(counts.most_common())}.values())
    if found == ["0"]:  # YOLO with no class list
        return tuple(asked or ["ship"]), {"0": 0}
    names = tuple(asked or found)
    keys = [class_key(found[find_class(name, found)]) for name in names]
    require(len(set(keys)) == len(keys), f"--classes must name each class once; got {asked}.")
    if others := [name for name in counts if class_key(name) not in keys]:
        notes.append(f"Left out the boxes of classes not in --classes: {abridged(others)}.")
    return names, {n: keys.index(class_key(n)) for n in counts if n not in others}


def _scene(
    name: str, image: np.ndarray, labels: Labels, label_of: dict[str, int]
) -> tuple[Scene, set[str]]:
    """Put the boxes in pixels and cut them to the image, with remarks on what that changed."""
    ships: list[list[float]] = []
    crowds: list[list[float]] = []
    areas, remarks, size = [], set(), image.shape[::-1]
    limits, most = np.array(size * 2), MAX_BOXES * max(image.size >> 22, 1)
    for box in (box for box in labels.boxes if box.name in label_of):
        corners = (np.array(box.corners) * (limits if labels.relative else 1)).astype(np.float32)
        cut = np.clip(corners, 0, limits)
        if _is_flat(box, corners):
            remarks.add("have a box with no area, which was left out")
            continue
        require(
            (cut[2:] > cut[:2]).all(),
            f"{box.origin}: the box lies outside its image of {size[0]} × {size[1]} px. "
            "Correct or remove it.",
        )
        if np.abs(cut - corners).max() > 0.01:
            remarks.add("have a box that crosses the edge, and was cut to it")
        (crowds if box.crowd else ships).append([*cut, label_of[box.name]])
        if box.crowd:
            remarks.add("have a crowd, which is neither trained on nor scored")
        else:
            areas.append(box.area)
        require(len(ships) <= most, f"{box.origin}: the limit is {most} boxes an image.")
    stated = None if np.isnan(areas).all() else np.array(areas)
    boxes, crowded = np.array(ships, np.float32), np.array(crowds, np.float32)
    return Scene(name, image, boxes, crowds=crowded, areas=stated), remarks


def _is_flat(box: Box, corners: np.ndarray) -> bool:
    sides = corners[2:] - corners[:2]
    require((sides >= 0).all(), f"{box.origin}: the box has a negative width or height.")
    return not sides.all()
