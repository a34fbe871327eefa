"""What the paths in a detection folder say: which split, and which images and labels belong."""

import re
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from fbua_jax.data.files import IMAGE_SUFFIXES
from fbua_jax.data.folder_names import split_named

CONTAINERS = re.compile(
    r"(jpeg)?images?|label(txt|me|s)?|annotations?|annfiles|instances|coco|xmls?"
)
_UP_TO_IMAGE = re.compile(
    rf".*?({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=\s|$)", re.IGNORECASE
)


class Meaning(NamedTuple):
    split: str
    rest: frozenset[str]  # the parts that are neither splits nor `images/` and its like
    parts: frozenset[str]  # `rest`, and the splits as they are spelled


def bare(part: str) -> str:
    """A folder's name without words such as `images` and `labels`."""
    return CONTAINERS.sub("", part.casefold()).strip("._- ")


def split_in(name: str) -> str:
    """The split that a name means: `ssdd_train` and `trainval` do, and `test_inshore` does not."""
    name = name.casefold().replace("trainval", "train")
    return split_named(name) or split_named(re.split(r"[\W_]", name)[-1])


@lru_cache(maxsize=1024)
def meaning(path: PurePosixPath) -> Meaning:
    parts = list(filter(None, map(bare, path.parts)))
    splits = list(filter(None, map(split_in, parts)))
    rest = frozenset(part for part in parts if not split_in(part))
    return Meaning(splits[-1] if splits else "", rest, frozenset(parts))


def image_path(line: str) -> str:
    """The path of an image with which a list's line starts, or nothing."""
    found = _UP_TO_IMAGE.match(line)
    return found[0].replace("\\", "/") if found else ""
