"""Telling a folder of scenes from class folders."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fbua_jax.data.detection import formats, yolo
from fbua_jax.data.detection.labels import Labels, read_rows
from fbua_jax.data.detection.paths import CONTAINERS, bare, split_in
from fbua_jax.data.files import is_image
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.names import class_key
from fbua_jax.errors import InputError

_SAMPLED_FILES = 5  # of each folder


def holds_boxes(root: Path, files: Sequence[PurePosixPath]) -> bool:
    """Whether the files under `root` are detection data, not class folders."""
    images = [file for file in files if is_image(file)]
    if not images:
        return any(map(yolo.is_yaml, files))  # which may say where they are
    stems, folders = {file.stem for file in images}, {file.parent for file in images}
    sidecars = [
        f for f in files if f.suffix.lower() in (".txt", ".xml", ".json") and f.stem in stems
    ]
    texts = [file for file in sidecars if file.suffix.lower() != ".json"]
    jsons = [file for file in files if file.suffix.lower() == ".json"]
    names = {"" if split_named(f.name) else bare(f.name) for f in folders}
    apart = any(not bare(part) for folder in {f.parent for f in texts} for part in folder.parts)
    plain = {folder.name.casefold() for folder in folders} & {"images", "jpegimages"}
    coco = any(CONTAINERS.search(str(f).casefold()) or split_in(f.stem) for f in jsons)
    splits_alone = names == {""} and any("images" in folder.parts for folder in folders)
    subsets = all(not name or name.startswith(("train", "test", "val")) for name in names)
    return bool(
        plain
        or apart
        or splits_alone
        or (len(names) == 1 and texts)
        or (subsets and coco)
        or _boxes_cross_folders(root, sidecars)
    )


def _boxes_cross_folders(root: Path, sidecars: Sequence[PurePosixPath]) -> bool:
    """Whether a sample of the files beside the images has boxes of classes that are no folders."""
    sampled: dict[str, list[PurePosixPath]] = defaultdict(list)
    for file in sidecars:
        sampled[file.parent.name].append(file)
    folder_of: dict[str, str] = {}
    for folder, files in sampled.items():
        for file in files[:_SAMPLED_FILES]:
            for name in _class_names(root / file):
                expected = folder_of.setdefault(name, folder) if name.isdecimal() else name
                if class_key(expected) != class_key(folder):
                    return True
    return False


def _class_names(file: Path) -> set[str]:
    """The classes of a file's boxes; none if it holds something else, such as a caption."""
    labels: object = None
    with suppress(InputError):
        if file.suffix.lower() == ".xml":
            labels = formats.read_voc(file)
        elif file.suffix.lower() == ".json":
            labels = formats.read_json(file)
        elif any(formats.is_dota(words) for _, words in read_rows(file)):
            labels = formats.read_dota(file)
        else:
            labels = yolo.read_yolo(file, yolo.Description({}), lambda: False)
    return {box.name for box in labels.boxes} if isinstance(labels, Labels) else set()
