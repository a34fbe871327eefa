import jax
import numpy as np
import optax
import pytest
import toys
from toys import CROP

from fbua_jax import InputError, models
from fbua_jax.settings import Recipe
from fbua_jax.train.augment_chips import random_crops
from fbua_jax.train.loop import make_optimizer, schedule, train

CHIPS = toys.chips(40)
RECIPE = Recipe(epochs=12, batch=16, rate=0.02, brightness=True)


def fresh():
    return models.create("toys:Tiny", jax.random.key(0), 3, CROP)


def test_an_interrupted_training_resumes_to_the_same_weights(tmp_path):
    def interrupt(done, steps):
        if done >= steps // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(fresh(), CHIPS, RECIPE, 0, tmp_path, interrupt)
    seen = []
    resumed = train(fresh(), CHIPS, RECIPE, 0, tmp_path, lambda done, steps: seen.append(done))
    assert seen[0] == 6 * 8
    whole = train(fresh(), CHIPS, RECIPE, 0)
    jax.tree.map(np.testing.assert_array_equal, resumed.variables, whole.variables)
    held_out = toys.chips(20, seed=1).cropped(CROP)
    assert (whole(held_out.images).logits.argmax(1) == held_out.labels).mean() > 0.6


def test_divergence_is_reported():
    with pytest.raises(InputError, match="diverged"):
        train(fresh(), CHIPS, Recipe(epochs=2, optimizer="sgd", rate=1e30))


def test_the_papers_recipe_is_momentum_with_two_drops():
    optimizer, rates = make_optimizer("sgd", 0.01), schedule(Recipe(optimizer="sgd", rate=0.1), 8)
    weight = expected = np.float32(1)
    state, velocity = optimizer.init(weight), 0
    for own, rate in zip(rates, [0.1] * 4 + [0.01] * 2 + [0.001] * 2, strict=True):
        update, state = optimizer.update(np.float32(2), state, weight)
        weight = optax.apply_updates(weight, own * update)
        velocity = 0.9 * velocity + 2 + 0.01 * expected
        expected -= rate * velocity
    assert weight == pytest.approx(expected, rel=1e-5)


def test_random_crops_are_windows_at_every_offset():
    images = np.arange(50.0).reshape(2, 5, 5, 1)
    crops = random_crops(np.random.default_rng(0), images[np.ones(200, int)], 3)
    windows = {images[1, i : i + 3, j : j + 3].tobytes() for i in range(3) for j in range(3)}
    assert {crop.tobytes() for crop in crops} == windows
