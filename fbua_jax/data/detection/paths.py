"""What the paths in a detection folder say: which split, and which images and labels belong."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fbua_jax.data.detection.labels import read_lines
from fbua_jax.data.files import IMAGE_SUFFIXES, is_image
from fbua_jax.data.folder_names import split_named
from fbua_jax.errors import require

_CONTAINERS = re.compile(r"(jpeg)?images?|labels?|annotations?|instances|coco|xmls?")
_UP_TO_IMAGE = re.compile(
    rf"(.*?)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(\s|$)", re.IGNORECASE
)


class Meaning(NamedTuple):
    split: str
    rest: frozenset[str]  # the parts that are neither splits nor `images/` and its like


def _bare(part: str) -> str:
    return _CONTAINERS.sub("", part.casefold()).strip("._- ")


def _split(name: str) -> str:
    """`ssdd_train` and `trainval` name a split; `test_inshore` names only a part of one."""
    name = name.casefold().replace("trainval", "train")
    return split_named(name) or split_named(re.split(r"[\W_]", name)[-1])


@lru_cache(maxsize=1024)
def meaning(path: PurePosixPath) -> Meaning:
    parts = [bare for bare in map(_bare, path.parts) if bare]
    splits = [split for split in map(_split, parts) if split]
    return Meaning(splits[-1] if splits else "", frozenset(p for p in parts if not _split(p)))


def holds_boxes(files: Sequence[PurePosixPath]) -> bool:
    """Whether these files are detection data, not class folders."""
    images = [file for file in files if is_image(file)]
    stems, folders = {file.stem for file in images}, {file.parent for file in images}
    sidecars = [f for f in files if f.suffix.lower() in (".txt", ".xml") and f.stem in stems]
    jsons = [file for file in files if file.suffix.lower() == ".json"]
    names = {"" if split_named(f.name) else _bare(f.name) for f in folders}
    apart = any(not _bare(part) for file in sidecars for part in file.parent.parts)
    plain = {folder.name.casefold() for folder in folders} & {"images", "jpegimages"}
    coco = any(_CONTAINERS.search(str(f).casefold()) or _split(f.stem) for f in jsons)
    splits_alone = names == {""} and any("images" in folder.parts for folder in folders)
    subsets = all(not name or re.match("train|test|val", name) for name in names)
    return bool(
        plain or apart or splits_alone or (len(names) == 1 and sidecars) or (subsets and coco)
    )


def listed_splits(
    root: Path, files: Iterable[PurePosixPath], stems: Collection[str]
) -> dict[str, str]:
    """By stem, from lists such as `train.txt`. `trainval.txt` gives way to the others."""
    wide: dict[str, str] = {}
    exact: dict[str, str] = {}
    for file in files:
        is_list = file.suffix.lower() == ".txt" and file.stem not in stems
        if not (is_list and file.parent.name != "Segmentation" and (split := _split(file.stem))):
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
    path = found[1] if (found := _UP_TO_IMAGE.match(line)) else line
    name = re.split(r"[/\\]", path)[-1]
    return name if found or name in stems else name.partition(" ")[0]
