"""A gate passes only if each judged test ran, was sound, and kept to its limit."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import toys
from linear_toys import DATA, MODEL, SIGNS, TEST, distances, scores
from PIL import Image

from fbua_jax import Output, audit
from fbua_jax.attacks import ATTACKS
from fbua_jax.attacks.crafting import Crafted

EPS = 0.1
FOOLED = float(np.mean(distances(TEST[0]) < EPS))  # by the best per-image attack
PASSED, FAILED, CANNOT_JUDGE = 0, 1, 2


def rounding(variables, images):
    return MODEL.apply(variables, jnp.round(255 * images) / 255)


def decoy(variables, images):
    """It answers as `rounding` does, but has the gradient of another model."""
    other = MODEL.apply(variables, images[:, :, ::-1] * np.linspace(-1, 1, 6)[:, None, None])
    return Output(rounding(variables, images).logits + 1e-3 * other.logits)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    usual = {"eps": EPS, "effort": "quick", "store": tmp_path_factory.mktemp("store")}
    return lambda model=MODEL, data=DATA, **keywords: audit(model, data, **usual | keywords)


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({"fail_above": FOOLED + 0.01}, PASSED),
        ({"fail_above": FOOLED - 0.01}, FAILED),
        ({"min_accuracy": {"per_image": 0.99 - FOOLED}}, PASSED),
        ({"min_accuracy": {"per_image": 1.01 - FOOLED}}, FAILED),
        ({"min_accuracy": 1.01 - FOOLED}, FAILED),
        ({"min_accuracy": {"clean": 1}}, PASSED),
    ],
)
def test_a_limit_is_held_against_the_true_figure(gate, limits, status):
    result = gate(only=["controls", "per_image"], **limits)
    assert (result.status, result.passed) == (status, status == PASSED)


def test_a_pass_names_a_worse_figure_that_was_not_judged(gate):
    result = gate(only=["controls", "per_image"], min_accuracy={"controls": 0.1})
    assert result.passed and f"per_image was not judged, and is {FOOLED:.1%}" in repr(result)


@pytest.mark.parametrize(("judged", "named"), [("clean", False), ("controls", True)])
def test_a_pass_names_a_budget_only_if_one_was_judged(gate, judged, named):
    result = gate(only=["controls", "per_image"], min_accuracy={judged: 0.1})
    (line,) = result.summary["gate"]["lines"]
    assert result.passed and ("within" in line) == named


@pytest.mark.parametrize("rung", ["white_box", "per_image"])
@pytest.mark.parametrize("hidden", [rounding, decoy])
def test_a_hidden_gradient_never_passes(gate, hidden, rung):
    result = gate(replace(MODEL, apply=hidden), only=rung, fail_above=0.9)
    assert result.status == CANNOT_JUDGE and result.passed is False
    worst = [row for row in result.rows if row["attack"] == "worst_case"]
    assert {row["condition"] for row in worst} == {"never moved"}


def test_a_floor_on_a_rung_that_fell_short_never_passes(gate, tmp_path, monkeypatch):
    np.savez(tmp_path / "strong.npz", delta=0.25 * SIGNS)
    idle = Crafted(np.zeros_like(SIGNS), 1, moved=True)
    search = replace(ATTACKS["query"], build=lambda *_, **__: idle)
    monkeypatch.setitem(ATTACKS, "query", search)
    asked = {"eps": 0.25, "only": ["query", "per_image"], "perturbation": tmp_path / "strong.npz"}
    assert gate(**asked, store=None, min_accuracy={"per_image": 0}).status == PASSED
    floors = {"query": 0.9, "per_image": 0}
    assert gate(**asked, store=None, min_accuracy=floors).status == CANNOT_JUDGE


def test_a_constant_classifier_never_passes(gate):
    constant = toys.linear(np.zeros((48, 2)), [1, 0])
    assert gate(constant, only="controls", fail_above=0.05).status == CANNOT_JUDGE


@pytest.mark.parametrize(("model", "data"), [(scores, DATA), (MODEL, {"test": TEST})])
@pytest.mark.parametrize("rungs", [["white_box"], ["controls", "white_box"]])
def test_a_rung_that_did_not_run_never_passes(gate, model, data, rungs):
    assert gate(model, data, only=rungs, fail_above=0.9).status == CANNOT_JUDGE
    assert gate(model, data, only=rungs, min_accuracy=0.1).status == CANNOT_JUDGE


def test_a_stretched_crop_is_not_passed_for_whole_chips(gate, tmp_path):
    """The class shows mostly at the edge, which the default crop of 88 px cuts off."""
    for number in range(200):
        image, label = np.full((128, 128), 50, np.uint8), number % 2
        image[: 64 if number % 5 > 1 else 16] += 100 * label
        image[100, number % 100] = number
        (folder := tmp_path / "test" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")

    def top_row(images):
        return 20 * (images[:, 0].mean((1, 2)) - 0.4)[:, None] * np.array([-1, 1])

    limits = {"only": "controls", "fail_above": 0.5}
    result = gate(top_row, tmp_path, size=96, **limits)
    assert result.status == CANNOT_JUDGE and "--resize 96" in repr(result)
    assert gate(top_row, tmp_path, resize=96, **limits).passed
