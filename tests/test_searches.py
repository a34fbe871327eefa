"""The audit's two searches for a universal perturbation."""

from itertools import product

import numpy as np
import toys
from toys import CROP

from fbua_jax import Threat, data
from fbua_jax.attacks.query import query_search
from fbua_jax.attacks.white_box import white_box_search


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
