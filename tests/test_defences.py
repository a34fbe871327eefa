"""What each defence does to a batch, against closed forms on a linear model."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import toys
from scipy.special import softmax
from toys import CROP

from fbua_jax import InputError, Threat, attacks, models, objectives
from fbua_jax.evaluate.corruptions import CORRUPTIONS
from fbua_jax.settings import Hardening, Recipe
from fbua_jax.train.defences import DEFENCES, TrainStep, defence_from, named_defence, random_field
from fbua_jax.train.loop import train

KEY, EPS, SHAPE = jax.random.key(0), np.float32(0.05), (CROP, CROP, 1)
WEIGHTS = np.random.default_rng(0).normal(size=(CROP**2, 3)) / 30
BATCH = replace(toys.random_batch(16), ids=np.arange(16))


def changes(defence, batch=BATCH, memory=None):
    defence = DEFENCES[defence] if isinstance(defence, str) else defence
    memory = defence.init(KEY, SHAPE, EPS) if memory is None else memory
    step = TrainStep(KEY, toys.linear(WEIGHTS), batch, EPS, memory, None)
    images, memory = jax.jit(defence.perturb)(step)
    return np.asarray(images) - batch.images, memory


def gradients(images):
    errors = softmax(images.reshape(16, -1) @ WEIGHTS, 1) - np.eye(3)[BATCH.labels]
    return (errors @ WEIGHTS.T).reshape(images.shape)


@pytest.mark.parametrize("name", [n for n in DEFENCES if n not in ("corruptions", "smoothing")])
def test_a_defence_keeps_to_its_budget(name):
    deltas, _ = changes(name)
    used = np.sqrt((deltas**2).mean((1, 2, 3))) if name == "noe" else abs(deltas).max((1, 2, 3))
    assert used.max() <= EPS * 1.001 and (used.max() > EPS / 5) == (name != "none")


def test_smoothing_adds_unclipped_noise_of_sigma_to_most_chips():
    deviations = changes(named_defence(Hardening("smoothing", sigma=0.7)))[0].std((1, 2, 3))
    assert np.median(deviations) == pytest.approx(0.7, rel=0.05) and deviations.max() < 0.8


def test_corruptions_trains_only_on_the_kinds_that_are_not_left_out():
    others = tuple(name for name in CORRUPTIONS if name != "quantisation")
    deltas, _ = changes(named_defence(Hardening("corruptions", left_out=others)))
    assert all(len(np.unique(image.round(5))) <= 65 for image in BATCH.images + deltas)
    with pytest.raises(InputError, match="must leave a corruption"):
        named_defence(Hardening("corruptions", left_out=tuple(CORRUPTIONS)))


def test_shared_steps_along_the_gradient_of_each_group_of_real_rows():
    batch = replace(BATCH, mask=np.arange(16) < 14)
    start = changes("smooth", replace(batch, ids=batch.ids // 4))[0]
    each = gradients(batch.images + start) * batch.mask[:, None, None, None]
    slopes = np.sign(each.reshape(4, 4, *SHAPE).sum(1)).repeat(4, 0)
    expected = np.clip(start + EPS * slopes, -EPS, EPS)
    np.testing.assert_allclose(changes("shared", batch)[0], expected, atol=1e-6)


def test_universal_moves_each_running_perturbation_on_from_where_it_was():
    before = np.random.default_rng(1).uniform(-EPS, EPS, (8, *SHAPE)).astype(np.float32)
    each = gradients(BATCH.images + np.tile(before, (2, 1, 1, 1)))
    expected = np.clip(before + EPS / 4 * np.sign(each[:8] + each[8:]), -EPS, EPS)
    deltas, after = changes("universal", memory=before)
    np.testing.assert_allclose(after, expected, atol=1e-6)
    np.testing.assert_allclose(deltas[8:], expected, atol=1e-6)


def test_a_per_image_attack_is_clipped_to_the_budget():
    expected = EPS * np.sign(gradients(BATCH.images))
    np.testing.assert_allclose(changes(defence_from(attacks.fgsm()))[0], expected, atol=1e-6)
    np.testing.assert_allclose(changes(defence_from(toys.darken))[0], -EPS, atol=1e-6)


def test_a_universal_attack_takes_one_step_a_batch_within_the_current_budget():
    attack = attacks.universal(objectives.true_class, Threat(1), optax.sign_sgd(0.03))
    defence, expected, memory = defence_from(attack), np.zeros(SHAPE), None
    for _ in range(2):
        step = 0.03 * np.sign(gradients(BATCH.images + expected).sum(0))
        expected = np.clip(expected + step, -EPS, EPS)
        deltas, memory = changes(defence, memory=memory)
        np.testing.assert_allclose(deltas - expected, 0, atol=1e-6)


def test_random_fields_fill_oblong_images_and_differ_between_channels():
    field = np.asarray(jax.jit(random_field, static_argnums=1)(KEY, (6, 20, 2)))
    assert field.shape == (6, 20, 2) and (field[..., 0] != field[..., 1]).mean() > 0.3


def hardened(folder, name, attack=None, progress=lambda done, steps: None):
    model, recipe = models.create("toys:Flat", KEY, 3, CROP), Recipe(epochs=4)
    chips = toys.chips(20)
    return train(
        model, chips, recipe, 0, folder, progress, Hardening(name), attack=attack
    ).variables


def test_a_hardening_resumes_with_its_attacks_state_but_not_under_another_attack(tmp_path):
    def interrupt(done, steps):
        seen.append(done)
        if done >= steps // 2 or len(seen) > 3:
            raise KeyboardInterrupt

    attack, seen = attacks.cosine_uap(Threat()), []
    for tried in (
        attack,
        attacks.cosine_uap(Threat()),
        attacks.cosine_uap(Threat(), optax.adam(0.2)),
    ):
        with pytest.raises(KeyboardInterrupt):
            hardened(tmp_path, "mine", tried, interrupt)
    assert seen == [0, 2, 4, 4, 0]
    resumed, whole = (hardened(folder, "mine", attack) for folder in (tmp_path, None))
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


def test_a_name_with_no_attack_must_be_a_defence():
    with pytest.raises(InputError, match="Unknown defence 'mine'"):
        hardened(None, "mine")
