"""Chips from arrays and PyTorch-style data sets, and chips streamed from disk."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fbua_jax import InputError, data
from fbua_jax.data import streaming
from fbua_jax.settings import Preprocessing

LEVELS = np.random.default_rng(0).integers(256, size=(6, 5, 7, 2), dtype=np.uint8)
IMAGES = LEVELS / np.float32(255)
LABELS = np.array([0, 3, 3, 0, 1, 3])


class Items(list):
    def __init__(self, images, labels, classes=None):
        super().__init__(zip(images, labels, strict=True))
        self.classes = classes


@pytest.mark.parametrize(
    "source",
    [
        (LEVELS, LABELS),
        [IMAGES.astype(float).transpose(0, 3, 1, 2), LABELS.tolist()],
        (list(IMAGES), np.eye(4)[LABELS]),
        Items(LEVELS.transpose(0, 3, 1, 2), LABELS[:, None]),
        [{"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)],
    ],
)
def test_arrays_are_used_as_they_are_and_label_k_stays_k(source):
    chips = data.from_memory(source).split("all")
    np.testing.assert_array_equal(chips.images, IMAGES)
    assert (chips.labels.tolist(), chips.classes) == (LABELS.tolist(), ("0", "1", "2", "3"))
    named = data.from_memory(source, list("zyxwv")).split("all")
    assert (named.labels.tolist(), named.classes) == (LABELS.tolist(), tuple("zyxwv"))


def test_rgb_copies_in_memory_keep_their_channels():
    images = IMAGES[..., :1].repeat(3, 3)
    np.testing.assert_array_equal(data.from_memory((images, LABELS)).split("all").images, images)


def test_each_data_set_names_its_own_labels():
    train, test = Items(IMAGES[:3], [0, 1, 2], "abc"), Items(IMAGES[3:], [0, 1, 1], "ac")
    dataset = data.from_memory({"train": train, "validation": test})
    assert (dataset.classes, dataset.split("test").labels.tolist()) == (tuple("abc"), [0, 2, 2])
    chosen = data.from_memory({"train": train}, ["C", "A"]).split("train")
    assert (chosen.ids, chosen.labels.tolist()) == (("train/0", "train/2"), [1, 0])


def test_pictures_of_mixed_sizes_need_a_fit():
    pictures = Items([Image.new("L", (4, 3), 51), Image.new("RGB", (2, 2), (0, 51, 255))], "ba")
    with pytest.raises(InputError, match=r"3 × 4 px.*2 × 2.*resize"):
        data.from_memory(pictures)
    chips = data.from_memory(pictures, resize=1).split("all")
    np.testing.assert_allclose(chips.images[:, 0, 0], [[0.2, 0.2, 0.2], [0, 0.2, 1]])
    assert chips.labels.tolist() == [1, 0]


def test_tensors_and_loaders_give_their_items_in_order():
    torch = pytest.importorskip("torch")
    tools = torch.utils.data
    pair = torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_(), torch.tensor(LABELS)
    items = tools.TensorDataset(*pair)
    for source in pair, items, tools.DataLoader(items, 4, shuffle=True, drop_last=True):
        assert data.from_memory(source).splits == data.from_memory((IMAGES, LABELS)).splits

    def halve(batch):
        images, labels = tools.default_collate(batch)
        return images / 2, labels

    part = tools.DataLoader(items, 2, sampler=tools.SubsetRandomSampler([4, 1]), collate_fn=halve)
    np.testing.assert_array_equal(data.from_memory(part).split("all").images, IMAGES[[1, 4]] / 2)


@pytest.mark.parametrize(
    ("source", "classes", "message"),
    [
        (IMAGES, None, "Cannot use ndarray"),
        (iter([]), None, "Cannot use"),
        ({"images": IMAGES, "labels": LABELS}, None, "train, val and test"),
        ((IMAGES[:0], []), None, "no images"),
        ((IMAGES, LABELS[:5]), None, "n labels"),
        ((IMAGES, LABELS - 1), None, "whole numbers from 0; got -1"),
        ((IMAGES, LABELS), ["a", "b"], "0 to 1"),
        ((IMAGES, [*"aabba", None]), None, "no name: None"),
        ((IMAGES - 0.5, LABELS), None, "normalisation"),
        ((IMAGES * 255, LABELS), None, r"outside \[0, 1\]"),
        ((IMAGES.reshape(6, -1), LABELS), None, r"got \[70\]"),
        (list(IMAGES), None, "not an image and a label"),
    ],
)
def test_bad_sources_are_refused(source, classes, message):
    with pytest.raises(InputError, match=message):
        data.from_memory(source, classes)


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_RESIDENT_BYTES", 50)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1200)


def test_streamed_chips_equal_those_in_memory(small_memory):
    images = np.concatenate([IMAGES[:3], IMAGES[3:] ** 2])  # only the first are 8-bit levels
    streamed = data.from_memory((images, LABELS)).split("all")
    plain = replace(streamed, images=images)
    for change in (
        lambda chips: chips,
        lambda chips: chips.take([5, 0, 5, 2]).cropped((4, 5)).take(slice(1, None)).cropped(3),
        lambda chips: chips.relabelled("3210"),
        lambda chips: data.hold_out(chips)[0],
        lambda chips: data.fitted(chips, Preprocessing(pad=9, channels=2), 1),
    ):
        got, expected = change(streamed), change(plain)
        assert isinstance(got.images, streaming.StreamedImages)
        assert (got.digest, got.contents()) == (expected.digest, expected.contents())
        np.testing.assert_array_equal(got.brightness(), expected.brightness())
    for index in 2, -1, slice(4, 1, -1), LABELS, LABELS > 0, LABELS.reshape(2, 3), (LABELS, 1):
        np.testing.assert_array_equal(streamed.images[index], images[index], strict=True)
    assert isinstance(streamed.take([1]).cropped(2).images, np.ndarray)


@pytest.mark.parametrize("kind", ["npz", "npy"])
def test_streaming_never_holds_all_the_pixels(kind, small_memory, tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(200, 128, 128), dtype=np.uint8)
    labels, file = np.arange(200) % 2, tmp_path / f"a.{kind}"
    np.savez(file, images=levels, labels=labels) if kind == "npz" else np.save(file, levels)
    tracemalloc.start()
    try:
        if kind == "npz":
            chips = data.read(file, crop=120, margin=4).split("all")
        else:
            chips = data.from_memory((np.load(file, mmap_mode="r"), labels)).split("all")
        assert len({part.digest for part in data.hold_out(chips)}) == 2
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < levels.nbytes / 2
    np.testing.assert_array_equal(chips.images[:][..., 0], levels / np.float32(255))


def test_too_little_disk_is_refused_at_once(small_memory, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(InputError, match=r"6 chips need.*TMPDIR"):
        data.from_memory((IMAGES, LABELS))
