"""The audit's two searches for a universal perturbation."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from toys import CROP

from fbua_jax import Batch, Model, Output, Threat, attacks, data, evaluate
from fbua_jax.attacks.gradient_check import predicts_changes
from fbua_jax.attacks.query import query_search
from fbua_jax.attacks.searching import Sample
from fbua_jax.attacks.white_box import white_box_search
from fbua_jax.errors import InputError


def as_chips(images, labels):
    classes = tuple("abcdefghij"[: max(labels.max() + 1, 2)])
    return data.Chips(images, labels, tuple(map(str, range(len(labels)))), classes)


def test_both_searches_reach_the_best_perturbation_of_a_linear_model():
    # The model sees a chip's four quarters alone, so all 16 corners of the budget can be tried.
    rng, eps = np.random.default_rng(3), 0.04
    quarters = np.kron(np.eye(4).reshape(4, 2, 2), np.ones((CROP // 2,) * 2)).reshape(4, -1)
    weights = quarters.T @ np.array([[1, -1], [-1, 1], [-1, 1], [1, -1]]) / 8
    images = (rng.uniform(0.3, 0.7, (400, 4)) @ quarters).reshape(-1, CROP, CROP, 1).astype("f4")
    asked = []

    def predict(x):
        asked.append(len(x))
        return x.reshape(len(x), -1) @ weights

    def fooled(delta):
        return np.mean(predict(images + delta.reshape(CROP, CROP, 1)).argmax(1) != labels)

    labels = predict(images).argmax(1)
    chips = as_chips(images, labels)
    best = max(fooled(np.array(corner) @ quarters) for corner in product((-eps, eps), repeat=4))
    asked.clear()
    found = query_search(predict, chips, Threat(eps), queries=20_000)
    assert found.steps == sum(asked) <= 20_000 and abs(found.delta).max() <= np.float32(eps)
    assert found.moved and fooled(found.delta) > 0.7 * best
    found = white_box_search(toys.linear(weights), chips, Threat(eps), "quick")
    assert found.moved and fooled(found.delta) > 0.9 * best


# Two classes, without and with stripes of ten grey levels. Stripes of 16 fool one whole class.
STRIPES = np.float32(np.tile([1, -1], (CROP, CROP // 2))[..., None])
THREAT = Threat(16 / 255)


def striped(depth=10):
    rng, labels = np.random.default_rng(0), np.arange(64) % 2
    noise = rng.integers(-8, 9, (64, CROP, CROP, 1))
    return as_chips((100 + depth * labels[:, None, None, None] * STRIPES + noise) / 255, labels)


def _stripe_scores(settings, images):
    """The value is that of the rounded image. The gradient is `through` times the true one."""

    def stripes(x):
        return (x * STRIPES[None]).mean((1, 2, 3)) - settings["threshold"] / 255

    rounded = stripes(jnp.round(images * settings["levels"]) / settings["levels"])
    score = rounded + settings["side_path"] * (images.mean((1, 2, 3)) - 0.4)
    score = _scale_gradient(stripes(images), settings["through"]) + score
    return Output(settings["gain"] * jnp.stack([-score, score], -1))


@jax.custom_jvp
def _scale_gradient(x, factor):
    return jnp.zeros_like(x)


_scale_gradient.defjvp(lambda values, slopes: (jnp.zeros_like(values[0]), values[1] * slopes[0]))


def stripe_model(**changes):
    settings = {"through": 1, "side_path": 0, "levels": 255, "gain": 99, "threshold": 5} | changes
    return Model(jax.tree.map(np.float32, settings), _stripe_scores, micro_batch=16)


@pytest.mark.parametrize(
    "hidden",
    [
        {"through": 0},
        {"through": np.nan},
        {"through": -1},
        {"through": 0, "side_path": 1e-3},
        {"through": 0, "side_path": 0.1},
        {"through": 0, "side_path": 1e-3, "levels": 31},
    ],
    ids=str,
)
def test_a_hidden_gradient_is_a_failed_attack(hidden):
    found = white_box_search(stripe_model(**hidden), striped(), THREAT, "quick")
    assert not found.moved and "gradient" in found.warning
    assert abs(found.delta).max() <= np.float32(THREAT.eps)


@pytest.mark.parametrize(
    "honest", [{}, {"levels": 31}, {"gain": 1e7}, {"gain": 1e-7}, {"through": 1e-3}], ids=str
)
def test_straight_through_and_saturated_models_are_fooled(honest):
    found = white_box_search(stripe_model(**honest), striped(), THREAT, "quick")
    assert found.moved and found.fooled == 0.5 and found.warning is None


def test_a_model_that_nothing_fools_is_no_failed_attack():
    model, chips = stripe_model(threshold=30), striped(depth=60)
    for threat in THREAT, Threat(0):
        for found in both(model, chips, threat):
            assert found.moved and found.fooled == 0
            assert abs(found.delta).max() <= np.float32(threat.eps)


def test_a_random_model_with_a_true_gradient_passes_the_check():
    rng, chips = np.random.default_rng(0), striped()
    predict = evaluate.predictor(stripe_model())
    sample = Sample.draw(predict, chips, 64, rng)

    def noisy(images):
        return predict(images) + rng.normal(0, 1, (len(images), 2))

    assert predicts_changes(stripe_model(), noisy, sample, THREAT, rng)
    assert not predicts_changes(stripe_model(through=-1), noisy, sample, THREAT, rng)


def test_labels_alone_give_the_query_search_no_slope():
    predict = evaluate.predictor(stripe_model())
    found = query_search(lambda x: np.eye(2)[predict(x).argmax(1)], striped(), THREAT, "quick")
    assert not found.moved and "only labels" in found.warning


def both(model, chips, threat):
    predict = evaluate.predictor(model)
    return (
        white_box_search(model, chips, threat, "quick"),
        query_search(predict, chips, threat, queries=2000),
    )


class Streamed:
    """Images that can be read only by rows, and count them."""

    def __init__(self, images, length):
        self.images, self.shape, self.read = images, (length, *images.shape[1:]), 0

    def __getitem__(self, rows):
        self.read += rows.size
        return self.images[rows % len(self.images)]


class StreamedChips(SimpleNamespace):
    def __len__(self):
        return len(self.labels)


@pytest.mark.parametrize("threat", [Threat(5.5 / 255), Threat(5.5 / 255, "l2")], ids=str)
def test_streamed_colour_chips_get_whole_grey_levels_within_the_budget(threat):
    rng = np.random.default_rng(0)
    images = np.float32(rng.integers(100, 156, (100, 6, 10, 3)) / 255)
    weights = rng.normal(size=(180, 2))
    model = toys.linear(weights, -0.5 * weights.sum(0), micro_batch=16)
    labels = np.tile(evaluate.predictor(model)(images).argmax(1), 1000)
    chips = StreamedChips(images=Streamed(images, 100_000), labels=labels, classes=("a", "b"))
    for found in both(model, chips, threat):
        levels = found.delta * 255
        assert levels.shape == (6, 10, 3) and found.moved and found.fooled > 0.3
        np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)
        assert 0.8 * threat.eps < threat.measure(found.delta) <= np.float32(threat.eps)
    assert chips.images.read < 1200


def test_a_model_that_gets_nothing_right_is_refused():
    model = stripe_model(gain=-99)
    with pytest.raises(InputError, match="none of 64 training chips"):
        white_box_search(model, striped(), THREAT)
    with pytest.raises(InputError, match="none of 64 training chips"):
        query_search(evaluate.predictor(model), striped(), THREAT)


def test_ddn_successes_survive_saving_as_eight_bit():
    rng, eps = np.random.default_rng(0), 16 / 255
    weights = rng.normal(size=(CROP**2, 3))
    model = toys.linear(weights, -0.5 * weights.sum(0))
    images = np.float32(rng.integers(60, 200, (8, CROP, CROP, 1)) / 255)
    images[-1] += 0.3 / 255  # not 8-bit, so not rounded
    batch = Batch(images, model(images).logits.argmax(1))
    attack = jax.jit(partial(attacks.ddn(), jax.random.key(0), model, batch))
    attacked = np.asarray(attack(eps))
    saved = np.float32(np.rint(attacked * 255) / 255)
    assert (model(saved).logits.argmax(1) != batch.labels)[:-1].all()
    assert abs(attacked - saved)[-1].max() > 0.4 / 255
    for budget in eps, 0.5 / 255:
        levels = (np.asarray(attack(budget)) - images)[:-1] * 255
        np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)
        assert np.sqrt((levels**2).mean((1, 2, 3))).max() <= budget * 255 + 1e-4
