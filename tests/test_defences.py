"""What each defence does to a batch, against closed forms on a linear model."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import toys
from scipy.special import softmax
from toys import CROP

from fbua_jax import models
from fbua_jax.settings import Hardening, Recipe
from fbua_jax.train.defences import DEFENCES, Turn
from fbua_jax.train.loop import train

EPS, SHAPE = np.float32(0.05), (CROP, CROP, 1)
WEIGHTS = np.random.default_rng(0).normal(size=(CROP**2, 3)) / 30
BATCH = replace(toys.random_batch(16), ids=np.arange(16))


def changes(name, batch=BATCH, memory=None):
    defence = DEFENCES[name]
    memory = defence.memory(SHAPE) if memory is None else memory
    turn = Turn(jax.random.key(0), toys.linear(WEIGHTS), batch, EPS, memory, None)
    images, memory = jax.jit(defence.disturb)(turn)
    return np.asarray(images) - batch.images, memory


def gradients(images):
    errors = softmax(images.reshape(16, -1) @ WEIGHTS, 1) - np.eye(3)[BATCH.labels]
    return (errors @ WEIGHTS.T).reshape(images.shape)


@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_keeps_to_its_budget(name):
    deltas, _ = changes(name)
    used = np.sqrt((deltas**2).mean((1, 2, 3))) if name == "noe" else abs(deltas).max((1, 2, 3))
    assert used.max() <= EPS * 1.001 and (used.max() > EPS / 5) == (name != "none")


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


def test_a_hardening_resumes_with_its_running_perturbations(tmp_path):
    def interrupt(done, steps):
        if done >= steps // 2:
            raise KeyboardInterrupt

    def trained(folder, progress=lambda done, steps: None):
        model = models.create("toys:Flat", jax.random.key(0), 3, CROP)
        how = Recipe(epochs=4), 0, folder, progress, Hardening("universal")
        return train(model, toys.chips(20), *how).variables

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, interrupt)
    jax.tree.map(np.testing.assert_array_equal, trained(tmp_path), trained(None))
