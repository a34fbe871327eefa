"""Deciding which files are read, as which class and in which split."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from fbua_jax.data.detection import holds_boxes
from fbua_jax.data.files import IMAGE_SUFFIXES, few, is_image, is_phoenix, list_files
from fbua_jax.data.folder_names import SAMPLE, Place, locate
from fbua_jax.data.listing import SPLITS, Entry, Listing
from fbua_jax.data.names import MSTAR_CLASSES, STANDARD_SERIALS, class_key, find_class
from fbua_jax.data.pixels import read_pixels
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Condition

_TEST_DEPRESSION = {"standard": 15, "version": 15, "depression30": 30, "depression45": 45}
IGNORED_SUFFIXES = (".db", ".ini", ".htm", ".html", ".txt", ".md", ".csv", ".json")
EXPECTED = "Expected <class>/<chip>, alone or inside train/ and test/ or 17_DEG/ and 15_DEG/."


def survey(root: Path, classes: Sequence[str] | None, condition: Condition) -> Listing:
    """Work out the layout from names and Phoenix headers, without decoding any image."""
    files = list_files(root)
    require(
        not holds_boxes(files),
        f"{root} looks like detection data (images with box labels), not class folders. {EXPECTED}",
    )
    chips, notes = _group_chips(root, files)
    _refuse_both_halves(root, chips)
    asked = {class_key(name) for name in classes or ()}

    def leave_out(
        reason: str,
        unwanted: Callable[[Place], object],
        describe: Callable[[Place], object] = lambda place: place.folder,
    ) -> None:
        gone = {place: chips.pop(place) for place in list(chips) if unwanted(place)}
        if gone:
            count = sum(map(len, gone.values()))
            notes.append(f"Left out {count:,} {reason}: {few(map(describe, gone))}.")
        if not chips:
            raise InputError(f"{root} has no chips to read. {' '.join([*notes, EXPECTED])}")

    leave_out("outside any class folder", lambda place: not place.name)
    if "all" not in asked and not all(map(_in_all_folder, chips)):
        leave_out("in ALL, which repeats the other folders", _in_all_folder)
    if "slicy" not in asked:
        leave_out("of SLICY, a calibration object", lambda place: class_key(place.name) == "slicy")

    tested_at = _TEST_DEPRESSION[condition]
    split_of = _assign_splits(root, chips, tested_at, notes)
    leave_out(
        f"at depressions other than 17° and {tested_at}°",
        lambda place: place.depression is not None and not split_of[place],
        lambda place: f"{place.depression}_DEG",
    )
    leave_out("outside any split", lambda place: not split_of[place])
    _refuse_ambiguity(root, chips, split_of)

    variants = _variants(chips, split_of, notes)
    if condition == "version":
        variants = {place for place in variants if split_of[place] != "test"}
        leave_out(
            "test chips of the vehicles trained on",
            lambda place: split_of[place] == "test" and not _is_variant(place),
            lambda place: place.name,
        )
    leave_out(
        "with serial numbers other than BMP2's 9563 and T72's 132",
        lambda place: place in variants,
        _vehicle,
    )
    require(
        condition == "standard"
        or any(
            split_of[p] == "test" and (p.depression == tested_at or condition == "version")
            for p in chips
        ),
        f"{root} has no test chips for --condition {condition}. It needs the trees of MSTAR's "
        "releases, which name depressions and serial numbers.",
    )
    names = _name_classes(chips, split_of, classes, notes)
    if classes is not None:
        leave_out("not in --classes", lambda p: class_key(p.name) not in asked, lambda p: p.name)

    label_of = {place: find_class(place.name, names) for place in chips}
    splits: dict[str, list[Entry]] = {split: [] for split in SPLITS}
    for place in sorted(chips, key=label_of.__getitem__):
        splits[split_of[place]] += [
            Entry(str(file), label_of[place], str(root / file), partial(read_pixels, root / file))
            for file in chips[place]
        ]
    splits = {split: rows for split, rows in splits.items() if rows}
    for split, rows in splits.items():
        if absent := set(range(len(names))) - {entry.label for entry in rows}:
            notes.append(f"The {split} split has no {few(names[i] for i in sorted(absent))}.")
    name = root.resolve().name + ("" if condition == "standard" else f" ({condition})")
    return Listing(name, names, splits, tuple(notes))


def _group_chips(
    root: Path, files: list[PurePosixPath]
) -> tuple[dict[Place, list[PurePosixPath]], list[str]]:
    """The chip files by place, and notes on the other files."""
    raw = {file.with_suffix("") for file in files if is_phoenix(file)}
    chips = defaultdict(list)
    others = defaultdict(list)
    for file in files:
        if raw and is_image(file) and file.with_suffix("") in raw:
            others["previews of raw chips"].append(file)
        elif is_image(file) or is_phoenix(file):
            chips[locate(root, file)].append(file)
        elif file.suffix.lower() not in IGNORED_SUFFIXES:
            others[f"not {', '.join(IMAGE_SUFFIXES)} or raw MSTAR"].append(file)
    notes = [f"Left out {len(gone):,} that are {why}: {few(gone)}." for why, gone in others.items()]
    return dict(chips), notes


def _refuse_both_halves(root: Path, places: Collection[Place]) -> None:
    """SAMPLE holds measured and synthetic chips, each in two scalings."""
    halves = sorted({place.folder.parent for place in places if place.split_folder == SAMPLE})
    require(len(halves) < 2, f"{root} holds several parts of SAMPLE. Give one of: {few(halves)}.")


def _in_all_folder(place: Place) -> bool:
    return "all" in map(str.casefold, place.folder.parts)


def _assign_splits(
    root: Path, places: Collection[Place], tested_at: int, notes: list[str]
) -> dict[Place, str]:
    """Each place's split, or "" for none. A split's folder outranks the depression."""
    by_depression: dict[int | None, str] = {17: "train", tested_at: "test"}
    split_of = {p: p.split or by_depression.get(p.depression, "") for p in places}
    if tested_at != _TEST_DEPRESSION["standard"]:  # a release's own TEST/ holds chips at 15°
        return {
            p: s if s == "train" or p.depression == tested_at else "" for p, s in split_of.items()
        }
    found = set(split_of.values()) - {""}
    if not found and len({place.depression for place in places}) == 1:
        return dict.fromkeys(places, "all")
    if "test" not in found and "val" in found:
        return {place: split.replace("val", "test") for place, split in split_of.items()}
    strays = [place for place in places if not split_of[place] and place.depression is None]
    if found == {"train"} and strays:
        folders = {place.folder.parent for place in strays}
        depths = {len(place.folder.parts) for place in places}
        if len(folders) > 1 or len(depths) > 1:
            raise InputError(
                f"Cannot tell which of {few(place.folder for place in strays)} in {root} is "
                "held out from training. Put the held-out class folders in test/."
            )
        notes.append(f"Read {folders.pop()} as the test split.")
        split_of.update(dict.fromkeys(strays, "test"))
    return split_of


def _variants(
    places: Collection[Place], split_of: dict[Place, str], notes: list[str]
) -> set[Place]:
    """The vehicles that the standard condition omits, in splits that hold the standard one."""
    present = {(split_of[place], class_key(place.name), place.serial) for place in places}
    variants, stand_ins = set(), []
    for place in places:
        key = class_key(place.name)
        if _is_variant(place):
            if (split_of[place], key, STANDARD_SERIALS[key]) in present:
                variants.add(place)
            else:
                stand_ins.append(place)
    if stand_ins:
        notes.append(f"Kept for want of the standard vehicle: {few(map(_vehicle, stand_ins))}.")
    return variants


def _is_variant(place: Place) -> bool:
    return place.serial not in ("", STANDARD_SERIALS.get(class_key(place.name), place.serial))


def _vehicle(place: Place) -> str:
    return f"{MSTAR_CLASSES[class_key(place.name)]} SN_{place.serial.upper()}"


def _name_classes(
    places: Collection[Place],
    split_of: dict[Place, str],
    asked: Sequence[str] | None,
    notes: list[str],
) -> tuple[str, ...]:
    """The classes in the order of their labels."""
    # Where spellings differ, the training split's comes last and wins.
    ordered = sorted(places, key=lambda p: (SPLITS.index(split_of[p]), p.name), reverse=True)
    spelling = {class_key(place.name): place.name for place in ordered}
    found = sorted(spelling.values())
    if asked is None:
        if all(map(str.isdecimal, found)) and found != sorted(found, key=int):
            notes.append(f"Classes are sorted as text ({few(found)}); --classes sets the order.")
        return tuple(found)
    keys = set(map(class_key, asked))
    if not asked or len(keys) < len(asked):
        raise InputError(f"--classes must name each class once; got {list(asked)}.")
    # The data may lack a class of a model's list. Beside an unclaimed folder, it is likely a typo.
    if spelling.keys() - keys:
        for name in asked:
            find_class(name, found)
    return tuple(asked)


def _refuse_ambiguity(root: Path, places: Collection[Place], split_of: dict[Place, str]) -> None:
    """Refuse to merge folders that may be different things."""
    seen: dict[tuple[object, ...], tuple[object, Place]] = {}
    for place in places:
        split = split_of[place]
        spelling = ("class", place.folder.parent, class_key(place.name), place.serial)
        for question, answer, doubt in (
            (("level", split), place.wrappers, "which level of folders names the class"),
            (("split", split), place.split_folder, f"which is the {split} split"),
            (spelling, place.name, "whether these are one class"),
        ):
            if answer == "":
                continue
            first_answer, first = seen.setdefault(question, (answer, place))
            if answer != first_answer:
                raise InputError(
                    f"{root} holds both {first.folder} and {place.folder}, so it is unclear "
                    f"{doubt}. {EXPECTED} Rearrange the folders, or give a subfolder."
                )
