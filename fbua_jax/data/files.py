"""Finding the files under a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from fbua_jax.errors import InputError

MAX_FILES = 1_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".pgm")


def is_image(file: PurePosixPath | Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def is_phoenix(file: PurePosixPath | Path) -> bool:
    """MSTAR's raw chips have three digits for an extension."""
    return re.fullmatch(r"\.\d{3}", file.suffix) is not None


def root_of(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on "~typo")


def list_files(root: Path) -> list[PurePosixPath]:
    """Every visible file under `root`, relative to it, with `chip_2` before `chip_10`."""
    try:
        if not root.is_dir():
            problem = "is not a folder" if root.exists() else "does not exist"
            raise InputError(
                f"{root} {problem}. Give the folder that holds the class folders, or train/ and "
                "test/; unpack an archive first."
            )
        files = list(islice(_walk(root, (), ()), MAX_FILES + 1))
    except OSError as error:
        raise InputError(f"Cannot list {root}: {error}. Check the permissions.") from error
    if len(files) > MAX_FILES:
        raise InputError(f"{root} holds over {MAX_FILES:,} files, the limit. Give a subfolder.")
    return files


def _walk(folder: Path, parts: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[PurePosixPath]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    for entry in sorted(folder.iterdir(), key=_natural_order):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from _walk(entry, (*parts, entry.name), (*above, real))
        else:
            yield PurePosixPath(*parts, entry.name)


def _natural_order(entry: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), entry.name), entry.name


def few(items: Iterable[object], limit: int = 10) -> str:
    """The first few distinct items, for a message."""
    names = list(dict.fromkeys(map(str, items)))
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join("the top folder" if name == "." else name for name in names[:limit]) + rest
