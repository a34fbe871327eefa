"""Which split each image is in, as a YOLO `data.yaml` or lists such as `train.txt` say."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fbua_jax.data.detection.labels import NULLS, read_lines
from fbua_jax.data.detection.paths import image_path, meaning, split_in
from fbua_jax.data.detection.yolo import is_yaml, read_yaml
from fbua_jax.data.files import abridged, is_image, list_files
from fbua_jax.data.folder_names import split_named
from fbua_jax.errors import require

File = PurePosixPath
_SPLIT_KEYS = "train", "validation", "valid", "val", "test"


class Declared(NamedTuple):
    """The splits that a YAML file names."""

    source: File
    split_of: dict[File, str]
    absent: dict[str, str]  # the split of each entry that leads to no image
    outside: list[File]  # the images and labels that it names beyond the root


def declared_splits(root: Path, files: Sequence[File], notes: list[str]) -> Declared | None:
    """Follow the folder's YAML file, if one names splits. Several must agree."""
    found = []
    for file in filter(is_yaml, files):
        base, entries = _entries(root / file)
        if entries:
            found.append(_Finder(root, files, file, base).follow(entries))
    if not found:
        return None
    first, *others = [declared for declared in found if declared.split_of] or found
    require(
        all(other.split_of == first.split_of for other in others),
        f"{root} holds YAML files that name different splits: "
        f"{abridged(d.source for d in (first, *others))}. Give one in place of the folder.",
    )
    if first.absent:
        notes.append(f"{first.source} names what is not there: {abridged(first.absent)}.")
    return first


def _entries(file: Path) -> tuple[str, dict[str, list[str]]]:
    """Read a data set's `path`, and each split's entries. A YAML file of another kind has none."""
    content = read_yaml(file)

    def paths(key: str) -> list[str]:
        values = content[key] if isinstance(content.get(key), list) else [content.get(key)]
        texts = [text.strip().replace("\\", "/") for text in values if isinstance(text, str)]
        return [text for text in texts if text.casefold() not in (*NULLS, "none", "true", "false")]

    entries = {split_named(key): paths(key) for key in _SPLIT_KEYS if paths(key)}
    is_data_set = content.keys() & {"names", "nc", "path"} or any(
        "/" in entry or entry.endswith(".txt") for split in entries.values() for entry in split
    )
    return next(iter(paths("path")), ""), entries if is_data_set else {}


class _Finder:
    """Finds the images that a YAML file names, though its paths are often another machine's."""

    def __init__(self, root: Path, files: Sequence[File], source: File, base: str) -> None:
        self.root, self.source = root.resolve(), source
        self.base = File(os.path.expanduser(base))  # noqa: PTH111  (Path's raises on "~typo")
        self.images = [file for file in files if is_image(file)]
        folders = {
            above for folder in {f.parent for f in files} for above in (folder / "_").parents
        }
        self.inside = {*files, *folders}
        self.outside: dict[File, None] = {}
        self.absent: dict[str, str] = {}

    def follow(self, entries: dict[str, list[str]]) -> Declared:
        members: dict[str, set[File]] = defaultdict(set)
        for split, paths in entries.items():
            for entry in paths:
                found = self._locate(File(entry))
                if found and (images := set(self._images(found, split))):
                    members[split] |= images
                else:
                    self.absent[entry] = split
        return Declared(self.source, self._disjoint(members), self.absent, list(self.outside))

    def _locate(self, entry: File, *folders: File) -> File | None:
        """Find an entry as it is written, first within the root; else by ever shorter endings."""
        folders = (*folders, self.source.parent / self.base, self.source.parent)
        exact = [self._relative(folder / entry) for folder in folders]
        parts = (self.base / entry).parts
        endings = (
            self._relative(folder.joinpath(*parts[start:]))
            for start in range(1, len(parts))
            for folder in folders
            # The `images` of `valid/images` is not just any folder of images.
            if meaning(File(*parts[start:])).parts or not split_in(parts[start - 1])
        )
        found = chain(
            filter(self.inside.__contains__, exact),
            (path for path in exact if _is_outside(path) and (self.root / path).exists()),
            filter(self.inside.__contains__, endings),
        )
        return next(found, None)

    def _relative(self, path: File) -> File:
        return File(*Path(os.path.relpath(self.root / path, self.root)).parts)

    def _images(self, found: File, split: str) -> Iterable[File]:
        if found.suffix.lower() == ".txt":
            return self._listed(found, split)
        if not _is_outside(found):
            return (image for image in self.images if image.is_relative_to(found))
        return (self._with_label(found / f) for f in list_files(self.root / found) if is_image(f))

    def _listed(self, file: File, split: str) -> Iterator[File]:
        by_name = defaultdict(list)
        for image in self.images:
            by_name[image.name].append(image)
            by_name[image.stem].append(image)
        for line in filter(None, read_lines(self.root / file)):
            path = File(image_path(line) or line.replace("\\", "/"))
            located = self._locate(path, file.parent) if is_image(path) else None
            images = [located] if located else by_name[path.name]
            require(
                len(images) < 2,
                f"{self.root / file} lists {path}, which may be any of {abridged(images)}. "
                "Give its path from the list's folder.",
            )
            if not images:
                self.absent[str(path)] = split
            yield from (self._with_label(i) if _is_outside(i) else i for i in images)

    def _with_label(self, image: File) -> File:
        """Take in an image beyond the root, and its label from where YOLO looks for it."""
        before, images, after = f"/{image}".rpartition("/images/")
        mirrored = File(f"{before}/labels/{after}"[1:]) if images else image
        labels = (file.with_suffix(".txt") for file in (mirrored, image))
        label = next((file for file in labels if (self.root / file).is_file()), image)
        self.outside |= dict.fromkeys((image, label))
        return image

    def _disjoint(self, members: dict[str, set[File]]) -> dict[File, str]:
        """Give each image one split."""
        # YOLO needs a `val`, so people name their training or test images there again.
        kept = {s: v for s, v in members.items() if s == "train" or v != members.get("train")}
        if len(kept) == 1 < len(members):
            return dict.fromkeys(kept["train"], "all")
        for split in kept.keys() - {"train"}:
            shared = kept[split] & kept.get("train", set())
            require(
                not shared,
                f"{self.root / self.source} puts {abridged(sorted(shared), 3)} in both train and "
                f"{split}. Keep each image in one.",
            )
        return {image: split for split, images in kept.items() for image in images}


def _is_outside(path: File) -> bool:
    return path.parts[:1] == ("..",)


def listed_splits(root: Path, files: Iterable[File], stems: Collection[str]) -> dict[str, str]:
    """The split of each stem, from lists such as `train.txt`. `trainval.txt` yields to others."""
    wide: dict[str, str] = {}
    exact: dict[str, str] = {}
    for file in files:
        is_list = file.suffix.lower() == ".txt" and file.stem not in stems
        if not (is_list and file.parent.name != "Segmentation" and (split := split_in(file.stem))):
            continue
        for stem in (_stem(line, stems) for line in read_lines(root / file) if line):
            if "trainval" in file.stem.casefold():
                wide[stem] = split
                continue
            require(
                exact.setdefault(stem, split) == split or "train" not in (split, exact[stem]),
                f"{root / file} lists {stem}, which another list puts in {exact[stem]}.",
            )
    return wide | exact


def _stem(line: str, stems: Collection[str]) -> str:
    """A line is a stem or a path, and boxes or a flag may follow."""
    if path := image_path(line):
        return File(path).stem
    name = line.replace("\\", "/").rpartition("/")[2]
    return name if name in stems else name.partition(" ")[0]
