"""The spellings of class names, and what is known of MSTAR's classes."""

import re
import unicodedata
from collections.abc import Sequence

from fbua_jax.errors import InputError

# Keyed by `class_key`.
MSTAR_CLASSES = {
    "2s1": "2S1",
    "bmp2": "BMP2",
    "brdm2": "BRDM2",
    "btr60": "BTR60",
    "btr70": "BTR70",
    "d7": "D7",
    "t62": "T62",
    "t72": "T72",
    "zil131": "ZIL131",
    "zsu234": "ZSU_23_4",
}
STANDARD_SERIALS = {"bmp2": "9563", "t72": "132"}

_SERIAL = re.compile(r"(?:^|[\s_(-]+)sn[\s_-]?([a-z]?\d+)\)?$", re.IGNORECASE)
_VEHICLE_KIND = re.compile(r"(tank|transport|truck|gun|bulldozer)$")


def split_serial(name: str) -> tuple[str, str]:
    """`T72(SN_132)` gives ("T72", "132"), `SN_132` ("", "132") and `T72` ("T72", "")."""
    found = _SERIAL.search(name)
    return (name[: found.start()], found[1].lower()) if found else (name, "")


def class_key(name: str) -> str:
    """What two spellings of one class share: `ZSU_23_4`, `zsu234` and `zsu23-4_gun` agree."""
    # macOS stores accents decomposed.
    bare = unicodedata.normalize("NFC", split_serial(name)[0] or name).casefold()
    key = re.sub(r"[\s_-]", "", bare)
    # MSTAR's names also come numbered (`03_BTR60`), and in headers with the kind of vehicle.
    for candidate in (key, re.sub(r"^\d+[\s_.-]|[\s_-]", "", bare)):
        if (vehicle := _VEHICLE_KIND.sub("", candidate)) in MSTAR_CLASSES:
            return vehicle
    return key


def find_class(name: str, classes: Sequence[str]) -> int:
    """The position of `name` in `classes`, however either spells it."""
    if name in classes:
        return classes.index(name)
    matches = [i for i, other in enumerate(classes) if class_key(other) == class_key(name)]
    if len(matches) != 1:
        raise InputError(
            f"Class '{name}' matches {len(matches) or 'none'} of: {', '.join(classes)}. Classes "
            "are matched by name, ignoring case, spaces, '_', '-' and serial numbers. "
            "Correct the name, or choose the classes with --classes."
        )
    return matches[0]
