"""Reading a detection folder into a `Dataset`."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from fbua_jax.data import prepared
from fbua_jax.data.dataset import MAX_BYTES, Dataset, assemble
from fbua_jax.data.detection.labels import Box, Labels
from fbua_jax.data.detection.layout import Entry, survey
from fbua_jax.data.detection.paths import holds_boxes
from fbua_jax.data.files import abridged, list_files, root_of
from fbua_jax.data.listing import text
from fbua_jax.data.names import class_key, find_class
from fbua_jax.data.pixels import check_scale, to_pixels
from fbua_jax.data.scenes import Scene, Scenes
from fbua_jax.errors import require

MAX_BOXES = 1024  # an image


def read_scenes(
    path: str | os.PathLike[str],
    *,
    size: int | None = None,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
) -> Dataset[Scenes]:
    """Read images with YOLO, Pascal VOC or COCO labels.

    Args:
        path: The folder, or `tfds:NAME`.
        size: Rescale each image so that its longer side is this. By default, leave it as it is.
        scale: The raw magnitude that maps to white, for 16-bit and float files.
        classes: The classes to read, in order. By default all that have a box, sorted by name.
    """
    check_scale(scale)
    root = root_of(path)
    is_prepared = str(path).startswith(prepared.PREFIX)
    entries, notes = _prepared(str(path)) if is_prepared else survey(root, list_files(root))
    every = [entry for split in entries.values() for entry in split]
    require(
        4 * len(every) * (size or 0) ** 2 <= MAX_BYTES,
        f"{len(every):,} images of {size} px need over {MAX_BYTES // 2**30} GiB, the limit. "
        "Use a smaller --size or fewer images.",
    )
    names, label_of = _classes((box.name for e in every for box in e.labels.boxes), classes, notes)
    require(names, f"The labels in {root} hold no boxes.")
    remarks: Counter[str] = Counter()
    splits, resized = {}, []
    for split, rows in entries.items():
        scenes = []
        for file, labels, read in rows:
            image, remark = read(scale)
            boxes, changes = _boxes(labels, image.shape[::-1], label_of)
            remarks.update([remark, *changes])
            resized += [file] if labels.size not in (None, image.shape[::-1]) else []
            scene = Scene(file, image, boxes)
            scenes.append(scene.fitted(size) if size else scene)
        splits[split] = Scenes(tuple(scenes), names)
    # Public sets hold a few wrong sizes; where most are wrong, the images have been rescaled.
    require(
        2 * len(resized) <= len(every),
        f"The labels in {root} were drawn on images of another size: {abridged(resized, 3)}. "
        "Use the original images, or rescale the labels too.",
    )
    notes += [f"The labels state another size for {abridged(resized)}."] if resized else []
    name = str(path) if is_prepared else root.resolve().name
    return assemble(name, splits, notes, remarks, lambda s: [scene.content for scene in s.items])


def holds_scenes(path: str | os.PathLike[str]) -> bool:
    """Whether `read_scenes` is the reader for this data, and not `read`."""
    if str(path).startswith(prepared.PREFIX):
        return prepared.has_boxes(str(path))
    return root_of(path).is_dir() and holds_boxes(list_files(root_of(path)))


def _prepared(spec: str) -> tuple[dict[str, list[Entry]], list[str]]:
    names, (splits, notes) = prepared.box_names(spec), prepared.records(spec)

    def entry(record: dict) -> Entry:
        name, objects = text(record["id"]), record["objects"]
        origin, pairs = f"{name} of {spec}", zip(objects["label"], objects["bbox"], strict=True)
        boxes = [Box(names[label], tuple(box[[1, 0, 3, 2]]), origin) for label, box in pairs]
        return Entry(
            name, Labels(boxes, relative=True), partial(to_pixels, record["image"], origin)
        )

    return {split: list(map(entry, own)) for split, own in splits.items()}, notes


def _classes(
    spellings: Iterable[str], asked: Sequence[str] | None, notes: list[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and the label of each spelling that is kept."""
    counts = Counter(spellings)
    found = sorted({class_key(n): n for n, _ in reversed(counts.most_common())}.values())
    if found == ["0"]:  # YOLO with no class list
        return tuple(asked or ["ship"]), {"0": 0}
    names = tuple(asked or found)
    keys = [class_key(found[find_class(name, found)]) for name in names]
    require(len(set(keys)) == len(keys), f"--classes must name each class once; got {asked}.")
    if others := [name for name in counts if class_key(name) not in keys]:
        notes.append(f"Left out the boxes of classes not in --classes: {abridged(others)}.")
    return names, {n: keys.index(class_key(n)) for n in counts if n not in others}


def _boxes(
    labels: Labels, size: tuple[int, ...], label_of: dict[str, int]
) -> tuple[np.ndarray, set[str]]:
    """The boxes in pixels, cut to the image, and remarks on what that changed."""
    rows, remarks, limits = [], set(), np.array(size * 2)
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
        rows.append([*cut, label_of[box.name]])
        require(len(rows) <= MAX_BOXES, f"{box.origin}: the limit is {MAX_BOXES} boxes an image.")
    return np.array(rows, np.float32), remarks


def _is_flat(box: Box, corners: np.ndarray) -> bool:
    sides = corners[2:] - corners[:2]
    require((sides >= 0).all(), f"{box.origin}: the box has a negative width or height.")
    return not sides.all()
