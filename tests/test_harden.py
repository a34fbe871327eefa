"""`fbua harden`, `fbua_jax.harden` and `fbua export`."""

import jax
import linear_toys
import numpy as np
import onnx
import onnx_toys
import onnxruntime
import pytest
import tifffile
import toys
from toys import CROP, overriding, results

from fbua_jax import InputError, audit, data, harden, models, perturbations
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
    reported = figures("shared", attack="none", condition="", metric="accuracy")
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


def test_mistakes_get_a_message_and_lose_nothing(fbua, hardening, hardened):
    card = (hardened / "model.json").read_bytes()
    for arguments, message in [
        (["--model", hardened], "would be replaced"),
        (["--model", "linear_toys:scores"], "linear_toys:scores"),
        (["--model", "yolov3", "--crop", 24, "--size", 64], "is a detector"),
        (["--model", "nope"], "Unknown model"),
        (["--eps", 16], "16/255"),
        (["--defence", "pdg"], "pgd"),
        (["--epochs", 0], "--epochs"),
    ]:
        status, _, errors = fbua(*overriding(*hardening, *arguments))
        assert status == 2 and message in errors
    assert (hardened / "model.json").read_bytes() == card


def worst(result):
    return result.summary["models"][0]["rungs"]["controls"]["32/255"]["fooling"]["value"]


SMALL = {"eps": 32 / 255, "only": "controls", "effort": "quick", "rate": 0.02, "epochs": 20}


def test_an_onnx_file_comes_back_harder_with_the_same_inputs_and_outputs(shortcut_folder, tmp_path):
    splits = data.read(shortcut_folder, crop=CROP)
    train, test = splits.split("train"), splits.split("test")
    # It reads only its first map, the brightness, which is the shortcut.
    levels = np.array([train.images[train.labels == label].mean() for label in range(3)])
    kernels, head = np.random.default_rng(0).normal(0, 0.3, (8, 1, 3, 3)), np.zeros((8, 3))
    kernels[0], head[0] = 1 / 9, 80 * levels
    weights = {"k": kernels, "c": np.zeros(8), "w": head, "b": -40 * levels**2}
    nodes = "m=Conv(x, k, c) r=Relu(m) p=GlobalAveragePool(r) f=Flatten(p) y=Gemm(f, w, b)"
    shape = "n", 1, CROP, CROP
    file = onnx_toys.write(tmp_path / "m.onnx", nodes, weights, shape)
    content = file.read_bytes()
    result = harden(
        file, shortcut_folder, crop=CROP, out=tmp_path / "out", **SMALL | {"epochs": 80}
    )
    assert worst(result.after) < worst(result.before) / 2 and file.read_bytes() == content
    assert (tmp_path / "out/model.onnx").read_bytes() == result.model
    old, new = (onnx.load_from_string(each).graph for each in (content, result.model))
    assert (old.input, old.output) == (new.input, new.output)
    feed = {"x": test.images.transpose(0, 3, 1, 2)}
    answers = onnxruntime.InferenceSession(result.model).run(None, feed)[0].argmax(1)
    with np.load(tmp_path / "out/predictions.npz") as saved:
        np.testing.assert_array_equal(answers, saved["test_predictions"][1])


def test_a_model_or_a_module_in_memory_comes_back_as_a_trained_copy():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    weights, bias = map(torch.tensor, linear_toys.MODEL.variables)
    module[1].load_state_dict({"weight": weights.T, "bias": bias})
    small = SMALL | {"epochs": 1}
    hard = harden(module, linear_toys.DATA, **small).model
    assert type(hard) is type(module) and (module[1].weight == weights.T).all()
    assert not (hard[1].weight == weights.T).all()
    with pytest.raises(InputError, match="cannot be trained"):
        harden(linear_toys.scores, linear_toys.DATA, **small)


def brittle(kind, folder):
    """A linear model that reads a faint band, though the other shows the class clearly."""
    rng, labels = np.random.default_rng(0), np.arange(256) % 2
    bands = 0.5 + np.outer(2 * labels - 1, [0.3, 0.01])[:, None, None]
    images = np.float32(bands + rng.normal(0, 0.005, (256, 6, 4, 2)))
    weights = np.outer(np.arange(48) >= 24, [-1, 1]).astype(np.float32)
    bias, chips = -0.5 * weights.sum(0), {"train": (images[64:], labels[64:])}
    chips["test"] = images[:64], labels[:64]
    if kind == "onnx":
        nodes, values = "f = Flatten(x) y = Gemm(f, w, b)", {"w": weights, "b": bias}
        return onnx_toys.write(folder / "m.onnx", nodes, values, ("n", 2, 6, 4)), chips
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    module[1].load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    return module, chips


@pytest.mark.parametrize(
    ("kind", "defence", "rung"),
    [
        ("onnx", "per_image", "per_image"),
        ("onnx", "corruptions", "natural"),
        ("torch", "smoothing", "certified"),
    ],
)
def test_a_defence_halves_the_error_on_its_own_rung(kind, defence, rung, tmp_path):
    options = {"defence": defence, "only": rung, "eps": 0.03, "rate": 0.05, "epochs": 30}
    result = harden(*brittle(kind, tmp_path), **options)
    before, after = (
        next(iter(model["rungs"][rung].values()))["accuracy"]["value"]
        for model in result.summary["models"]
    )
    assert 1 - after < (1 - before) / 2 and not result.summary["warnings"], (before, after)


@pytest.fixture(scope="module")
def two_bands(tmp_path_factory):
    """A model trained on chips of 40 × 64 px, whose class shows only in the second band."""
    folder, rng = tmp_path_factory.mktemp("bands"), np.random.default_rng(0)
    for split, count in {"train": 96, "test": 24}.items():
        for number in range(count):
            label, chip = number % 2, rng.integers(40, 80, (40, 64, 2), np.uint8)
            chip[:, 32 * label : 32 * label + 32, 1] += 20
            (home := folder / "chips" / split / "ab"[label]).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(home / f"{number}.tif", chip, planarconfig="contig")
    training = "--model", "toys:Flat", "--crop", 40, 64, "--epochs", 30
    main(overriding("train", "--data", folder / "chips", *training, "--out", folder / "model"))
    return folder


def test_two_band_oblong_chips_go_through_train_audit_and_harden(two_bands, tmp_path):
    model = models.load(two_bands / "model", allow=["toys:Flat"])
    more = {"only": ["controls", "query", "white_box", "per_image"], "queries": 1000, "epochs": 2}
    result = harden(model, two_bands / "chips", out=tmp_path, **SMALL | more | {"rate": 1e-3})
    (before,) = result.before.summary["models"]
    assert before["clean"]["value"] > 0.9 and list(before["rungs"]) == more["only"]
    shapes = {perturbations.load(file).delta.shape for file in tmp_path.glob("perturbations/*")}
    assert shapes == {(40, 64, 2)}
    images = data.read(two_bands / "chips", crop=(40, 64)).split("test").images
    again = harden(tmp_path, two_bands / "chips", allow="toys:Flat", **SMALL | {"epochs": 1})
    with pytest.raises(InputError, match="would be replaced"):
        again.save(tmp_path)
    saved = models.load(tmp_path, allow=["toys:Flat"])
    np.testing.assert_allclose(saved(images).logits, result.model(images).logits, atol=1e-5)
    assert not np.allclose(saved(images).logits, model(images).logits, atol=1e-3)


@pytest.mark.export
def test_two_band_oblong_chips_go_through_export(fbua, two_bands, tmp_path):
    pytest.importorskip("jax2onnx")
    file = tmp_path / "m.onnx"
    assert (
        fbua("export", "--model", two_bands / "model", "--allow", "toys:Flat", "--out", file)[0]
        == 0
    )
    both = [two_bands / "model", file]
    result = audit(both, two_bands / "chips", allow="toys:Flat", only="per_image", eps=2 / 255)
    assert {each["accuracy"]["value"] for each in result.summary["differences"]} == {0}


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
