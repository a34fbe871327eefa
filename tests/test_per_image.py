"""Per-image attacks, on classifiers and detectors."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import toys

from fbua_jax import Batch, attacks, models
from fbua_jax.attacks.noise_enhancement import fields
from fbua_jax.core.threat import at_rms
from fbua_jax.evaluate import detect
from fbua_jax.losses import task_loss

KEY, EPS = jax.random.key(0), 0.05
WEIGHTS = np.random.default_rng(0).normal(size=(toys.CROP**2, 2))
SCENES = detect.letterbox(toys.scenes(3), range(3), (64, 64))
run = jax.jit(lambda attack, *arguments: attack(KEY, *arguments))


@pytest.fixture(scope="module")
def detector():
    return models.freeze(models.create("toys:Spotter", KEY, 1, 64))


def rms(changes):
    return np.sqrt((np.asarray(changes) ** 2).mean((1, 2, 3)))


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "mi_fgsm"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_gradient_attacks_reach_the_worst_case_of_a_linear_model(name, norm):
    batch = toys.random_batch(5, classes=2)
    away = (WEIGHTS[:, 1 - batch.labels] - WEIGHTS[:, batch.labels]).T.reshape(batch.images.shape)
    worst = np.sign(away) if norm == "linf" else away / rms(away)[:, None, None, None]
    images = run(getattr(attacks, name)(norm=norm), toys.linear(WEIGHTS / 10), batch, EPS)
    assert rms(images - batch.images - EPS * worst).max() < (0.2 if name == "pgd" else 1e-4) * EPS


def test_ddn_finds_the_distance_to_a_linear_boundary():
    model, images = toys.linear(WEIGHTS), toys.random_batch(5).images
    logits = np.asarray(model(images).logits)
    distance = abs(logits[:, 0] - logits[:, 1]) / np.linalg.norm(WEIGHTS[:, 0] - WEIGHTS[:, 1])
    attacked = run(attacks.ddn(), model, Batch(images, logits.argmax(1)), 1.0)
    assert (model(attacked).logits.argmax(1) != logits.argmax(1)).all()
    np.testing.assert_allclose(rms(attacked - images) * toys.CROP, distance, rtol=0.06)
    assert (
        rms(run(attacks.ddn(), model, Batch(images, logits.argmax(1)), 1e-3) - images).max()
        < 1.01e-3
    )


def test_noe_picks_what_brute_force_picks(detector):
    loss = jax.jit(lambda x, labels: task_loss(detector(x), labels)[0])
    expected, picks = np.zeros(SCENES.images.shape, np.float32), set()
    for j in range(3):
        drawn = np.asarray(fields(KEY, SCENES, j, 5)) * EPS / 2 ** (j + 1)
        for i in range(3):
            tried = [np.clip(SCENES.images[i] + expected[i] + field[i], 0, 1) for field in drawn]
            worst = np.argmax([loss(image[None], SCENES.labels[i : i + 1]) for image in tried])
            expected[i] += drawn[worst, i]
            picks.add(worst)
    changes = run(attacks.noe(3, 5), detector, SCENES, EPS) - SCENES.images
    np.testing.assert_allclose(changes, expected, atol=1e-6)
    assert len(picks) > 2
    np.testing.assert_allclose(
        rms(changes[:, :40]), EPS * (1 / 4 + 1 / 16 + 1 / 64) ** 0.5, rtol=0.05
    )


@pytest.mark.parametrize(
    "attack",
    [attacks.noe(3, 5, whole_budget=True), attacks.pgd(), jax.tree_util.Partial(attacks.noise())],
)
def test_budget_letterbox_and_independence_of_the_batch(attack, detector):
    images = np.asarray(run(attack, detector, SCENES, EPS))
    assert not images[:, 40:].any()
    used = rms((images - SCENES.images)[:, :40])
    assert (used <= EPS + 1e-6).all() and (used > EPS / 2).all()
    alone = run(attack, detector, jax.tree.map(lambda x: x[2:], SCENES), EPS)
    assert np.isclose(alone[0], images[2], atol=1e-5).mean() > 0.99


def test_constant_logits_leave_images_finite_and_unchanged():
    batch = toys.random_batch(2, classes=2)
    for attack in attacks.mi_fgsm(), attacks.bim(norm="l2"), attacks.ddn(5):
        np.testing.assert_array_equal(
            run(attack, toys.linear(0 * WEIGHTS), batch, EPS), batch.images
        )


def test_scaling_makes_up_for_clipping():
    dark = replace(SCENES, images=0 * SCENES.images)
    noise = np.random.default_rng(0).normal(0, EPS, dark.images.shape)
    np.testing.assert_allclose(rms(at_rms(noise, dark, EPS)[:, :40]), EPS, rtol=1e-3)
