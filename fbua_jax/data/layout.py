"""Deciding which files are read, as which class and in which split."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from fbua_jax.data.decoding import decode
from fbua_jax.data.detection import holds_boxes
from fbua_jax.data.files import IMAGE_SUFFIXES, abridged, is_image, is_phoenix, list_files
from fbua_jax.data.folder_names import SAMPLE, Group, locate
from fbua_jax.data.listing import SPLITS, Listing, Split
from fbua_jax.data.loading import Rasters
from fbua_jax.data.names import MSTAR_CLASSES, STANDARD_SERIALS, class_key, find_class
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Condition

_TEST_DEPRESSION = {"standard": 15, "version": 15, "depression30": 30, "depression45": 45}
IGNORED_SUFFIXES = (".db", ".ini", ".htm", ".html", ".txt", ".md", ".csv", ".json")
EXPECTED = "Expected <class>/<chip>, alone or inside train/ and test/ or 17_DEG/ and 15_DEG/."


def survey(root: Path, classes: Sequence[str] | None, condition: Condition) -> Listing:
    """Work out the layout from names and Phoenix headers, without decoding any image."""
    files = list_files(root)
    require(
        not holds_boxes(root, files),
        f"{root} looks like detection data (images with box labels), not class folders. {EXPECTED}",
    )
    chips, notes = _group_chips(root, files)
    _refuse_both_halves(root, chips)
    asked = {class_key(name) for name in classes or ()}

    def leave_out(
        reason: str,
        unwanted: Callable[[Group], object],
        describe: Callable[[Group], object] = lambda group: group.folder,
    ) -> None:
        gone = {group: chips.pop(group) for group in list(chips) if unwanted(group)}
        if gone:
            count = sum(map(len, gone.values()))
            notes.append(f"Left out {count:,} {reason}: {abridged(map(describe, gone))}.")
        if not chips:
            raise InputError(f"{root} has no chips to read. {' '.join([*notes, EXPECTED])}")

    leave_out("outside any class folder", lambda group: not group.name)
    if "all" not in asked and not all(map(_in_all_folder, chips)):
        leave_out("in ALL, which repeats the other folders", _in_all_folder)
    if "slicy" not in asked:
        leave_out("of SLICY, a calibration object", lambda group: class_key(group.name) == "slicy")

    tested_at = _TEST_DEPRESSION[condition]
    split_of = _assign_splits(root, chips, tested_at, notes)
    leave_out(
        f"at depressions other than 17° and {tested_at}°",
        lambda group: group.depression is not None and not split_of[group],
        lambda group: f"{group.depression}_DEG",
    )
    leave_out("outside any split", lambda group: not split_of[group])
    _refuse_ambiguity(root, chips, split_of)

    variants = _variants(chips, split_of, notes)
    if condition == "version":
        variants = {group for group in variants if split_of[group] != "test"}
        leave_out(
            "test chips of the vehicles trained on",
            lambda group: split_of[group] == "test" and not _is_variant(group),
            lambda group: group.name,
        )
    leave_out(
        "with serial numbers other than BMP2's 9563 and T72's 132",
        lambda group: group in variants,
        _vehicle,
    )
    require(
        condition == "standard"
        or any(
            split_of[g] == "test" and (g.depression == tested_at or condition == "version")
            for g in chips
        ),
        f"{root} has no test chips for --condition {condition}. It needs the trees of MSTAR's "
        "releases, which name depressions and serial numbers.",
    )
    names = _name_classes(chips, split_of, classes, notes)
    if classes is not None:
        leave_out("not in --classes", lambda g: class_key(g.name) not in asked, lambda g: g.name)

    label_of = {group: find_class(group.name, names) for group in chips}
    splits = {}
    for split in SPLITS:
        groups = sorted((g for g in chips if split_of[g] == split), key=label_of.__getitem__)
        if not groups:
            continue
        ids = [str(file) for group in groups for file in chips[group]]
        labels = [label_of[group] for group in groups]
        counts = [len(chips[group]) for group in groups]
        splits[split] = Split(ids, np.repeat(labels, counts), _decoded(Path(root), ids))
        if absent := set(range(len(names))) - set(labels):
            notes.append(f"The {split} split has no {abridged(names[i] for i in sorted(absent))}.")
    name = root.resolve().name + ("" if condition == "standard" else f" ({condition})")
    return Listing(name, names, splits, tuple(notes))


def _decoded(root: Path, ids: list[str]) -> Rasters:
    return Rasters(len(ids), lambda: (decode(root / name) for name in ids))


def _group_chips(
    root: Path, files: list[PurePosixPath]
) -> tuple[dict[Group, list[PurePosixPath]], list[str]]:
    """The chip files by group, and notes on the other files."""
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
    notes = [
        f"Left out {len(gone):,} that are {why}: {abridged(gone)}." for why, gone in others.items()
    ]
    return dict(chips), notes


def _refuse_both_halves(root: Path, groups: Collection[Group]) -> None:
    """SAMPLE holds measured and synthetic chips, each in two scalings."""
    halves = sorted({group.folder.parent for group in groups if group.split_folder == SAMPLE})
    require(
        len(halves) < 2, f"{root} holds several parts of SAMPLE. Give one of: {abridged(halves)}."
    )


def _in_all_folder(group: Group) -> bool:
    return "all" in map(str.casefold, group.folder.parts)


def _assign_splits(
    root: Path, groups: Collection[Group], tested_at: int, notes: list[str]
) -> dict[Group, str]:
    """Each group's split, or "" for none. A split's folder outranks the depression."""
    by_depression: dict[int | None, str] = {17: "train", tested_at: "test"}
    split_of = {g: g.split or by_depression.get(g.depression, "") for g in groups}
    if tested_at != _TEST_DEPRESSION["standard"]:  # a release's own TEST/ holds chips at 15°
        return {
            g: s if s == "train" or g.depression == tested_at else "" for g, s in split_of.items()
        }
    found = set(split_of.values()) - {""}
    if not found and len({group.depression for group in groups}) == 1:
        return dict.fromkeys(groups, "all")
    if "test" not in found and "val" in found:
        return {group: split.replace("val", "test") for group, split in split_of.items()}
    strays = [group for group in groups if not split_of[group] and group.depression is None]
    if found == {"train"} and strays:
        folders = {group.folder.parent for group in strays}
        depths = {len(group.folder.parts) for group in groups}
        if len(folders) > 1 or len(depths) > 1:
            raise InputError(
                f"Cannot tell which of {abridged(group.folder for group in strays)} in {root} is "
                "held out from training. Put the held-out class folders in test/."
            )
        notes.append(f"Read {folders.pop()} as the test split.")
        split_of.update(dict.fromkeys(strays, "test"))
    return split_of


def _variants(
    groups: Collection[Group], split_of: dict[Group, str], notes: list[str]
) -> set[Group]:
    """The vehicles that the standard condition omits, in splits that hold the standard one."""
    present = {(split_of[group], class_key(group.name), group.serial) for group in groups}
    variants, stand_ins = set(), []
    for group in groups:
        key = class_key(group.name)
        if _is_variant(group):
            if (split_of[group], key, STANDARD_SERIALS[key]) in present:
                variants.add(group)
            else:
                stand_ins.append(group)
    if stand_ins:
        notes.append(
            f"Kept for want of the standard vehicle: {abridged(map(_vehicle, stand_ins))}."
        )
    return variants


def _is_variant(group: Group) -> bool:
    return group.serial not in ("", STANDARD_SERIALS.get(class_key(group.name), group.serial))


def _vehicle(group: Group) -> str:
    return f"{MSTAR_CLASSES[class_key(group.name)]} SN_{group.serial.upper()}"


def _name_classes(
    groups: Collection[Group],
    split_of: dict[Group, str],
    asked: Sequence[str] | None,
    notes: list[str],
) -> tuple[str, ...]:
    """The classes in the order of their labels."""
    # Where spellings differ, the training split's comes last and wins.
    ordered = sorted(groups, key=lambda g: (SPLITS.index(split_of[g]), g.name), reverse=True)
    spelling = {class_key(group.name): group.name for group in ordered}
    found = sorted(spelling.values())
    if asked is None:
        if all(map(str.isdecimal, found)) and found != sorted(found, key=int):
            notes.append(
                f"Classes are sorted as text ({abridged(found)}); --classes sets the order."
            )
        return tuple(found)
    keys = set(map(class_key, asked))
    if not asked or len(keys) < len(asked):
        raise InputError(f"--classes must name each class once; got {list(asked)}.")
    # The data may lack a class of a model's list. Beside an unclaimed folder, it is likely a typo.
    if spelling.keys() - keys:
        for name in asked:
            find_class(name, found)
    return tuple(asked)


def _refuse_ambiguity(root: Path, groups: Collection[Group], split_of: dict[Group, str]) -> None:
    """Refuse to merge folders that may be different things."""
    seen: dict[tuple[object, ...], tuple[object, Group]] = {}
    for group in groups:
        split = split_of[group]
        spelling = ("class", group.folder.parent, class_key(group.name), group.serial)
        for question, answer, doubt in (
            (("level", split), group.wrappers, "which level of folders names the class"),
            (("split", split), group.split_folder, f"which is the {split} split"),
            (spelling, group.name, "whether these are one class"),
        ):
            if answer == "":
                continue
            first_answer, first = seen.setdefault(question, (answer, group))
            if answer != first_answer:
                raise InputError(
                    f"{root} holds both {first.folder} and {group.folder}, so it is unclear "
                    f"{doubt}. {EXPECTED} Rearrange the folders, or give a subfolder."
                )
