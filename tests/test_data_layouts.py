"""Which files are read, as which class and in which split."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import tyro
from PIL import Image

from fbua_jax.cli.data import run
from fbua_jax.cli.options import Data
from fbua_jax.data import files, read
from fbua_jax.errors import InputError


def plant(root, folders):
    """One 4 px chip for each mention of a folder; the i-th has grey level i."""
    for level, folder in enumerate(folders.split() if isinstance(folders, str) else folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(root / folder / f"{level}.png")
    return root


def contents(dataset):
    """As "train: a a b; test: b"."""
    return "; ".join(
        f"{split}: {' '.join(chips.classes[label] for label in chips.labels)}"
        for split, chips in dataset.splits.items()
    )


@pytest.mark.parametrize(
    ("folders", "expected", "noted"),
    [
        ("b a a", "all: a a b", ""),
        ("unpacked/chips/a unpacked/chips/b", "all: a b", ""),
        ("TRAIN/a Test/a", "train: a; test: a", ""),
        ("train/a val/a", "train: a; test: a", ""),
        ("train/a unseen/a", "train: a; test: a", "unseen"),
        ("training_set/a validation/a a_b/a test/a", "train: a; val: a; test: a", "a_b/a"),
        ("val/a", "test: a", ""),
        ("a/train a/test b/train b/test", "train: a b; test: a b", ""),
        ("train/train/a test/test/a", "train: a; test: a", ""),
        ("train/car train/train test/car test/train", "train: car train; test: car train", ""),
        ("train/a train/b train/c test/a test/c", "train: a b c; test: a c", "has no b"),
        ("train/a test/a test/b", "train: a; test: a b", "train split has no b"),
        ("0 1 2", "all: 0 1 2", ""),
        ("1 2 10", "all: 1 10 2", "sorted as text"),
        ("train/a train/ALL test/a ALL/a", "train: a; test: a", "2 in ALL"),
        ("train/a train/SLICY test/a", "train: a; test: a", "train/SLICY"),
        ("train/a test/a . train", "train: a; test: a", "2 outside any class"),
        (
            "train/ZSU_23_4 train/BTR60 train/T72 test/zsu234 test/BTR_60 test/T72(SN_132)",
            "train: BTR60 T72 ZSU_23_4; test: BTR60 T72 ZSU_23_4",
            "",
        ),
        ("train/caf\u00e9 test/cafe\u0301", "train: café; test: café", ""),
        (
            "17_DEG/COL1/SCENE1/D7 17_DEG/COL2/SCENE3/D7 15_DEG/COL2/SCENE1/D7 45_DEG/COL2/D7",
            "train: D7 D7; test: D7",
            "45_DEG",
        ),
        ("30_DEG/D7 30_DEG/2S1", "all: 2S1 D7", ""),
        ("train/17_DEG/D7 test/30_DEG/D7", "train: D7; test: D7", ""),
        ("T72/17_DEG/SN_132 T72/15_DEG/SN_132", "train: T72; test: T72", ""),
        (
            "TARGETS/TRAIN/17_DEG/T72/SN_132 TARGETS/TRAIN/17_DEG/T72/SN_S7 "
            "CD1/17_DEG/COL2/SCENE1/D7 VARIANTS/17_DEG/COL2/SCENE1/A04",
            "train: D7 T72",
            "T72 SN_S7, T72 SN_A04",
        ),
        ("BMP2/9563 BMP2/c21 BTR70/c71", "all: BMP2 BTR70", "BMP2 SN_C21"),
        ("T72(SN_132) T72(SN_812)", "all: T72(SN_132)", "SN_812"),
        ("train/T72/SN_132 test/T72/SN_812", "train: T72; test: T72", "Kept"),
    ],
)
def test_layouts(tmp_path, folders, expected, noted):
    dataset = read(plant(tmp_path, folders), crop=4)
    assert contents(dataset) == expected
    assert noted in " ".join(dataset.notes)
    assert bool(dataset.notes) == bool(noted)
    for chips in dataset.splits.values():
        levels = [int(name.rpartition("/")[2].removesuffix(".png")) for name in chips.ids]
        assert np.rint(chips.images[:, 0, 0, 0] * 255).tolist() == levels


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("", "no chips"),
        (".", "outside any class folder"),
        ("train test", "outside any class folder"),
        ("30_DEG/D7 45_DEG/D7", "30_DEG, 45_DEG"),
        ("tracked/T72 wheeled/BTR60", "which level"),
        ("train/a train/a/thumbs", "which level"),
        ("one/train/a two/train/a", "which level"),
        ("train/a test_15/a test_30/a", "which is the test split"),
        ("train/a one/a two/a", "held out"),
        ("train/a b", "held out"),
        ("a_1 a1", "one class"),
        ("images/train images/val", "detection"),
        ("train/images valid/images", "detection"),
        ("JPEGImages", "detection"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        read(plant(tmp_path, folders), crop=4)


def test_box_labels_beside_images_are_not_a_class(tmp_path):
    (plant(tmp_path, "ships") / "ships/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(InputError, match="detection"):
        read(tmp_path, crop=4)


def test_a_missing_folder_or_an_archive_is_named(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        read(tmp_path / "nowhere")
    (tmp_path / "mstar.zip").touch()
    with pytest.raises(InputError, match="unpack"):
        read(tmp_path / "mstar.zip")


def test_junk_is_ignored_and_unknown_formats_are_named(tmp_path):
    plant(tmp_path, "a b __MACOSX/a .cache/a")
    for junk in ("Thumbs.db", ".DS_Store", "._0.jpg", "TARGET.HTM", "chip.mat"):
        (tmp_path / "a" / junk).write_text("junk")
    dataset = read(tmp_path, crop=4)
    assert dataset.split("all").ids == ("a/0.png", "b/1.png")
    (note,) = dataset.notes
    assert note.endswith(": a/chip.mat.")


def test_links_are_followed_but_not_in_circles(tmp_path):
    plant(tmp_path, "elsewhere data/a")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/up").symlink_to(tmp_path / "data")
    assert contents(read(tmp_path / "data", crop=4)) == "all: a b"


def test_one_file_name_in_two_collections_is_two_chips(tmp_path):
    plant(tmp_path, "17_DEG/COL1/D7")
    plant(tmp_path, "17_DEG/COL2/D7")
    assert contents(read(tmp_path, crop=4)) == "train: D7 D7"


def test_classes_fix_order_and_subset(tmp_path):
    plant(tmp_path, "BTR_60 D7 SLICY T72")
    dataset = read(tmp_path, crop=4, classes=["slicy", "btr60"])
    assert dataset.split("all").ids == ("SLICY/2.png", "BTR_60/0.png")
    assert "D7, T72" in dataset.notes[0]
    wider = read(tmp_path, crop=4, classes=["T72", "2S1", "D7", "BTR60"])
    assert wider.split("all").labels.tolist() == [0, 2, 3]
    for classes, message in ([["T27", "D7"], "T27"], [["D7", "d7"], "once"], [[], "once"]):
        with pytest.raises(InputError, match=message):
            read(tmp_path, crop=4, classes=classes)


def test_limits_on_count_and_size(tmp_path, monkeypatch):
    plant(tmp_path, "a a a")
    with pytest.raises(InputError, match="1 to 1024; got 88000"):
        read(tmp_path, crop=88_000)
    monkeypatch.setattr(files, "MAX_FILES", 2)
    with pytest.raises(InputError, match="over 2 files"):
        read(tmp_path, crop=4)


def fbua_data(*args):
    run(tyro.cli(Data, args=[*map(str, args), "--crop", "4"]))


def test_json_has_counts_brightness_and_duplicates(tmp_path, capsys):
    plant(tmp_path, "train/a train/b train/b test/a")
    Image.new("RGB", (6, 6), (2, 2, 2)).save(tmp_path / "test/a/copy.bmp")
    fbua_data(tmp_path, "--json")
    summary = json.loads(capsys.readouterr().out)
    train, test = summary["splits"]["train"], summary["splits"]["test"]
    assert (train["images"], train["classes"]) == (3, {"a": 1, "b": 2})
    assert (test["images"], test["classes"]) == (2, {"a": 2})
    assert train["brightness"] == pytest.approx({"a": 0, "b": 1.5 / 255}, abs=1e-6)
    assert summary["duplicates"] == [["train/b/2.png", "test/a/copy.bmp"]]
    assert "Duplicates across splits: 1" in summary["notes"][-2]
    assert summary["conflicts"] == summary["duplicates"]
    assert summary["shape"] == [4, 4, 1]


def test_names_stay_text_in_the_terminal(tmp_path, capsys):
    names = ["<b>x", "[red]x", "=1+1", ":ship:", "é t"]
    root = plant(tmp_path / "mes données [bold]", [*(f"train/{n}" for n in names), "test/a"])
    fbua_data(root, "--sheet", tmp_path / "new/sheet.png")
    shown = capsys.readouterr().out
    # Once in the table, and once in the note on what the test split lacks.
    assert {name: shown.count(name) for name in names} == Counter(names * 2)
    assert root.name in shown
    with Image.open(tmp_path / "new/sheet.png") as sheet:
        assert sheet.format == "PNG"


@pytest.mark.parametrize("sheet", ["sheet.doc", "a/0.png/sheet.png"])
def test_a_sheet_that_cannot_be_written_is_named(tmp_path, sheet):
    with pytest.raises(InputError, match=sheet):
        fbua_data(plant(tmp_path, "a"), "--sheet", tmp_path / sheet)


def test_a_linked_class_that_cannot_be_read_is_refused(tmp_path, monkeypatch):
    plant(tmp_path, "locked/b data/a")
    (tmp_path / "data/b").symlink_to(tmp_path / "locked/b")
    monkeypatch.chdir(tmp_path / "data")
    (tmp_path / "locked").chmod(0)
    user = os.geteuid()
    try:
        os.seteuid(user or 65534)  # permissions do not bind root
        with pytest.raises(InputError, match=r"Permission denied: '\./b'.*permissions"):
            read(".", crop=4)
    finally:
        os.seteuid(user)
        (tmp_path / "locked").chmod(0o700)
    (tmp_path / "locked").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="b links to a folder that is gone"):
        read(".", crop=4)


def test_the_command_lists_a_folder_once_and_shows_the_shape(tmp_path, fbua, monkeypatch):
    plant(tmp_path, "a")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    status, shown, _ = fbua("data", tmp_path, "--resize", 5, 7, "--channels", 3)
    assert (status, listed.count(tmp_path)) == (0, 1)
    assert "5 × 7 px, 3 channels" in shown
