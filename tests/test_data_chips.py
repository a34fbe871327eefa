"""Chips in memory, and written out again."""

import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fbua_jax.data import (
    Chips,
    Dataset,
    contact_sheet,
    encode_arrays,
    encode_chips,
    hold_out,
    read,
    write_folders,
)
from fbua_jax.errors import InputError


def make(labels, classes=("a", "b", "c"), side=6, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (len(labels), side, side, 1))
    ids = tuple(f"az_{i}.5" for i in range(len(labels)))
    return Chips(levels.astype(np.float32) / 255, np.array(labels, np.int32), ids, classes)


@pytest.mark.parametrize("value", [np.nan, np.inf, -0.01, 1.01])
def test_values_outside_the_unit_range_are_refused(value):
    chips = make([0, 1])
    images = chips.images.copy()
    images[1, 2, 3] = value
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        replace(chips, images=images)


@pytest.mark.parametrize(
    "change",
    [{"labels": [0, 3]}, {"labels": [-1, 0]}, {"ids": ("x",)}, {"images": np.zeros((2, 6, 6))}],
)
def test_fields_must_agree(change):
    with pytest.raises(InputError):
        replace(make([0, 1]), **change)


@pytest.mark.parametrize(
    ("indices", "rows"),
    [([2, 0], [2, 0]), ([True, False, True], [0, 2]), (slice(1, None), [1, 2]), ([], [])],
)
def test_take_keeps_rows_together(indices, rows):
    chips = make([0, 1, 2])
    taken = chips.take(indices)
    assert taken.labels.tolist() == rows
    assert taken.ids == tuple(chips.ids[row] for row in rows)
    np.testing.assert_array_equal(taken.images, chips.images[rows])
    assert taken.digest != chips.digest


def test_digest_follows_every_field_and_nothing_else():
    chips = make([0, 1])
    changed = [
        make([0, 1], seed=1),
        make([1, 0]),
        make([0, 1], classes=("a", "b", "d")),
        replace(chips, ids=("x", "y")),
    ]
    assert len({other.digest for other in [chips, *changed]}) == 5
    assert replace(chips, images=np.asfortranarray(chips.images)) == chips


def test_cropping_never_enlarges():
    with pytest.raises(InputError, match="6 px chips to 7"):
        make([0]).cropped(7)


def test_relabelling_matches_names_not_positions():
    chips = make([0, 1, 2, 3], classes=("BTR_60", "T72(SN_132)", "zsu234", "07_D7", "unused"))
    moved = chips.relabelled(["ZSU_23_4", "BTR70", "T72", "D7", "BTR60"])
    assert moved.labels.tolist() == [4, 2, 0, 3]
    with pytest.raises(InputError, match="'BTR_60' matches none of: BTR70, T72"):
        chips.relabelled(["BTR70", "T72"])
    with pytest.raises(InputError, match="matches 2 of"):
        chips.relabelled(["btr60", "BTR60"])


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(0, 2), max_size=120), st.floats(0.01, 0.99))
def test_hold_out_partitions_each_class_in_blocks(labels, share):
    chips = make(labels, side=2)
    rest, held = hold_out(chips, share)
    assert sorted(rest.ids + held.ids) == sorted(chips.ids)
    for label in set(labels):
        flags = [
            name in held.ids
            for name, other in zip(chips.ids, labels, strict=True)
            if other == label
        ]
        assert abs(sum(flags) - share * len(flags)) <= 1
        assert sum(flag for flag, _ in groupby(flags)) <= 3
        assert not all(flags)
        assert any(flags) or len(flags) == 1


def test_hold_out_refuses_a_percentage():
    with pytest.raises(InputError, match=r"0\.15; got 15"):
        hold_out(make([0, 0]), 15)


@pytest.mark.parametrize("names", [("train", "val", "test"), ("all",)])
def test_written_folders_read_back_equal(tmp_path, names):
    classes = ("<b>x", "=1+1", "é t")
    for seed in (0, 10):  # the second pass replaces the first
        labels = [0] * 12 + [1, 2]
        splits = {name: make(labels, classes, seed=seed + i) for i, name in enumerate(names)}
        write_folders(Dataset("sim", classes, splits), tmp_path)
        back = read(tmp_path, crop=6)
        assert (tuple(back.splits), back.notes) == (names, ())
        for name, chips in splits.items():
            assert replace(back.split(name), ids=chips.ids) == chips
    assert sorted(entry.name for entry in tmp_path.iterdir()) == sorted(names)


@pytest.mark.parametrize("mine", ["train/a/mine.txt", "val/a/old.png"])
def test_writing_spares_other_files(tmp_path, mine):
    (tmp_path / mine).parent.mkdir(parents=True)
    (tmp_path / mine).write_text("keep")
    chips = make([0, 1])
    with pytest.raises(InputError, match=mine):
        write_folders(Dataset("sim", chips.classes, {"train": chips}), tmp_path)
    assert (tmp_path / mine).read_text() == "keep"


def test_a_missing_split_is_named():
    with pytest.raises(InputError, match="no test split, only: all"):
        Dataset("x", ("a",), {"all": make([0], ("a",))}).split("test")


def test_contact_sheet_has_a_named_row_for_each_class():
    labels = np.repeat([0, 1], [5, 2])
    images = np.ones((7, 20, 20, 1)) * np.where(labels, 0.8, 0.4)[:, None, None, None]
    sheet = np.asarray(contact_sheet(replace(make(labels, ("a", "b")), images=images), 3))
    names, pictures = sheet[:, :-72], sheet[:, -72:]
    top, bottom = np.array_split(pictures, 2)
    assert ((top == 102).sum(), (bottom == 204).sum()) == (3 * 400, 2 * 400)
    assert all(half.min() < 128 for half in np.array_split(names, 2))


def test_showing_data_imports_no_heavy_library(tmp_path):
    chips = make([0, 1])
    write_folders(Dataset("x", chips.classes, {"all": chips}), tmp_path)
    code = (
        "import sys; from fbua_jax.cli import main; assert 'numpy' not in sys.modules; "
        "main(sys.argv[1:]); assert not {'jax', 'matplotlib', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "data", "--crop", "6", tmp_path], check=True)


def test_copies_are_held_out_together_and_the_rest_as_before():
    chips = make([0] * 20 + [1] * 20 + [2, 2])
    before = hold_out(chips)[1].ids
    assert before == tuple(chips.ids[row] for row in (3, 10, 16, 23, 30, 36, 40))
    images = chips.images.copy()
    images[[5, 25, 30, 41]] = images[[3, 3, 0, 40]]
    rest, held = hold_out(replace(chips, images=images))
    assert held.ids == tuple(chips.ids[row] for row in (3, 5, 10, 16, 23, 25, 36))
    assert not {*rest.contents()} & {*held.contents()}


def test_an_image_under_two_classes_is_named(tmp_path):
    chips = make([0, 0, 1, 1])
    chips = replace(chips, images=chips.images[[0, 0, 0, 3]])
    write_folders(Dataset("x", chips.classes, {"all": chips}), tmp_path)
    dataset = read(tmp_path, crop=4, margin=1)
    assert dataset.conflicts == (("all/a/az_0.5.png", "all/b/az_2.5.png"),)
    assert "all/a/az_0.5.png = all/b/az_2.5.png" in dataset.notes[0]


@pytest.mark.parametrize("shape", [(5, 7, 1), (5, 7, 2), (5, 7, 3), (3, 3, 4), (2, 9, 5)])
@pytest.mark.parametrize("white", [255, 256.5])
def test_encoded_chips_read_back_exactly(tmp_path, shape, white):
    levels = np.random.default_rng(0).integers(100, 103, (4, *shape))  # colour, but faint
    ids = "one/X.jpeg", "two/x.png", "../.. /.hid?den", "é" * 300
    chips = Chips(levels / np.float32(white), [0, 0, 1, 1], ids, ("<b>x", "train"))
    for name, content in encode_chips(chips):
        assert name.endswith(".png") == (white == 255 and shape[2] in (1, 3))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "images.npz").write_bytes(encode_arrays(chips))
    for path in tmp_path, tmp_path / "images.npz":
        dataset = read(path, crop=shape[:2])
        assert list(dataset.splits) == ["test"]
        assert replace(dataset.split("test"), ids=ids) == chips


@pytest.mark.parametrize(("channels", "mode", "width"), [(2, "L", 60), (3, "RGB", 30)])
def test_contact_sheet_shows_every_band(channels, mode, width):
    bands = np.array([51, 102, 153][:channels])
    chips = Chips(np.tile(bands / 255, (1, 20, 30, 1)), [0], ("x",), ("a",))
    sheet = contact_sheet(chips)
    picture = np.asarray(sheet)[:, -width - 4 :]
    assert (sheet.mode, [(picture == level).sum() for level in bands]) == (mode, [600] * channels)
