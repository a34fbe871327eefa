"""What a chip's path, or its Phoenix header, says about it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

from fbua_jax.data import phoenix
from fbua_jax.data.files import is_phoenix
from fbua_jax.data.names import MSTAR_CLASSES, class_key, split_serial

_SPLIT = re.compile(
    r"(mstar)?(?:(?P<train>train(ing)?)|(?P<test>test(ing)?|eval(uation)?|h[eo]ldout)"
    r"|(?P<val>val(id(ation)?)?|dev))(?:set|data|images|\d+(?:deg)?)?"
)
_DEPRESSION = re.compile(r"(\d\d)deg(rees?)?")
SAMPLE = "by elevation"  # its usual split tests on 17° and trains on 14° to 16°
_SAMPLE_ELEVATION = re.compile(r"_(?:real|synth)_.*elevDeg_(\d+)")
_COLLECTION = re.compile(r"(col|scene)\d+")
_BARE_SERIAL = re.compile(r"[a-z]?\d+")
# The release of T72 variants names its class folders by serial number alone.
_T72_VARIANT = re.compile(r"a(04|05|07|10|32|62|63|64)")


@dataclass(frozen=True)
class Group:
    """Chips that share a folder, a class and a split, and so are kept or left out together."""

    folder: PurePosixPath
    name: str = ""
    """The class, as spelled here; empty if nothing names one."""
    serial: str = ""
    split: str = ""
    split_folder: str = ""
    depression: int | None = None
    wrappers: tuple[str, ...] = ()
    """Folders above the class that have no known meaning."""


def _word(part: str) -> str:
    return re.sub(r"[\s_-]", "", part.casefold())


def split_named(part: str) -> str:
    """`train`, `val` or `test` for a folder's or list's name that means one; otherwise empty."""
    found = _SPLIT.fullmatch(_word(part))
    return str(found.lastgroup) if found else ""


def locate(root: Path, file: PurePosixPath) -> Group:
    group = _parse(file.parent)
    if not group.split and (elevation := _SAMPLE_ELEVATION.search(file.name)):
        return replace(
            group, split="test" if int(elevation[1]) == 17 else "train", split_folder=SAMPLE
        )
    if not is_phoenix(file):
        return group
    header = phoenix.read_header(root / file)
    key = class_key(header.target)
    name = group.name if class_key(group.name) == key else MSTAR_CLASSES.get(key, header.target)
    return replace(
        group, name=name, serial=header.serial, depression=header.depression, wrappers=()
    )


@lru_cache(maxsize=64)
def _parse(folder: PurePosixPath) -> Group:
    group = Group(folder)
    for depth, part in enumerate(folder.parts, start=1):
        word = _word(part)
        bare, serial = split_serial(part)
        # In train/test/x.png or train/scene1/x.png, only the last folder can be the class.
        must_be_class = depth == len(folder.parts) and not group.name
        if (split := split_named(part)) and not (must_be_class and group.split):
            group = replace(group, split=split, split_folder=word)
        elif depression := _DEPRESSION.fullmatch(word):
            # What lies above is the name of a release, unless it is the class (T72/17_DEG/).
            is_class = depth == len(folder.parts) or class_key(group.name) in MSTAR_CLASSES
            name = group.name if is_class else ""
            group = replace(group, depression=int(depression[1]), name=name, wrappers=())
        elif _COLLECTION.fullmatch(word) and not must_be_class:
            continue
        elif group.name and not bare:
            group = replace(group, serial=serial)
        elif group.depression and not group.name and _T72_VARIANT.fullmatch(word):
            group = replace(group, name="T72", serial=word)
        elif _is_serial_of(group.name, word):
            group = replace(group, serial=word)
        else:
            wrappers = (*group.wrappers, group.name) if group.name else ()
            group = replace(group, name=part, serial=serial, wrappers=wrappers)
    return group


def _is_serial_of(name: str, word: str) -> bool:
    """Whether `word` is a serial number without `SN_`, as in T72/132/ or BTR70/c71/."""
    return class_key(name) in MSTAR_CLASSES and _BARE_SERIAL.fullmatch(word) is not None
