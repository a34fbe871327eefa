"""Deciding which images are read, with which labels and in which split."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fbua_jax.data.detection import labels as formats
from fbua_jax.data.detection.labels import Labels
from fbua_jax.data.files import IMAGE_SUFFIXES, few, is_image
from fbua_jax.data.listing import standard_splits
from fbua_jax.data.pixels import Decoded, read_pixels
from fbua_jax.data.places import split_named
from fbua_jax.errors import InputError, require

EXPECTED = (
    "Expected images with YOLO .txt or Pascal VOC .xml files of the same names, or a COCO .json."
)
_CONTAINERS = re.compile(r"(jpeg)?images?|labels?|annotations?|instances|coco|xmls?")
_CLASS_LISTS = re.compile(r"classes\.txt|labels\.txt|.*\.(names|labels|ya?ml)", re.IGNORECASE)


class Entry(NamedTuple):
    id: str
    labels: Labels
    read: Callable[[float | None], Decoded]  # given the scale


class _Label(NamedTuple):
    """Labels that name an image by its stem. `place` says where they lie."""

    place: PurePosixPath
    read: Callable[[], Labels]


def holds_boxes(files: Sequence[PurePosixPath]) -> bool:
    """Whether these files are detection data, not class folders."""
    images = [file for file in files if is_image(file)]
    stems, folders = {file.stem for file in images}, {file.parent for file in images}
    sidecars = [f for f in files if f.suffix.lower() in (".txt", ".xml") and f.stem in stems]
    jsons = [file for file in files if file.suffix.lower() == ".json"]
    names = {"" if split_named(f.name) else _bare(f.name) for f in folders}
    apart = any(not _bare(part) for file in sidecars for part in file.parent.parts)
    plain = {folder.name.casefold() for folder in folders} & {"images", "jpegimages"}
    coco = any(_CONTAINERS.search(str(f).casefold()) or split_named(f.stem) for f in jsons)
    splits_alone = names == {""} and any("images" in folder.parts for folder in folders)
    subsets = all(not name or re.match("train|test|val", name) for name in names)
    return bool(
        plain or apart or splits_alone or (len(names) == 1 and sidecars) or (subsets and coco)
    )


def _bare(part: str) -> str:
    return _CONTAINERS.sub("", part.casefold()).strip("._- ")


def _meaning(path: PurePosixPath) -> tuple[str, tuple[str, ...]]:
    """The split that a path names, and its parts that are neither splits nor `images/` and such."""
    parts = [bare for bare in map(_bare, path.parts) if bare]
    splits = [split_named(part) for part in parts]
    rest = tuple(part for part, split in zip(parts, splits, strict=True) if not split)
    return next(filter(None, reversed(splits)), ""), rest


def survey(root: Path, files: Sequence[PurePosixPath]) -> tuple[dict[str, list[Entry]], list[str]]:
    """The entries of each split, and notes. No image is decoded."""
    images = [file for file in files if is_image(file)]
    require(images, f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}). {EXPECTED}")
    notes: list[str] = []
    kind, by_stem = _best_format(root, files, images, notes)
    found = {file: _nearest(root, file, by_stem.get(file.stem, [])) for file in images}
    split_of = _splits(root, files, found)

    def leave_out(reason: str, unwanted: Callable[[PurePosixPath], object]) -> None:
        if gone := [file for file in found if unwanted(file)]:
            notes.append(f"Left out {len(gone):,} {reason}: {few(f.parent for f in gone)}.")
        for file in gone:
            del found[file]

    leave_out("outside any split", lambda file: not split_of[file])
    labelled = {(file.parent, split_of[file]) for file, label in found.items() if label}
    leave_out("in folders with no labels", lambda f: (f.parent, split_of[f]) not in labelled)
    if kind == "COCO":
        leave_out("that no COCO file lists", lambda file: not found[file])
    require(found, f"{root} has no labelled images. {' '.join([*notes, EXPECTED])}")
    _refuse_copies(root, {file: split_of[file] for file in found})
    if bare := [file for file, label in found.items() if not label]:
        notes.append(f"Read {len(bare):,} with no label file as having no ships: {few(bare)}.")
    splits = defaultdict(list)
    for file, label in found.items():
        labels = label.read() if label else Labels()
        splits[split_of[file]].append(Entry(str(file), labels, partial(read_pixels, root / file)))
    return standard_splits(splits), notes


def _best_format(
    root: Path, files: Sequence[PurePosixPath], images: list[PurePosixPath], notes: list[str]
) -> tuple[str, dict[str, list[_Label]]]:
    """The format that labels the most images, with its labels by stem."""
    stems = {file.stem for file in images}
    found: dict[str, dict[str, list[_Label]]] = {
        kind: defaultdict(list) for kind in ("YOLO", "Pascal VOC", "COCO")
    }
    names = _class_names(root, files)
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".txt" and file.stem in stems:
            read = partial(formats.read_yolo, root / file, names)
            found["YOLO"][file.stem].append(_Label(file.parent, read))
        elif suffix == ".xml":
            read = partial(formats.read_voc, root / file)
            found["Pascal VOC"][file.stem].append(_Label(file.parent, read))
        elif suffix == ".json":
            for name, own in formats.read_coco(root / file).items():
                image = PurePosixPath(name)
                place = file.with_suffix("").joinpath(*image.relative_to(image.anchor).parent.parts)
                found["COCO"][image.stem].append(_Label(place, partial(_same, own)))
    kind = max(found, key=lambda kind: len(found[kind].keys() & stems))
    require(found[kind].keys() & stems, f"No image in {root} has labels. {EXPECTED}")
    if others := [other for other in found if other != kind and found[other].keys() & stems]:
        notes.append(f"Read the {kind} labels, and not the {' or '.join(others)} ones.")
    if orphans := sorted(found[kind].keys() - stems):
        notes.append(f"Left out the labels of {len(orphans):,} missing images: {few(orphans)}.")
    return kind, found[kind]


def _same(labels: Labels) -> Labels:
    return labels


def _class_names(root: Path, files: Sequence[PurePosixPath]) -> dict[int, str]:
    lists = {f: formats.read_names(root / f) for f in files if _CLASS_LISTS.fullmatch(f.name)}
    distinct = {tuple(names.items()): file for file, names in lists.items() if names}
    require(
        len(distinct) < 2,
        f"{root} holds class lists that differ: {few(distinct.values())}. Keep one.",
    )
    return dict(next(iter(distinct), ()))


def _nearest(root: Path, image: PurePosixPath, labels: Sequence[_Label]) -> _Label | None:
    """Of the labels with an image's stem, those whose folders mirror the image's."""
    split, rest = _meaning(image.parent)

    def distance(label: _Label) -> tuple[int, bool]:
        own_split, own_rest = _meaning(label.place)
        return len({*rest} ^ {*own_rest}), not own_split

    usable = [label for label in labels if not split or _meaning(label.place)[0] in ("", split)]
    best = min(map(distance, usable), default=None)
    tied = [label for label in usable if distance(label) == best]
    if tied[1:] and len({tuple(box[:2] for box in label.read().boxes) for label in tied}) > 1:
        raise InputError(
            f"{root / image} has different labels in {few(label.place for label in tied)}. "
            "Keep one, or give a subfolder."
        )
    return tied[0] if tied else None


def _splits(
    root: Path, files: Sequence[PurePosixPath], found: Mapping[PurePosixPath, _Label | None]
) -> dict[PurePosixPath, str]:
    """By the images' folders, else by lists such as `train.txt`, else by where the labels lie."""
    by_folder = {file: _meaning(file.parent)[0] for file in found}
    if any(by_folder.values()):
        return by_folder
    listed = _listed(root, files)
    by_list = {file: listed.get(file.stem, "") for file in found}
    if any(by_list.values()):
        return by_list
    by_label = {file: _meaning(label.place)[0] if label else "" for file, label in found.items()}
    return by_label if any(by_label.values()) else dict.fromkeys(found, "all")


def _listed(root: Path, files: Sequence[PurePosixPath]) -> dict[str, str]:
    """Splits by stem. VOC's `trainval.txt` gives way to `train.txt` and `val.txt`."""
    lists = [f for f in files if f.suffix.lower() == ".txt" and f.parent.name != "Segmentation"]
    wide: dict[str, str] = {}
    exact: dict[str, str] = {}
    for file in lists:
        is_wide, split = file.stem.casefold() == "trainval", split_named(file.stem)
        for line in filter(None, formats.read_lines(root / file) if split or is_wide else ()):
            name = PurePosixPath(line.replace("\\", "/"))
            stem = name.stem if is_image(name) else name.name
            if is_wide:
                wide[stem] = "train"
            else:
                require(
                    exact.setdefault(stem, split) == split or "train" not in (split, exact[stem]),
                    f"{root / file} lists {stem}, which another list puts in {exact[stem]}.",
                )
    return wide | exact


def _refuse_copies(root: Path, split_of: Mapping[PurePosixPath, str]) -> None:
    """A release may hold the same images once for each style of label."""
    marks = {f: (split, f.name, (root / f).stat().st_size) for f, split in split_of.items()}
    counts = Counter(marks.values())
    repeated = [file for file, mark in marks.items() if counts[mark] > 1]
    require(
        2 * len(repeated) <= len(marks),
        f"{root} holds the same images in {few(f.parent for f in repeated)}. Give a subfolder.",
    )
