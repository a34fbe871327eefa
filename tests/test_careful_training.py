"""Noise while training, and models that standardise each image."""

import json

import jax
import numpy as np
import pytest
import toys
from toys import CROP, results

from fbua_jax import InputError, models
from fbua_jax.cli import main
from fbua_jax.settings import Preprocessing
from fbua_jax.train.augment_chips import random_noise

KEY, IMAGES = jax.random.key(0), toys.random_batch(4).images


def standardising(name="toys:Flat", **options):
    return models.create(name, KEY, 3, CROP, standardise=True, **options)


def test_each_image_gets_noise_of_its_own_deviation():
    noisy = random_noise(np.random.default_rng(0), np.full((20, 25, 32, 32, 1), 0.5, np.float32))
    deviations = np.sort(noisy.std((2, 3, 4)).ravel())
    np.testing.assert_allclose(deviations, np.linspace(0, 0.05, 500), atol=0.004)
    assert noisy.dtype == np.float32


def test_standardising_is_that_of_numpy_and_undoes_gain_and_offset():
    model, plain = standardising(), models.create("toys:Flat", KEY, 3, CROP)
    over_pixels = {"axis": (1, 2, 3), "keepdims": True}
    expected = plain((IMAGES - IMAGES.mean(**over_pixels)) / IMAGES.std(**over_pixels)).logits
    for images in IMAGES, 0.7 * IMAGES + 0.1:
        np.testing.assert_allclose(model(images).logits, expected, atol=5e-3)


def test_a_flat_image_has_a_finite_gradient():
    model = standardising()
    assert np.isfinite(jax.grad(lambda x: model(x).logits.sum())(0 * IMAGES + 0.3)).all()


def test_a_saved_model_still_standardises_and_older_releases_refuse_it(tmp_path):
    models.save(model := standardising(), tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 3
    loaded = models.load(tmp_path, allow=["toys:Flat"])
    np.testing.assert_allclose(loaded(IMAGES).logits, model(IMAGES).logits, atol=1e-5)


def test_what_standardising_would_ignore_is_refused():
    with pytest.raises(InputError, match="takes the place of --mean"):
        standardising(preprocessing=Preprocessing(CROP, mean=0.2))
    with pytest.raises(InputError, match="for Linen classifiers"):
        models.create("yolov3", KEY, 1, 64, standardise=True)


def test_the_command_names_the_care_that_it_took(tmp_path):
    chips, file = toys.chips(20), tmp_path / "chips.npz"
    np.savez(file, images=chips.images, labels=chips.labels)
    flags = f"train --model toys:Flat --crop {CROP} --epochs 1 --noise --standardise".split()
    main([*flags, "--data", str(file), "--out", str(tmp_path / "model")])
    assert results(tmp_path / "model")[0]["defence"] == "noise+standardised"
