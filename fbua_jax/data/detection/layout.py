"""Deciding which images are read, with which labels and in which split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fbua_jax.data.dataset import Layout
from fbua_jax.data.detection import formats, yolo
from fbua_jax.data.detection.labels import Labels, read_rows
from fbua_jax.data.detection.paths import meaning
from fbua_jax.data.detection.splits import Declared, declared_splits, listed_splits
from fbua_jax.data.files import IMAGE_SUFFIXES, abridged, is_image
from fbua_jax.data.listing import standard_splits
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Unlabelled

EXPECTED = (
    "Expected images with label files of the same names (YOLO or DOTA .txt, Pascal VOC .xml, "
    "LabelMe .json), or a COCO .json."
)
_FORMATS = "Pascal VOC", "YOLO", "COCO", "LabelMe", "DOTA"  # the first wins a tie
File = PurePosixPath
type Distance = tuple[int, bool, bool]


class _Label(NamedTuple):
    """Labels that name an image by its stem."""

    folder: File  # for COCO, the file's path and then the folder that it gives the image
    read: Callable[[], Labels]


def survey(
    root: Path, files: Sequence[File], unlabelled: Unlabelled | None
) -> tuple[dict[str, list[tuple[File, Labels]]], list[str], Layout]:
    """Find the images of each split and their labels, with notes. No image is decoded."""
    notes: list[str] = []
    declared = declared_splits(root, files, notes)
    files = [*files, *(declared.outside if declared else ())]
    images = [file for file in files if is_image(file)]
    require(
        images,
        " ".join([f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}).", *notes, EXPECTED]),
    )
    kind, by_stem = _best_format(root, files, {file.stem for file in images}, notes)
    # Unless the images have both, `val` and `test` are two words for one split.
    alike = {"val", "test"} - {meaning(file.parent).split for file in images}
    found = {file: _nearest(root, file, by_stem.get(file.stem, []), alike) for file in images}
    split_of = _splits(root, files, found, declared)

    def leave_out(reason: str, unwanted: Callable[[File], object]) -> None:
        if gone := [file for file in found if unwanted(file)]:
            notes.append(f"Left out {len(gone):,} {reason}: {abridged(f.parent for f in gone)}.")
        for file in gone:
            del found[file]

    def folder(file: File) -> tuple[File, str]:
        return file.parent, split_of[file]

    leave_out("outside any split", lambda file: not split_of[file])
    labelled = {folder(file) for file, label in found.items() if label}
    # A YAML file may name a folder of empty sea among those of a labelled split.
    splits_labelled = {split for _, split in labelled}
    named = declared.split_of if declared else {}
    leave_out(
        "in folders with no labels",
        lambda file: folder(file) not in labelled and named.get(file) not in splits_labelled,
    )
    if kind == "COCO":
        leave_out("that no COCO file lists", lambda file: not found[file])
    if unlabelled == "skip":
        leave_out("with no label file", lambda file: not found[file])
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
    if lacking := [file for file, label in found.items() if not label]:
        totals = Counter(map(folder, found))
        for key, count in Counter(map(folder, lacking)).items():
            require(
                unlabelled or 2 * count <= totals[key],
                f"{count:,} of the {totals[key]:,} images in {root / key[0]} have no label file. "
                "Pass --unlabelled empty if they hold no ships, or --unlabelled skip to leave "
                "them out.",
            )
        notes.append(
            f"Read {len(lacking):,} with no label file as having no ships: {abridged(lacking)}."
        )
    splits = defaultdict(list)
    for file, label in found.items():
        splits[split_of[file]].append((file, label.read() if label else Labels()))
    numbers = max((labels.numbers for rows in splits.values() for _, labels in rows), key=len)
    splits_first = all(file.parent.name == "images" and file.parts[2:] for file in found)
    return standard_splits(splits), notes, Layout(kind, numbers, splits_first)


def _best_format(
    root: Path, files: Sequence[File], stems: set[str], notes: list[str]
) -> tuple[str, dict[str, list[_Label]]]:
    """The format that labels the most images, with its labels by stem."""
    found: dict[str, dict[str, list[_Label]]] = {kind: defaultdict(list) for kind in _FORMATS}
    unreadable: list[InputError] = []
    for kind, stem, label in _all_labels(root, files, stems, unreadable):
        found[kind][stem].append(label)
    kind = max(found, key=lambda kind: len(found[kind].keys() & stems))
    if unreadable and (kind in ("COCO", "LabelMe") or not found[kind].keys() & stems):
        raise unreadable[0]
    require(found[kind].keys() & stems, f"No image in {root} has labels. {EXPECTED}")
    if others := [other for other in found if other != kind and found[other].keys() & stems]:
        notes.append(f"Read the {kind} labels, and not the {' or '.join(others)} ones.")
    if orphans := sorted(found[kind].keys() - stems):
        notes.append(
            f"Left out the labels of {len(orphans):,} missing images: {abridged(orphans)}."
        )
    return kind, found[kind]


def _all_labels(
    root: Path, files: Sequence[File], stems: set[str], unreadable: list[InputError]
) -> Iterator[tuple[str, str, _Label]]:
    """Yield each label with its format and stem. JSON that is broken goes to `unreadable`."""
    texts: dict[File, list[Path]] = defaultdict(list)
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".txt" and file.stem in stems:
            texts[file.parent].append(root / file)
        elif suffix == ".xml":
            yield (
                "Pascal VOC",
                file.stem,
                _Label(file.parent, partial(formats.read_voc, root / file)),
            )
        elif suffix == ".json":
            try:
                yield from _json_labels(root, file)
            except InputError as error:
                unreadable.append(error)
    description = cache(partial(yolo.describe, root, files))

    def read_yolo(path: Path, outlined: Callable[[], bool]) -> Labels:
        return yolo.read_yolo(path, description(), outlined)

    for folder, paths in texts.items():
        outlined = cache(partial(yolo.holds_outlines, paths))
        kind = "DOTA" if _holds_dota(paths) else "YOLO"
        read = formats.read_dota if kind == "DOTA" else partial(read_yolo, outlined=outlined)
        yield from ((kind, path.stem, _Label(folder, partial(read, path))) for path in paths)


def _holds_dota(paths: Sequence[Path]) -> bool:
    """Whether the first line in a folder's text files is DOTA's."""
    try:
        return next((formats.is_dota(words) for p in paths for _, words in read_rows(p)), False)
    except InputError:  # reported if these labels are the ones read
        return False


def _json_labels(root: Path, file: File) -> Iterator[tuple[str, str, _Label]]:
    def given(labels: Labels) -> Callable[[], Labels]:
        return lambda: labels

    content = formats.read_json(root / file)
    if isinstance(content, Labels):
        yield "LabelMe", file.stem, _Label(file.parent, given(content))
        return
    for name, labels in content.items():
        image = File(name)
        folder = file.with_suffix("").joinpath(*image.relative_to(image.anchor).parent.parts)
        yield "COCO", image.stem, _Label(folder, given(labels))


def _distance(image: File, label: _Label) -> Distance:
    """How far a label's folders are from mirroring an image's."""
    wanted, found = meaning(image.parent), meaning(label.folder)
    return len(wanted.rest ^ found.rest), not found.split, wanted.parts != found.parts


def _nearest(root: Path, image: File, labels: Sequence[_Label], alike: set[str]) -> _Label | None:
    """Pick, of the labels with an image's stem, those whose folders mirror the image's."""
    split = meaning(image.parent).split
    fitting = {"", split} | (alike if split != "train" else set())
    usable = [label for label in labels if not split or meaning(label.folder).split in fitting]
    best = min((_distance(image, label) for label in usable), default=None)
    tied = [label for label in usable if _distance(image, label) == best]
    if tied[1:] and len({tuple(box[:2] for box in label.read().boxes) for label in tied}) > 1:
        raise InputError(
            f"{root / image} has different labels in {abridged(label.folder for label in tied)}. "
            "Keep one, or give a subfolder."
        )
    return tied[0] if tied else None


def _splits(
    root: Path,
    files: Sequence[File],
    found: Mapping[File, _Label | None],
    declared: Declared | None,
) -> dict[File, str]:
    """Give each image its split, or nothing.

    A YAML file decides, else the images' folders, else lists of images, else the labels' paths.
    """
    by_folder = {file: meaning(file.parent).split for file in found}
    if declared and declared.split_of:
        lost = set(declared.absent.values()) - set(declared.split_of.values())
        return {
            file: declared.split_of.get(file, split if split in lost else "")
            for file, split in by_folder.items()
        }
    if any(by_folder.values()):
        return by_folder
    listed = listed_splits(root, files, {file.stem for file in found})
    by_list = {file: listed.get(file.stem, "") for file in found}
    if any(by_list.values()):
        return by_list
    by_label = {file: meaning(label.folder).split if label else "" for file, label in found.items()}
    if any(by_label.values()):
        return by_label
    if declared:
        raise InputError(
            f"{root / declared.source} names {abridged(declared.absent)}, but none is there. "
            "Correct those entries, or remove them to read the images as one set."
        )
    return dict.fromkeys(found, "all")


def _namesakes(found: Mapping[File, _Label | None]) -> Iterator[File]:
    """Yield the images whose label lies nearer to another image."""
    claims: dict[_Label, dict[File, Distance]] = defaultdict(dict)
    for file, label in found.items():
        if label:
            claims[label][file] = _distance(file, label)
    for distances in claims.values():
        nearest = min(distances.values())
        yield from (file for file, distance in distances.items() if distance > nearest)


def _repeats(root: Path, split_of: Mapping[File, str]) -> Iterator[File]:
    """Yield the images that have the name and bytes of an earlier one in their split."""
    first: dict[tuple[str, str], File] = {}
    for file, split in split_of.items():
        earlier = first.setdefault((split, file.name), file)
        if earlier != file and (root / earlier).read_bytes() == (root / file).read_bytes():
            yield file
