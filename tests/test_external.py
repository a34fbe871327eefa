"""Plain functions as models, what scores mean, and files that are not ONNX."""

import pickle
import sys
import types
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from fbua_jax import InputError
from fbua_jax.models.external.formats import what_is
from fbua_jax.models.external.function import open_function
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.plugin import make_plugin
from fbua_jax.models.external.scores import Channels
from fbua_jax.settings import Preprocessing

FEEDING = Feeding(Preprocessing(crop=(2, 3), channels=2))
IMAGES = np.random.default_rng(0).random((70, 2, 3, 2), np.float32)
WEIGHT = np.random.default_rng(1).normal(size=(12, 3))


def logits(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHT


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def log_softmax(x):
    return x - np.logaddexp.reduce(x, 1, keepdims=True)


def opened(function, classes="abc", sample=IMAGES):
    return open_function(function, FEEDING, tuple(classes), sample)


@pytest.mark.parametrize(
    "end",
    [
        jnp.asarray,
        np.ndarray.tolist,
        list,
        log_softmax,
        sigmoid,
        lambda x: np.exp(log_softmax(x)),
        lambda x: (x.argmax(1), x),
        lambda x: {"features": x + x**2, "logits": x[..., None, None]},
    ],
)
def test_scores_of_any_kind_become_the_same_logits(end):
    external = opened(lambda x: end(logits(x)))
    found = log_softmax(external.predict(IMAGES))
    np.testing.assert_allclose(found, log_softmax(logits(IMAGES)), atol=1e-4)
    assert not external.random and external.model is None


@pytest.mark.parametrize("end", [sigmoid, np.asarray])
def test_one_output_is_two_classes(end):
    def function(images):
        return end(logits(images)[:, 0])

    found = opened(function, "ab").predict(IMAGES)
    np.testing.assert_allclose(found[:, 1] - found[:, 0], logits(IMAGES)[:, 0], atol=1e-4)
    with pytest.raises(InputError, match="2 classes or more"):
        opened(function, "b")


def test_sigmoids_that_saturate_on_noise_are_not_taken_for_a_softmax():
    def function(images):
        familiar = (images[:, None] == IMAGES).all((2, 3, 4)).any(1)
        return np.where(familiar[:, None], sigmoid(logits(images)), [1, 0, 0])

    np.testing.assert_allclose(opened(function).predict(IMAGES), logits(IMAGES), atol=1e-4)


def test_a_function_gets_copies_in_small_batches():
    sizes, before = [], IMAGES.copy()

    def function(images):
        sizes.append(len(images))
        images *= 2
        return logits(images)

    external = opened(function)
    np.testing.assert_allclose(external.predict(IMAGES), logits(2 * before), atol=1e-5)
    np.testing.assert_array_equal(IMAGES, before)
    assert max(sizes) <= 32 and external.fingerprint != opened(function).fingerprint


def test_a_random_function_is_noticed():
    rng = np.random.default_rng(0)
    assert opened(lambda x: logits(x) + rng.normal(0, 0.01, (len(x), 3))).random


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x["pixels"], "fails on float32 NumPy images.*IndexError"),
        (lambda x: None, "returned None"),
        (lambda x: ["ship"] * len(x), "array of scores"),
        (lambda x: logits(x)[:1], "a row of scores for each image"),
        (lambda x: logits(x)[:, :2], "gives 2 scores"),
        (lambda x: logits(x).argmax(1), "not a label"),
        (lambda x: logits(x) * np.nan, "NaN"),
        (lambda x: np.zeros((len(x), 5, 2100)), "looks like a detector"),
    ],
)
def test_a_faulty_function_gets_one_message(function, message):
    with pytest.raises(InputError, match=message):
        opened(function)


def test_colour_reaches_a_grey_model_as_pillow_converts_it():
    from PIL import Image

    colour = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    expected = np.asarray(Image.fromarray(colour).convert("L"))
    np.testing.assert_allclose(Channels(3, 1)(colour / 255)[..., 0] * 255, expected, atol=0.51)
    with pytest.raises(InputError, match="takes images of 3 channels, but the data's have 2"):
        Channels(2, 3)


def test_a_scoring_function_is_told_from_a_maker(monkeypatch):
    mine = types.SimpleNamespace(
        usual=logits, odd=lambda z: logits(z), maker=lambda: logits, broken=lambda classes: 1 / 0
    )
    monkeypatch.setitem(sys.modules, "mine", mine)
    for name, function in ("usual", logits), ("odd", mine.odd), ("maker", logits):
        plugin = make_plugin(f"mine:{name}", 3)
        assert (plugin.kind, plugin.value) == ("function", function)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        make_plugin("mine:broken", 3)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (["m/data.pkl", "m/version"], "PyTorch checkpoint"),
        (["m/data.pkl", "m/constants.pkl"], "TorchScript"),
        (["m/archive_format"], "torch.export"),
        (["config.json", "model.weights.h5"], "Keras"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"\2\0\0\0\0\0\0\0{}", "safetensors"),
        (pickle.dumps({}), "pickle"),
    ],
)
def test_a_file_is_known_by_its_content(content, kind, tmp_path):
    file = tmp_path / "model.onnx"
    if isinstance(content, bytes):
        file.write_bytes(content)
    else:
        with zipfile.ZipFile(file, "w") as archive:
            for name in content:
                archive.writestr(name, "")
    assert kind in what_is(file) and "--model" in what_is(file)
    file.write_bytes(b"\x08\x0a\x12\x07pytorch")  # how an ONNX file begins
    assert what_is(file) is None
