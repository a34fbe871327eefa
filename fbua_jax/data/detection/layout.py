"""Deciding which images are read, with which labels and in which split."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fbua_jax.data.detection import labels as formats
from fbua_jax.data.detection.labels import Labels
from fbua_jax.data.detection.paths import listed_splits, meaning
from fbua_jax.data.files import IMAGE_SUFFIXES, abridged, is_image
from fbua_jax.data.listing import standard_splits
from fbua_jax.data.names import class_key
from fbua_jax.data.pixels import Decoded, read_pixels
from fbua_jax.errors import InputError, require

EXPECTED = (
    "Expected images with YOLO .txt or Pascal VOC .xml files of the same names, or a COCO .json."
)
_CLASS_LISTS = re.compile(r"classes\.txt|labels\.txt|.*\.(names|labels|ya?ml)", re.IGNORECASE)
File = PurePosixPath


class Entry(NamedTuple):
    id: str
    labels: Labels
    read: Callable[[float | None], Decoded]  # given the scale


class _Label(NamedTuple):
    """Labels that name an image by its stem. `place` says where they lie."""

    place: File
    read: Callable[[], Labels]


def survey(root: Path, files: Sequence[File]) -> tuple[dict[str, list[Entry]], list[str]]:
    """The entries of each split, and notes. No image is decoded."""
    images = [file for file in files if is_image(file)]
    require(images, f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}). {EXPECTED}")
    notes: list[str] = []
    kind, by_stem = _best_format(root, files, {file.stem for file in images}, notes)
    # Unless the images have both, `val` and `test` are two words for one split.
    alike = {"val", "test"} - {meaning(file.parent).split for file in images}
    found = {file: _nearest(root, file, by_stem.get(file.stem, []), alike) for file in images}
    split_of = _splits(root, files, found)

    def leave_out(reason: str, unwanted: Callable[[File], object]) -> None:
        if gone := [file for file in found if unwanted(file)]:
            notes.append(f"Left out {len(gone):,} {reason}: {abridged(f.parent for f in gone)}.")
        for file in gone:
            del found[file]

    leave_out("outside any split", lambda file: not split_of[file])
    labelled = {(file.parent, split_of[file]) for file, label in found.items() if label}
    leave_out("in folders with no labels", lambda f: (f.parent, split_of[f]) not in labelled)
    if kind == "COCO":
        leave_out("that no COCO file lists", lambda file: not found[file])
    require(found, f"{root} has no labelled images. {' '.join([*notes, EXPECTED])}")
    leave_out(
        "that only share a name with an image, as masks do", {*_namesakes(found)}.__contains__
    )
    repeats = set(_repeats(root, {file: split_of[file] for file in found}))
    require(
        2 * len(repeats) < len(found),
        f"{root} holds its images again in {abridged(sorted(f.parent for f in repeats))}, as a "
        "release with several styles of label does. Give a subfolder.",
    )
    leave_out("that repeat an image of their split", repeats.__contains__)
    if bare := [file for file, label in found.items() if not label]:
        notes.append(f"Read {len(bare):,} with no label file as having no ships: {abridged(bare)}.")
    splits = defaultdict(list)
    for file, label in found.items():
        labels = label.read() if label else Labels()
        splits[split_of[file]].append(Entry(str(file), labels, partial(read_pixels, root / file)))
    return standard_splits(splits), notes


def _best_format(
    root: Path, files: Sequence[File], stems: set[str], notes: list[str]
) -> tuple[str, dict[str, list[_Label]]]:
    """The format that labels the most images, with its labels by stem."""
    found: dict[str, dict[str, list[_Label]]] = {
        kind: defaultdict(list) for kind in ("Pascal VOC", "YOLO", "COCO")
    }
    names, unreadable = cache(partial(_class_names, root, files)), []
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".txt" and file.stem in stems:
            read = partial(lambda path: formats.read_yolo(path, names()), root / file)
            found["YOLO"][file.stem].append(_Label(file.parent, read))
        elif suffix == ".xml":
            read = partial(formats.read_voc, root / file)
            found["Pascal VOC"][file.stem].append(_Label(file.parent, read))
        elif suffix == ".json":
            try:
                for stem, label in _coco_labels(root, file):
                    found["COCO"][stem].append(label)
            except InputError as error:
                unreadable.append(error)
    kind = max(found, key=lambda kind: len(found[kind].keys() & stems))
    if unreadable and (kind == "COCO" or not found[kind].keys() & stems):
        raise unreadable[0]
    require(found[kind].keys() & stems, f"No image in {root} has labels. {EXPECTED}")
    if others := [other for other in found if other != kind and found[other].keys() & stems]:
        notes.append(f"Read the {kind} labels, and not the {' or '.join(others)} ones.")
    if orphans := sorted(found[kind].keys() - stems):
        notes.append(
            f"Left out the labels of {len(orphans):,} missing images: {abridged(orphans)}."
        )
    return kind, found[kind]


def _coco_labels(root: Path, file: File) -> Iterator[tuple[str, _Label]]:
    for name, own in formats.read_coco(root / file).items():
        image = File(name)
        place = file.with_suffix("").joinpath(*image.relative_to(image.anchor).parent.parts)
        yield image.stem, _Label(place, partial(lambda labels: labels, own))


def _class_names(root: Path, files: Sequence[File]) -> dict[int, str]:
    lists = {f: formats.read_names(root / f) for f in files if _CLASS_LISTS.fullmatch(f.name)}
    distinct = {tuple(map(class_key, own.values())): file for file, own in lists.items() if own}
    require(
        len(distinct) < 2,
        f"{root} holds class lists that differ: {abridged(distinct.values())}. Keep one.",
    )
    return next((lists[file] for file in distinct.values()), {})


def _distance(image: File, label: _Label) -> tuple[int, bool]:
    own = meaning(label.place)
    return len(meaning(image.parent).rest ^ own.rest), not own.split


def _nearest(root: Path, image: File, labels: Sequence[_Label], alike: set[str]) -> _Label | None:
    """Of the labels with an image's stem, those whose folders mirror the image's."""
    split = meaning(image.parent).split
    fitting = {"", split} | (alike if split != "train" else set())
    usable = [label for label in labels if not split or meaning(label.place).split in fitting]
    best = min((_distance(image, label) for label in usable), default=None)
    tied = [label for label in usable if _distance(image, label) == best]
    if tied[1:] and len({tuple(box[:2] for box in label.read().boxes) for label in tied}) > 1:
        raise InputError(
            f"{root / image} has different labels in {abridged(label.place for label in tied)}. "
            "Keep one, or give a subfolder."
        )
    return tied[0] if tied else None


def _splits(
    root: Path, files: Sequence[File], found: Mapping[File, _Label | None]
) -> dict[File, str]:
    """By the images' folders, else by lists such as `train.txt`, else by where the labels lie."""
    by_folder = {file: meaning(file.parent).split for file in found}
    if any(by_folder.values()):
        return by_folder
    listed = listed_splits(root, files, {file.stem for file in found})
    by_list = {file: listed.get(file.stem, "") for file in found}
    if any(by_list.values()):
        return by_list
    by_label = {file: meaning(label.place).split if label else "" for file, label in found.items()}
    return by_label if any(by_label.values()) else dict.fromkeys(found, "all")


def _namesakes(found: Mapping[File, _Label | None]) -> Iterator[File]:
    """Images whose label lies nearer to another image."""
    claims: dict[_Label, dict[File, tuple[int, bool]]] = defaultdict(dict)
    for file, label in found.items():
        if label:
            claims[label][file] = _distance(file, label)
    for distances in claims.values():
        yield from (file for file, own in distances.items() if own > min(distances.values()))


def _repeats(root: Path, split_of: Mapping[File, str]) -> Iterator[File]:
    first: dict[tuple[str, str], File] = {}
    for file, split in split_of.items():
        earlier = first.setdefault((split, file.name), file)
        if earlier != file and (root / earlier).read_bytes() == (root / file).read_bytes():
            yield file
