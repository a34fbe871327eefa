"""Public data, from the folder named by FBUA_TEST_DATA."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fbua_jax.data import read, read_scenes
from fbua_jax.errors import InputError

ROOT = Path(os.environ.get("FBUA_TEST_DATA", ""))
pytestmark = pytest.mark.skipif(not os.environ.get("FBUA_TEST_DATA"), reason="needs FBUA_TEST_DATA")


def test_mstar_has_the_standard_counts():
    dataset = read(ROOT / "mstar")
    train, test = (np.bincount(chips.labels).tolist() for chips in dataset.splits.values())
    assert train == [299, 233, 298, 256, 233, 299, 299, 232, 299, 299]
    assert test == [274, 195, 274, 195, 196, 274, 273, 196, 274, 274]
    assert dataset.notes == ()


def test_both_releases_side_by_side_make_the_ten_classes(tmp_path):
    for release in ("mstar_mixed", "mstar_phoenix"):
        (tmp_path / release).symlink_to((ROOT / "formats" / release).resolve())
    dataset = read(tmp_path)
    standard = sorted(folder.name for folder in (ROOT / "mstar/train").iterdir())
    train, test = (chips.relabelled(standard) for chips in dataset.splits.values())
    assert np.bincount(train.labels).tolist() == [6] * 10
    assert np.bincount(test.labels).tolist() == [6, 6, 6, 4, 6, 6, 6, 6, 6, 6]
    for left_out in ("30_DEG", "45_DEG", "SN_812"):
        assert left_out in " ".join(dataset.notes)


def test_raw_chips_look_like_their_public_jpegs():
    for split, chips in read(ROOT / "formats/mstar_phoenix", crop=128).splits.items():
        assert len(chips) == 18
        for image, label, name in zip(chips.images, chips.labels, chips.ids, strict=True):
            file = ROOT / "mstar" / split / chips.classes[label] / f"{Path(name).stem}.jpeg"
            with Image.open(file) as picture:
                jpeg = np.asarray(picture) / 255
            assert image.mean() == pytest.approx(jpeg.mean(), rel=0.02)
            assert np.corrcoef(image.ravel(), jpeg.ravel())[0, 1] > 0.96


@pytest.mark.parametrize("folder", ["ssdd", "formats/ssdd_voc"])
def test_detection_data_is_refused(folder):
    with pytest.raises(InputError, match="detection"):
        read(ROOT / folder)


def test_ssdd_has_its_published_counts_and_yolo_and_coco_agree(tmp_path):
    ssdd = read_scenes(ROOT / "ssdd")
    assert [(len(own), len(own.boxes)) for own in ssdd.splits.values()] == [(928, 2041), (232, 546)]
    assert len(ssdd.duplicates) == 10
    (tmp_path / "images").symlink_to((ROOT / "ssdd/images/val").resolve())
    (tmp_path / "val.json").symlink_to((ROOT / "ssdd/val.json").resolve())
    coco = read_scenes(tmp_path).split("test")
    np.testing.assert_allclose(coco.boxes, ssdd.split("test").boxes, atol=1e-3)
    voc = read_scenes(ROOT / "formats/ssdd_voc").split("all")
    assert (len(voc), len(voc.boxes)) == (29, 59)
