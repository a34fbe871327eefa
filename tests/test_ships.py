"""The ship study, end to end, on a toy detector."""

import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
import toys
from toys import overriding, results

from fbua_jax import data, models, perturbations
from fbua_jax.cli import main
from fbua_jax.evaluate import detect
from fbua_jax.evaluate.detection_metrics import measure, summarised


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    train, test = toys.scenes(128), toys.scenes(14, seed=1)
    repeated = replace(test, items=(replace(train.items[1], id="again"),))
    splits = {"train": train, "val": test.joined(repeated)}
    return toys.write_yolo(tmp_path_factory.mktemp("data") / "harbour", splits)


@pytest.fixture(scope="module")
def detector(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "<b>spotter"
    how = "--model", "toys:Spotter", "--size", 64, "--epochs", 25, "--rate", 0.02
    main(overriding("train", "--data", folder, *how, "--out", out))
    return out


@pytest.fixture(scope="module")
def study(folder, detector, tmp_path_factory):
    out = tmp_path_factory.mktemp("ships")
    arguments = [
        *["ships", "--ssdd", folder, "--victims", detector, "--allow", "toys:Spotter"],
        *["--eps", "32/255", "--budgets", "4/255", "--steps", 5, "--folds", 2],
        *["--attack", "toys:darken", "--epochs", 2, "--out", out],
    ]
    main(overriding(*arguments))
    return out, arguments


def value(out, **wanted):
    (row,) = results(out, **{"condition": "", "metric": "ap50"} | wanted)
    return float(row["value"])


def test_train_writes_a_detector_whose_figure_holds_when_reloaded(folder, detector):
    model = models.load(detector, allow=["toys:Spotter"])
    scenes = data.read_scenes(folder).split("test")
    found = [own[own[:, 5] > 0] for own in detect.detect(model, scenes)]
    ap50 = measure([scene.boxes for scene in scenes.items], found).ap50[0, 0]
    assert ap50 > 0.8 and value(detector) == pytest.approx(ap50, abs=1e-5)
    assert results(detector, metric="ap50", condition="without duplicates")[0]["n"] == "14"


def test_attacks_meet_the_budget_after_clipping_and_gradients_beat_noise(study):
    out, _ = study
    for attack in "fgsm", "pgd", "noe", "gaussian", "smooth", "toys:darken":
        used = value(out, study="attacks", attack=attack, metric="rms")
        assert 0.995 * 32 / 255 < used <= 32 / 255 + 1e-6
    assert value(out, study="attacks", attack="df_uap", metric="rms") <= 32 / 255 + 1e-6
    ap = {name: value(out, study="attacks", attack=name, metric="ap") for name in ("bim", "sign")}
    assert ap["bim"] < ap["sign"] - 0.1
    (file,) = out.glob("perturbations/*.npz")
    assert perturbations.load(file).delta.shape == (64, 64, 1)


def test_every_table_is_there_and_names_stay_text(study):
    out, _ = study
    defences = {"", "clean", "gaussian", "fgsm", "noe", "toys:darken"}
    assert {row["defence"] for row in results(out, study="defence")} == defences
    held_out = results(out, study="generalisation", condition="held-out 40%", metric="ap50")
    assert {(row["fold"], row["defence"]) for row in held_out} == {
        (fold, defence) for fold in "01" for defence in defences
    }
    page = (out / "report.html").read_text("utf-8")
    assert "<b>spotter" not in page and "&lt;b&gt;spotter" in page


def test_figures_can_be_recomputed_from_the_saved_detections(study, folder):
    out, _ = study
    scenes = {scene.id: scene for scene in data.read_scenes(folder).split("test").items}
    with np.load(out / "predictions.npz") as saved:
        trials, ids = list(map(json.loads, saved["trials"])), saved["ids"]
        places, detections = saved["places"], saved["detections"]
    wanted = {"attack": "noe", "defence": "", "condition": "", "eps": 32 / 255}
    (number,) = [n for n, trial in enumerate(trials) if wanted.items() <= trial.items()]
    rows = trials[number]["scenes"]
    found = [detections[(places == (number, row)).all(1)] for row in rows]
    truth = [scenes[ids[row]].boxes for row in rows]

    def ap(drawn):
        return measure([truth[n] for n in drawn], [found[n] for n in drawn]).ap[0, 0]

    (row,) = results(out, study="attacks", attack="noe", metric="ap", condition="")
    assert float(row["value"]) == pytest.approx(ap(range(len(rows))), abs=1e-5)
    draws = np.random.default_rng(0).integers(len(rows), size=(150, len(rows)))
    low, high = np.quantile(list(map(ap, draws)), [0.025, 0.975])
    resampled = summarised(measure(truth, found).ap[0], len(rows))
    assert resampled[1:3] == pytest.approx((low, high), abs=(high - low) / 4)
    # These scenes are few, so the interval is widened to that of a share of their ships.
    assert float(row["low"]) < resampled.low and resampled.high < float(row["high"])


def test_other_settings_redo_only_what_depends_on_them(study, fbua):
    def pending(*changes):
        listing = fbua(*overriding(*study[1], *changes), "--dry-run")[1]
        return re.findall(r"^to do \S+ +(\w+) +(.*)", listing, re.M)

    assert not pending()
    jobs = pending("--candidates", 2)
    assert {kind for kind, _ in jobs} == {"attack", "tune", "test", "score"}
    assert all("noe" in label for _, label in jobs)


def test_a_saved_perturbation_and_a_substitute_join_the_table(study, fbua, detector, tmp_path):
    out, arguments = study
    (file,) = out.glob("perturbations/*.npz")
    trained = models.load(detector, frozen=False, allow=["toys:Spotter"])
    mirrored = jax.tree.map(lambda x: x[::-1, ::-1] if x.ndim == 4 else x, trained.variables)
    models.save(replace(trained, variables=mirrored), tmp_path / "mirror")
    substitutes = "--substitutes", detector, tmp_path / "mirror"
    more = "--perturbation", file, *substitutes, "--attack", "fgsm"
    places = "--study", "attacks", "--store", out / "store", "--out", tmp_path
    assert fbua(*overriding(*arguments, *more, *places))[0] == 0
    assert value(tmp_path, attack=file.stem) == value(out, study="attacks", attack="df_uap")
    white_box, from_itself, from_mirror = (
        value(tmp_path, attack="fgsm", metric="ap", substitute=name)
        for name in ("", detector.name, "mirror")
    )
    assert white_box == from_itself < from_mirror


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", 100, "--victims", "yolov3"], "multiple of 32"),
        (["--size", 96], "--size 64"),
        (["--folds", 6], "1 to 5"),
        (["--attack", "ddn"], "mi_fgsm"),
        (["--victims", "aconvnet"], "classifier"),
        (["--ssdd", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_gets_one_message(study, fbua, arguments, message):
    status, _, errors = fbua(*overriding(*study[1], *arguments))
    assert (status, errors.count("\n")) == (2, 1) and message in errors


def test_a_detector_is_refused_where_a_classifier_is_needed(fbua, detector, tmp_path):
    how = "--model", detector, "--allow", "toys:Spotter", "--out", tmp_path / "uap.npz"
    status, _, errors = fbua("craft", *how)
    assert status == 2 and "is a detector" in errors
