"""`fbua audit` on files: its figures hold outside it, and all that it writes agrees."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import toys
from linear_toys import nearest_mean_file
from toys import CROP, overriding, results

from fbua_jax import attacks, data, perturbations, simulate
from fbua_jax.cli import main
from fbua_jax.evaluate import conditions
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Crafting

pytestmark = pytest.mark.optimised

RUNGS = ["controls", "transfer", "query", "white_box", "per_image"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return nearest_mean_file(tmp_path_factory.mktemp("model") / "<b>x.onnx")


@pytest.fixture
def auditing(file, chips_folder, tmp_path):
    return ["audit", "--model", file, "--data", chips_folder, "--crop", CROP, "--out", tmp_path]


@pytest.fixture(scope="module")
def out(file, chips_folder, tmp_path_factory):
    """An audit with every rung, whose substitute learns briefly from a few simulated chips."""
    out, whole = tmp_path_factory.mktemp("audit"), simulate.simulate
    np.savez(mine := file.with_name("mine.npz"), delta=np.full((CROP, CROP), 0.05, np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(simulate, "simulate", lambda *where, size: whole(*where, azimuths=2))
        patch.setattr("fbua_jax.jobs.substitutes._FURTHER_WORLDS", ())
        patch.setitem(PRESETS, "quick", replace(PRESETS["quick"], simulated_share=0.04))
        patch.setitem(PRESETS, "cpu", replace(PRESETS["cpu"], crafting=Crafting(steps=2)))
        main(
            overriding(
                *["audit", "--model", file, "--data", chips_folder, "--crop", CROP, "--out", out],
                *["--effort", "quick", "--per-image", "--save-images", "--perturbation", mine],
                *["--min-accuracy", "clean=0.9", "--eps", "20/255"],
            )
        )
    return out


def answers(file, images):
    feed = {"x": np.float32(images.clip(0, 1).transpose(0, 3, 1, 2))}
    return onnxruntime.InferenceSession(file).run(None, feed)[0].argmax(1)


def value(out, **wanted):
    (row,) = results(out, **{"metric": "fooling", "condition": ""} | wanted)
    return float(row["value"])


def test_figures_equal_a_direct_onnxruntime_loop(out, file, chips_folder):
    test = data.read(chips_folder, crop=CROP).split("test")
    right = answers(file, test.images) == test.labels
    deltas = {"offset_up": 20 / 255, "mine": 0.05}
    for name in "query", "white_box":
        deltas[name] = perturbations.load(next(out.glob(f"perturbations/{name}*"))).delta
    for attack, delta in deltas.items():
        fooled = answers(file, test.images + delta) != test.labels
        assert value(out, attack=attack) == pytest.approx(fooled[right].mean(), abs=1e-6)
    assert value(out, attack="square") >= value(out, attack="white_box") > 0.5


def test_the_csv_summary_table_and_predictions_agree_on_every_rung(out):
    summary = json.loads((out / "summary.json").read_text("utf-8"))
    (model,), table = summary["models"], (out / "tables/ladder.tex").read_text("utf-8")
    assert summary["passed"] is True and list(model["rungs"]) == ["natural", *RUNGS]
    assert {row["attack"] for row in results(out, rung="controls")} > set(attacks.CONTROLS)
    assert results(out, rung="transfer", attack="smooth_uap")
    with np.load(out / "predictions.npz") as saved:
        rungs = np.array([json.loads(trial)["rung"] for trial in saved["trials"]])
        right = saved["test_predictions"][0] == saved["labels"]
        fooled = (saved["predictions"][:, 0] != saved["labels"])[:, right]
    for rung, line in zip(
        RUNGS, table.split(r"\midrule")[1].strip().splitlines()[1:], strict=False
    ):
        tried = fooled[rungs == rung]
        worst = tried.any(0).mean() if rung == "per_image" else tried.mean(1).max()
        assert value(out, attack="worst_case", rung=rung) == pytest.approx(worst, abs=1e-6)
        assert model["rungs"][rung]["20/255"]["fooling"]["value"] == pytest.approx(worst, abs=1e-6)
        assert f"{100 * worst:.1f}" in line.split("&")[3]


@pytest.mark.parametrize("rung", RUNGS)
def test_the_reported_accuracy_holds_for_the_saved_images(out, file, chips_folder, rung):
    (folder,) = out.glob(f"images/*/{rung}")
    saved, clean = (data.read(path, crop=CROP).split("test") for path in (folder, chips_folder))
    reported = value(out, attack="worst_case", rung=rung, metric="accuracy")
    assert np.mean(answers(file, saved.images) == saved.labels) == pytest.approx(reported, abs=1e-6)
    assert abs(saved.images - clean.images).max() <= 20 / 255 + 1e-6


def test_saved_images_are_not_swept_away_by_their_own_audit(fbua, auditing, out):
    (folder,) = out.glob("images/*/controls")
    status, _, errors = fbua(*overriding(*auditing, "--data", folder, "--out", out))
    assert status == 2 and "would be replaced" in errors and list(folder.rglob("*.*"))


def test_names_stay_text_and_the_report_says_how_the_model_is_fed(out):
    page = (out / "report.html").read_text("utf-8")
    assert "<b>x" not in page and f"&lt;b&gt;x is fed the central {CROP} px" in page


def test_the_gate_sets_the_exit_status(fbua, auditing, out):
    fooled = value(out, attack="worst_case", rung="controls")
    controls = *auditing, "--only", "controls", "--eps", "20/255", "--fail-above"
    assert 0.1 < fooled < 0.9
    assert (fbua(*controls, fooled + 0.01)[0], fbua(*controls, fooled - 0.01)[0]) == (0, 1)


def test_a_crash_has_a_status_of_its_own(fbua, auditing, monkeypatch):
    monkeypatch.setattr("fbua_jax.auditing.calls.examine", lambda *_: 1 / 0)
    status, _, errors = fbua(*auditing)
    assert status == 3 and "ZeroDivisionError" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fail-above", 30], "fraction"),
        (["--min-accuracy", "clean=95"], "fractions"),
        (["--min-accuracy", "query=0.5", "--only", "controls"], "leaves out"),
        (
            ["--min-accuracy", "per_image=0.5", "--only", "controls", "--attack", "fgsm"],
            "leaves out",
        ),
        (["--min-accuracy"], "needs a value"),
        (["--queries", 5], "1000"),
        (["--limit", 0], "--limit"),
        (["--attack", "fgms"], "fgsm"),
        (["--classes", *toys.CLASSES[:2]], "3 scores"),
        (["--classes", *toys.CLASSES[1:], toys.CLASSES[0]], "class order"),
        (["--model", __file__], "ONNX"),
        (["--model", "aconvnet"], "untrained"),
        (["--crop", 12], "--resize"),
    ],
)
def test_a_mistake_gets_a_message(fbua, auditing, arguments, message):
    status, _, errors = fbua(*overriding(*auditing, *arguments))
    assert status == 2 and message in errors.splitlines()[-1]


def test_the_same_chips_are_held_out_whatever_the_rungs(fbua, auditing, chips_folder, tmp_path):
    def scored(folder, *rungs):
        assert fbua(*overriding(*auditing, "--data", folder, "--only", *rungs))[0] == 0
        with np.load(tmp_path / "predictions.npz") as saved:
            return list(saved["ids"])

    pooled = shutil.copytree(chips_folder / "train", tmp_path / "pooled")
    held_out = scored(pooled, "controls")
    assert held_out == scored(pooled, "controls", "query", "--effort", "quick")
    assert len(held_out) < 0.2 * 288
    shutil.copytree(pooled, tmp_path / "alone/test")
    assert len(scored(tmp_path / "alone", "controls")) == 288


def test_the_mask_hides_a_small_target_and_is_known_to_miss_a_large_one():
    small, large = np.random.default_rng(0).uniform(0, 0.1, (2, 1, 88, 88, 1))
    small[:, 18:70, 18:70] += 0.8
    large[:, 40:48] += 0.8
    assert conditions.mask_target(small).max() <= 0.1
    assert conditions.share_masked(small) == 1
    assert conditions.share_masked(large) == pytest.approx(0.6, abs=0.1)
