"""Finding the files under a folder."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from fbua_jax.errors import InputError

MAX_FILES = 2_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".pgm")
_NUMBER = re.compile(r"\d+")
_PHOENIX_SUFFIX = re.compile(r"\.\d{3}")


class Root(Path):
    """A data set's path that remembers its files, so that several readers list it only once."""

    def with_segments(self, *segments: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        return Path(*segments)

    @cached_property
    def files(self) -> list[PurePosixPath]:
        return list_files(Path(self))


def is_image(file: PurePosixPath | Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def is_phoenix(file: PurePosixPath | Path) -> bool:
    """Whether this is named as a raw MSTAR chip, with three digits for an extension."""
    return _PHOENIX_SUFFIX.fullmatch(file.suffix) is not None


def root_of(path: str | os.PathLike[str]) -> Root:
    if isinstance(path, Root):
        return path
    return Root(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on "~typo")


def list_files(root: Path) -> list[PurePosixPath]:
    """List every visible file under `root`, relative to it, with `chip_2` before `chip_10`."""
    if isinstance(root, Root):
        return root.files
    advice = (
        "Give the folder that holds the class folders, or train/ and test/; "
        "unpack an archive first."
    )
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            raise InputError(f"{root} is not a folder. {advice}")
        files = list(islice(_walk(root, "", ()), MAX_FILES + 1))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{error.filename} does not exist. {advice}") from error
    except OSError as error:
        raise InputError(f"Cannot list {root}: {error}. Check the permissions.") from error
    if len(files) > MAX_FILES:
        raise InputError(f"{root} holds over {MAX_FILES:,} files, the limit. Give a subfolder.")
    return files


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[PurePosixPath]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=_natural_order)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        # Unlike Path.is_dir, this raises where it has no permission to look.
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        elif "." not in entry.name and entry.is_symlink() and not entry.is_file():
            raise InputError(f"{entry.path} links to a folder that is gone. Mend or remove it.")
        else:
            yield PurePosixPath(prefix + entry.name)


def _natural_order(entry: os.DirEntry[str]) -> tuple[str, str]:
    return _NUMBER.sub(lambda number: number[0].zfill(20), entry.name), entry.name


def abridged(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` distinct items for a message, and count the rest."""
    names = list(dict.fromkeys(map(str, items)))
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join("the top folder" if name == "." else name for name in names[:limit]) + rest
