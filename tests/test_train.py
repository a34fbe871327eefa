from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
import toys
from toys import CROP

from fbua_jax import InputError, models
from fbua_jax.core.checkpoints import Checkpoints
from fbua_jax.settings import Hardening, Preprocessing, Recipe
from fbua_jax.train.augment_chips import chip_batches
from fbua_jax.train.loop import train
from fbua_jax.train.steps import make_optimizer, schedule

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


def test_a_large_state_is_not_saved_after_every_epoch(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr("fbua_jax.train.loop._SMALL_STATE", 0)
    monkeypatch.setattr("fbua_jax.train.loop._SAVED_A_SECOND", 1e-3)
    monkeypatch.setattr(Checkpoints, "save", lambda _, state: saved.append(int(state.step)))
    train(fresh(), CHIPS, RECIPE, 0, tmp_path)
    assert saved == [8, 12 * 8]


def test_divergence_is_reported():
    with pytest.raises(InputError, match="diverged"):
        train(fresh(), CHIPS, Recipe(epochs=2, optimizer="sgd", rate=1e30))


def test_the_papers_recipe_is_momentum_with_two_drops():
    optimizer, rates = make_optimizer("sgd", 0.01), schedule(Recipe(optimizer="sgd", rate=0.1), 8)
    weight = expected = np.float32(1)
    state, velocity = optimizer.init(weight), 0
    for scheduled, rate in zip(rates, [0.1] * 4 + [0.01] * 2 + [0.001] * 2, strict=True):
        update, state = optimizer.update(np.float32(2), state, weight)
        weight = optax.apply_updates(weight, scheduled * update)
        velocity = 0.9 * velocity + 2 + 0.01 * expected
        expected -= rate * velocity
    assert weight == pytest.approx(expected, rel=1e-5)


def test_checkpoints_serve_only_the_run_that_made_them(tmp_path):
    def resumes(**changes):
        seen = []
        usual = {"model": fresh(), "images": CHIPS, "recipe": replace(RECIPE, epochs=1)}

        def stop(done, steps):
            seen.append(done)
            if changes:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            train(**usual | changes, checkpoints=str(tmp_path), progress=stop)
        return not seen

    assert not resumes() and resumes()
    for change in (
        {"model": models.create("toys:Tiny", jax.random.key(1), 3, CROP)},
        {"images": toys.chips(40, seed=1)},
        {"recipe": replace(RECIPE, epochs=1, rate=0.01)},
        {"seed": 1},
        {"hardening": Hardening("none")},
    ):
        assert not resumes(**change), change


def test_classes_are_matched_by_name_unless_the_model_is_new():
    recipe, named = replace(RECIPE, epochs=1), replace(fresh(), classes=CHIPS.classes)
    backwards = replace(CHIPS, labels=2 - CHIPS.labels, classes=CHIPS.classes[::-1])
    expected, matched = train(fresh(), CHIPS, recipe), train(named, backwards, recipe)
    assert expected.classes == matched.classes == CHIPS.classes
    jax.tree.map(np.testing.assert_array_equal, matched.variables, expected.variables)
    numbers = replace(CHIPS, classes=("2", "0", "1"))
    assert train(fresh(), numbers, recipe).classes == numbers.classes
    with pytest.raises(InputError, match=r"has 3 classes .* images have 4"):
        train(fresh(), replace(CHIPS, classes=(*CHIPS.classes, "d")), recipe)
    with pytest.raises(InputError, match="matches none"):
        train(named, replace(CHIPS, classes=("a", "b", "c")), recipe)


class Streamed:
    """Gives rows, but never the whole array."""

    def __init__(self, array):
        self.shape, self._array = array.shape, array

    def __getitem__(self, rows):
        assert rows.ndim == 1
        return self._array[rows]


@pytest.mark.parametrize("margin", [0, 1, 3])
def test_shifts_reach_every_offset_and_reflect_where_the_chip_ends(margin):
    images = np.random.default_rng(0).random((2, 4 + 2 * margin, 6 + 2 * margin, 2))
    chips = SimpleNamespace(images=Streamed(images), labels=np.arange(2))
    draw = chip_batches(chips, Preprocessing((4, 6), channels=2), Recipe(shift=2))
    crops = draw(np.random.default_rng(0), np.ones((1, 400), int)).images[0]
    framed = np.pad(images[1], ((2, 2), (2, 2), (0, 0)), "reflect")[margin:, margin:]
    windows = {framed[i : i + 4, j : j + 6].tobytes() for i in range(5) for j in range(5)}
    assert {crop.tobytes() for crop in crops} == windows


@pytest.mark.parametrize(
    "described", [Preprocessing(32), Preprocessing(16, channels=2), Preprocessing(resize=4)]
)
def test_chips_that_are_not_the_models_input_are_refused(described):
    with pytest.raises(InputError, match="Read them"):
        chip_batches(CHIPS, described, RECIPE)
