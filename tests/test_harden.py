"""`fbua harden` and `fbua export`, on models of ours."""

import jax
import numpy as np
import onnxruntime
import pytest
import toys
from toys import CROP, overriding, results

from fbua_jax import data, models
from fbua_jax.cli import main
from fbua_jax.settings import Preprocessing


@pytest.fixture(scope="module")
def hardening(shortcut_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("harden") / "hard"
    model = "--model", "toys:Tiny", "--crop", CROP, "--data", shortcut_folder
    training = "--defence", "shared", "--rate", 0.02
    return ["harden", *model, *training, "--only", "controls", "--eps", "32/255", "--out", out]


@pytest.fixture(scope="module")
def hardened(hardening):
    main(overriding(*hardening))
    return hardening[-1]


def test_hardening_cuts_the_fooling_and_gives_a_model_with_the_reported_accuracy(
    hardened, shortcut_folder
):
    def figures(defence, **wanted):
        return [float(row["value"]) for row in results(hardened, defence=defence, **wanted)]

    before, after = (max(figures(own, metric="fooling", condition="")) for own in ("", "shared"))
    assert after < before / 2, (before, after)
    test = data.read(shortcut_folder, crop=CROP).split("test")
    answers = models.load(hardened, allow=["toys:Tiny"])(test.images).logits.argmax(1)
    reported = figures("shared", attack="none", condition="")
    assert reported == pytest.approx([float(np.mean(answers == test.labels))], abs=1e-6)
    with np.load(hardened / "predictions.npz") as saved:
        assert saved["predictions"].shape == (len(saved["trials"]), 2, len(test))
    assert "white_box rung was not tested" in (hardened / "report.html").read_text("utf-8")


def test_it_goes_on_from_a_saved_model(fbua, hardening, hardened, tmp_path):
    more = "--model", hardened, "--allow", "toys:Tiny", "--defence", "none", "--epochs", 1
    assert fbua(*overriding(*hardening, *more, "--out", tmp_path))[0] == 0
    assert models.read_card(tmp_path).training["defence"] == "shared+none"
    assert (
        results(tmp_path, defence="shared")[0]["value"]
        == (results(hardened, defence="shared")[0]["value"])
    )


def test_mistakes_get_a_message_and_lose_nothing(fbua, hardening, hardened, tmp_path):
    card = (hardened / "model.json").read_bytes()
    (tmp_path / "m.onnx").touch()
    for arguments, message in [
        (["--model", hardened], "would be replaced"),
        (["--model", tmp_path / "m.onnx"], "cannot be trained"),
        (["--model", "yolov3", "--crop", 24, "--size", 64], "--size"),
        (["--model", "nope"], "Unknown model"),
        (["--eps", 16], "16/255"),
        (["--epochs", 0], "--epochs"),
    ]:
        status, _, errors = fbua(*overriding(*hardening, *arguments))
        assert status == 2 and message in errors
    assert (hardened / "model.json").read_bytes() == card


@pytest.mark.export
def test_an_export_answers_as_jax_does_and_brings_its_classes_and_crop(
    fbua, shortcut_folder, tmp_path
):
    pytest.importorskip("jax2onnx")
    pixels, file = Preprocessing(crop=CROP, mean=0.2, std=0.3), tmp_path / "m.onnx"
    model = models.create("toys:Tiny", jax.random.key(0), 3, 24, preprocessing=pixels)
    model = models.network_of(model).bind(model.variables, toys.CLASSES[::-1])
    models.save(model, tmp_path / "m")
    exporting = "export", "--model", tmp_path / "m", "--allow", "toys:Tiny", "--out"
    assert fbua(*exporting, file)[0] == 0
    images = toys.random_batch(5).images
    (found,) = onnxruntime.InferenceSession(file).run(
        None, {"images": images.transpose(0, 3, 1, 2)}
    )
    np.testing.assert_allclose(found, model(images).logits, atol=1e-5)

    def audited(model):
        how = "--data", shortcut_folder, "--allow", "toys:Tiny", "--only", "controls"
        assert fbua("audit", "--model", model, *how, "--out", tmp_path / "audit")[0] == 0
        return results(tmp_path / "audit")

    assert audited(file) == audited(tmp_path / "m")
    (tmp_path / "theirs.onnx").write_text("theirs")
    assert fbua(*exporting, tmp_path / "theirs.onnx")[0] == 2
    assert (tmp_path / "theirs.onnx").read_text() == "theirs"
