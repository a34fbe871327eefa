"""The audit of detectors, on one whose answers are known."""

import json

import detector_toys as toy
import numpy as np
import pytest
import toys
import yaml

import fbua_jax
from fbua_jax.data import Scene, Scenes, read_scenes
from fbua_jax.errors import InputError

SMALL = ((48, 64),)
# A ship is 15 levels above the border and the sea 15 below; a score of 0.4 is one level below it.
HARMLESS, HARMFUL = "12/255", "18/255"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    splits = {"train": toy.scenes(8, 1, SMALL), "val": toy.scenes(8, 2, SMALL)}
    folder = toys.write_yolo(tmp_path_factory.mktemp("scenes") / "sea", splits)
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [ship]")
    toy.write_onnx(folder.parent / "cells.onnx", "v8")
    return folder


def figure(result, metric, **wanted):
    wanted = {"metric": metric, "condition": ""} | wanted
    (row,) = [row for row in result.rows if wanted.items() <= row.items()]
    return row["value"]


@pytest.fixture(scope="module")
def audited(folder):
    return fbua_jax.audit(
        folder.parent / "cells.onnx",
        folder,
        eps=[HARMLESS, HARMFUL],
        only=["controls", "query", "white_box", "per_image"],
        effort="quick",
        steps=12,
        fail_above=0.5,
        save_images=True,
        out=folder.parent / "audit",
    )


def test_ships_are_lost_and_alarms_raised_just_when_the_budget_allows(audited):
    assert figure(audited, "ap50", attack="none") == figure(audited, "ap", attack="none") == 1
    for rung in "controls", "per_image":
        harmless = {"attack": "worst_case", "rung": rung, "eps": pytest.approx(12 / 255)}
        assert (
            figure(audited, "fooling", **harmless)
            == 0
            == figure(audited, "false_alarms", **harmless)
        )
        assert figure(audited, "accuracy", **harmless) == 1
    harmful = {"eps": pytest.approx(18 / 255)}
    for attack in "offset_down", "hide", "fgsm", "pgd":
        assert figure(audited, "fooling", attack=attack, **harmful) == 1
    # Of 48 cells in each of 8 scenes, 12 in all are ships.
    assert figure(audited, "false_alarms", attack="offset_up", **harmful) == 48 - 12 / 8
    for attack in "false_alarms", "false_alarm_uap":
        assert figure(audited, "false_alarms", attack=attack, **harmful) > 4
    assert figure(audited, "fooling", attack="noe", **harmful) == 0  # its noise has no mean
    assert audited.status == 1 and "100.0% of the found ships are lost" in repr(audited)


def test_the_record_and_the_page(audited, folder):
    out = folder.parent / "audit"
    (model,) = json.loads((out / "summary.json").read_text())["models"]
    assert (model["kind"], model["data"]["scenes"], model["clean"]["value"]) == ("onnx", 8, 1)
    assert model["rungs"]["per_image"][HARMFUL]["fooling"]["n"] == 12
    page = (out / "report.html").read_text()
    assert "AP50:95" in page and "chip" not in page.rpartition("</style>")[2].split("base64")[0]
    assert len(list((out / "perturbations").iterdir())) == 4


@pytest.mark.parametrize("rung", ["controls", "query", "white_box", "per_image"])
def test_saved_scenes_are_within_the_budget_and_give_the_reported_figure(audited, folder, rung):
    saved = folder.parent / "audit" / "images" / "cells" / rung
    before, after = (read_scenes(each, levels=True).split("test") for each in (folder, saved))
    for old, new in zip(before.items, after.items, strict=True):
        assert np.abs(new.image - np.int16(old.image)).max() <= 18
        np.testing.assert_allclose(new.boxes, old.boxes, atol=1e-4)
    again = fbua_jax.audit(folder.parent / "cells.onnx", saved, only="clean", threshold=0.01)
    worst = {"attack": "worst_case", "rung": rung, "eps": pytest.approx(18 / 255)}
    assert figure(again, "ap50") == figure(audited, "ap50", **worst)


def test_a_function_gets_every_rung_that_needs_no_gradient(folder):
    options = {"eps": HARMLESS, "effort": "quick", "limit": 5, "norm": "l2"}
    result = fbua_jax.audit(toy.function, folder, min_accuracy=0.1, **options)
    assert {row["rung"] for row in result.rows} == {"", "natural", "controls", "query"}
    assert {row["n"] for row in result.rows if row["metric"] == "ap50"} == {5}
    assert len({row["attack"] for row in result.rows if row["rung"] == "natural"}) == 7 + 2
    for attack in "gaussian", "noe":
        assert figure(result, "rms", attack=attack) == pytest.approx(12 / 255, rel=2e-3)
    # Two bits leave 170 of both ships and sea.
    coarse = {"attack": "quantisation", "condition": "severity 5"}
    assert figure(result, "precision", **coarse) < 0.1
    assert result.status == 2 and "per_image rung was not tested" in repr(result)


def test_two_detectors_are_compared_on_a_tiled_scene():
    items = toy.scenes(4, shapes=((64, 64),)).items
    boxes = [scene.boxes + np.array([64 * n, 0] * 2 + [0]) for n, scene in enumerate(items)]
    wide = Scene("wide", np.hstack([scene.image for scene in items]), np.vstack(boxes))

    def half_blind(images):
        return [rows[rows[:, 1] < 32] for rows in toy.function(images)]

    models = {"all": toy.function, "half": half_blind}
    result = fbua_jax.audit(models, Scenes((wide,), ("ship",)), tile=64, only="controls", eps=0.02)
    seen = (wide.boxes[:, 1] < 32).mean()
    assert figure(result, "recall", attack="none", victim="half") == pytest.approx(seen)
    assert figure(result, "precision", attack="none", victim="all") == 1
    assert result.summary["differences"][0]["accuracy"]["value"] == pytest.approx(
        seen - 1, abs=0.01
    )


def test_hardening_a_detector_from_elsewhere_writes_a_training_set(fbua, folder, tmp_path):
    model = folder.parent / "cells.onnx"
    arguments = "harden", "--model", model, "--data", folder, "--out", tmp_path
    assert fbua(*arguments, "--fail-above", 0.5)[0] == 2
    status, output, _ = fbua(*arguments, "--defence", "hide", "--eps", HARMFUL)
    assert status == 0 and "Training set" in output
    written = yaml.safe_load((tmp_path / "data" / "data.yaml").read_text())
    assert written == {"train": "images/train", "val": "images/val", "names": {0: "ship"}}
    old, new = (read_scenes(each, levels=True).splits for each in (folder, tmp_path / "data"))
    assert [s.content for s in new["test"].items] == [s.content for s in old["test"].items]
    by_id = {scene.id: scene for scene in new["train"].items}
    for scene in old["train"].items:
        copy, is_ship = by_id[scene.id.replace(".png", "-hide.png")], scene.image == toy.SHIP
        assert (by_id[scene.id].image == scene.image).all()
        np.testing.assert_allclose(copy.boxes, scene.boxes, atol=1e-4)
        assert (copy.image[is_ship] == toy.SHIP - 18).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 32}, "apply to chips"),
        ({"attack": "square"}, "only classifiers"),
        ({"threshold": 0.999}, "finds no held-out ship"),
        ({"tile": 5}, "--tile must be"),
    ],
)
def test_mistakes_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        fbua_jax.audit(toy.function, folder, **options)


def test_a_detector_of_ours_is_hardened_and_audited_before_and_after(fbua, tmp_path):
    data = toys.write_yolo(tmp_path / "sea", {"train": toys.scenes(40), "val": toys.scenes(6, 1)})
    plain = tmp_path / "plain"
    arguments = "--model", "toys:Spotter", "--size", 64, "--epochs", 20, "--rate", 0.01
    assert fbua("train", "--data", data, *arguments, "--out", plain)[0] == 0
    options = {"only": "controls", "effort": "quick", "threshold": 0.1, "allow": "toys:Spotter"}
    result = fbua_jax.harden(plain, data, epochs=1, out=tmp_path / "hard", **options)
    trained = toys.results(plain, metric="ap50", condition="")[0]["value"]
    assert figure(result.before, "ap50", attack="none") == float(trained) > 0.3
    assert {row["eps"] for row in result.rows} == {None, 8 / 255}
    assert [model["defence"] for model in result.summary["models"]] == ["", "pgd"]
    again = fbua_jax.audit(tmp_path / "hard", data, **options | {"only": "clean"})
    assert figure(again, "ap", attack="none") == figure(result.after, "ap", attack="none")
    assert figure(again, "ap", attack="none") != figure(result.before, "ap", attack="none")
