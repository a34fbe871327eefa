"""Chips from arrays, TFDS, SAMPLE and MSTAR's other test conditions."""

import json
import sys

import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fbua_jax import InputError
from fbua_jax.data import read, read_scenes

PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 8), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0])


def write_tree(root, names, side=8):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side), number).save(root / name)
    return root


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": PIXELS, "train_labels": LABELS},
        {"X_train": PIXELS[..., None] / 255, "y_train": LABELS[:, None] * 1.0},
        {"trainset_data": PIXELS[:, None].repeat(3, 1), "trainset_labels": np.eye(2)[LABELS]},
        {"x_train": np.asfortranarray(PIXELS), "y_train": LABELS},
        {"x_train": PIXELS * np.uint16(257), "y_train": np.array([b"a", b"b"])[LABELS]},
        {"x_train": PIXELS / 255 * np.exp(1j) * 0.999999, "y_train": LABELS, "azimuth": LABELS},
    ],
)
def test_arrays_in_the_usual_forms_give_the_same_chips(arrays, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays, classes=["a", "b"], x_val=PIXELS[:1], y_val=[1])
    dataset = read(tmp_path / "a.npz", crop=8)
    assert (dataset.classes, list(dataset.splits)) == (("a", "b"), ["train", "test"])
    np.testing.assert_allclose(dataset.split("train").images[..., 0], PIXELS / 255, atol=1e-5)
    np.testing.assert_array_equal(dataset.split("train").labels, LABELS)


def test_numbered_classes_keep_their_order(tmp_path):
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=[10, 2, 2, 1])
    assert read(tmp_path / "a.npz", crop=8).split("all").labels.tolist() == [2, 1, 1, 0]
    assert read(tmp_path / "a.npz", crop=8, classes=["2", "10"]).split("all").labels.tolist() == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": PIXELS}, "train_images"),
        ({"x": PIXELS, "y": LABELS[:3]}, "n labels"),
        ({"x": PIXELS * 1.0, "y": LABELS}, "--scale"),
        ({"x": PIXELS.astype(int), "y": LABELS}, "--scale 255"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "finite"),
        ({"x": PIXELS, "y": LABELS + 1, "classes": ["a", "b"]}, "positions"),
        ({"x": PIXELS, "y": np.array([{}, {}, {}, {}])}, "pickles"),
        ({"x": PIXELS, "y": LABELS, "classes": ["a", " "]}, "no name: ' '"),
        ({"x": PIXELS, "y": ["a", "a", "null", "a"]}, "no name: 'null'"),
        ({"x": PIXELS, "y": LABELS, "classes": ["a", "a"]}, "twice"),
        ({"x": 3, "y": LABELS}, "a.npz"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz", crop=8)


def test_sample_is_split_by_elevation_and_its_halves_are_never_merged(tmp_path):
    names = [
        f"png_images/qpm/{half}/{kind}/{kind}_{half}_A_elevDeg_0{angle}_azCenter_010_22_serial_b01.png"
        for half in ("real", "synth")
        for kind in ("2s1", "m1")
        for angle in (14, 15, 16, 17)
    ]
    synthetic = read(write_tree(tmp_path, names) / "png_images/qpm/synth", crop=8)
    assert {split: len(chips) for split, chips in synthetic.splits.items()} == {
        "train": 6,
        "test": 2,
    }
    assert all("017" in name for name in synthetic.split("test").ids)
    with pytest.raises(InputError, match="png_images/qpm/real, png_images/qpm/synth"):
        read(tmp_path, crop=8)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("standard", {"15_DEG/T72/SN_132", "15_DEG/2S1"}),
        ("version", {"15_DEG/T72/SN_812"}),
        ("depression30", {"30_DEG/2S1", "30_DEG/A64"}),
    ],
)
def test_conditions_choose_the_test_split(condition, expected, tmp_path):
    folders = [
        f"{d}_DEG/{folder}" for d in (15, 17) for folder in ("T72/SN_132", "T72/SN_812", "2S1")
    ]
    write_tree(tmp_path, [f"{folder}/x.png" for folder in [*folders, "30_DEG/2S1", "30_DEG/A64"]])
    (tmp_path / "TEST").mkdir()
    (tmp_path / "15_DEG").rename(tmp_path / "TEST/15_DEG")
    dataset = read(tmp_path, crop=8, condition=condition)
    assert set(dataset.split("train").ids) == {"17_DEG/2S1/x.png", "17_DEG/T72/SN_132/x.png"}
    assert {
        name.removeprefix("TEST/").removesuffix("/x.png") for name in dataset.split("test").ids
    } == expected
    with pytest.raises(InputError, match="no test chips"):
        read(tmp_path, crop=8, condition="depression45")


def test_tfds_gives_back_what_the_readers_read(fbua, tmp_path, monkeypatch):
    pytest.importorskip("array_record")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    names = [f"{s}/{kind}/{i}.png" for s in ("train", "test") for kind in "ab" for i in range(3)]
    chips = write_tree(tmp_path / "chips", names, 128)
    scenes = toys.write_yolo(tmp_path / "sea", {"train": toys.scenes(5), "val": toys.scenes(2, 1)})
    assert fbua("data", "tfds:mstar")[0] == 2
    assert fbua("prepare", "mstar", "--data", chips)[0] == 0
    assert fbua("prepare", "ssdd", "--data", scenes)[0] == 0
    assert "already prepared" in fbua("prepare", "ssdd", "--data", scenes)[2]
    assert read("tfds:mstar").splits == read(chips).splits
    for ours, theirs in zip(
        *(read_scenes(p).split("train").items for p in (scenes, "tfds:ssdd")), strict=True
    ):
        assert (ours.id, ours.content) == (theirs.id, theirs.content)
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-4)
    assert json.loads(fbua("data", "tfds:ssdd", "--json")[1])["splits"]["test"]["images"] == 2
    assert "tensorflow" not in sys.modules


def test_a_missing_array_record_is_named(fbua, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    status, _, message = fbua("prepare", "simulated_sar")
    assert status == 2
    assert "pip install array_record" in message


def test_any_prepared_classification_set_is_read(tmp_path, monkeypatch):
    pytest.importorskip("array_record")
    import tensorflow_datasets as tfds

    class Others(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            kind = tfds.features.ClassLabel(names=["z", "y"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": kind})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(), "validation": self._generate_examples()}

        def _generate_examples(self):
            for i, pixels in enumerate(PIXELS):
                Image.fromarray(pixels).convert("RGB").save(tmp_path / f"{i}.png")
                yield i, {"image": tmp_path / f"{i}.png", "label": LABELS[i]}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Others(file_format="array_record").download_and_prepare(download_config=config)
    chips = read("tfds:others", crop=8).split("test")
    got = zip(np.uint8(np.rint(chips.images * 255)), chips.labels, strict=True)
    assert chips.classes == ("z", "y")
    assert {(x.tobytes(), y) for x, y in got} == set(zip(map(bytes, PIXELS), LABELS, strict=True))


@given(st.integers(0, 2**32 - 1), st.integers(1, 6), st.integers(0, 5))
def test_every_chip_written_is_read_back_at_its_centre(tmp_path_factory, seed, crop, extra):
    rng, file = np.random.default_rng(seed), tmp_path_factory.mktemp("arrays") / "a.npz"
    images = rng.integers(256, size=(3, crop + 2 * extra, crop + 4 * extra), dtype=np.uint8)
    np.savez(file, images=images, labels=[0, 1, 0])
    centres = images[:, extra : extra + crop, 2 * extra : 2 * extra + crop]
    np.testing.assert_allclose(
        read(file, crop=crop).split("all").images[..., 0], centres / 255, 1e-6
    )
