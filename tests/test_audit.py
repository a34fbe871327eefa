"""`fbua audit`, and the searches and ONNX files that it rests on."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from onnx import helper, numpy_helper
from scipy.special import log_softmax
from toys import CROP, overriding, results

from fbua_jax import InputError, Threat, data, perturbations
from fbua_jax.attacks import white_box
from fbua_jax.attacks.query import query_search
from fbua_jax.cli import main
from fbua_jax.core.resizing import resize
from fbua_jax.models.external.onnx_file import OnnxClassifier
from fbua_jax.studies.audit.ladder import _mask_target

CHIPS = toys.chips(40).cropped(CROP)
MEANS = np.stack([CHIPS.images[CHIPS.labels == i].mean(0) for i in range(3)]).reshape(3, -1)
WEIGHTS, BIAS = MEANS.T, -(MEANS**2).sum(1) / 2  # the nearest class mean


def write_onnx(file, weights=WEIGHTS, shape=("n", 1, CROP, CROP), softmax=False, **saving):
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["logits"]),
        helper.make_node("Softmax" if softmax else "Identity", ["logits"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, own)
        for name, own in (("x", shape), ("y", None))
    )
    arrays = [numpy_helper.from_array(np.float32(a), n) for a, n in ((weights, "w"), (BIAS, "b"))]
    graph = helper.make_graph(nodes, "linear", [x], [y], arrays)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, file, **saving)
    return file


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"shape": (1, CROP, CROP, 1)},
        {"shape": (4, 1, CROP, CROP), "softmax": True},
        {"shape": ("n", 1, "h", "w")},
        {"shape": (None, 3, CROP, CROP), "weights": np.tile(WEIGHTS, (3, 1)) / 3},
        {"shape": ("n", CROP, CROP, 3), "weights": WEIGHTS.repeat(3, 0) / 3},
        {"save_as_external_data": True, "location": "side.data", "size_threshold": 0},
    ],
)
def test_every_export_gives_the_same_scores(how, tmp_path):
    predict = OnnxClassifier(write_onnx(tmp_path / "é m.onnx", **how), CROP, 3)
    expected = CHIPS.images[:7].reshape(7, -1) @ WEIGHTS + BIAS
    np.testing.assert_allclose(
        log_softmax(predict(CHIPS.images[:7]), 1), log_softmax(expected, 1), atol=1e-4
    )


def test_another_size_with_a_mean_and_deviation(tmp_path):
    weights = np.random.default_rng(0).normal(size=(24 * 24, 3))
    file = write_onnx(tmp_path / "m.onnx", weights, ("n", 1, 24, 24))
    got = OnnxClassifier(file, CROP, 3, [0.2], [0.5])(CHIPS.images[:2])
    inputs = (np.asarray(resize(CHIPS.images[:2], 24)) - 0.2) / 0.5
    np.testing.assert_allclose(got, inputs.reshape(2, -1) @ weights + BIAS, atol=1e-4)


def test_new_weights_in_a_side_file_are_noticed_and_a_lost_one_is_named(tmp_path):
    def fingerprint(weights):
        (tmp_path / "side.data").unlink(missing_ok=True)
        saving = {"save_as_external_data": True, "location": "side.data", "size_threshold": 0}
        file = write_onnx(tmp_path / "m.onnx", weights, **saving)
        return OnnxClassifier(file, CROP, 3).fingerprint

    assert fingerprint(WEIGHTS) == fingerprint(WEIGHTS) != fingerprint(1.01 * WEIGHTS)
    (tmp_path / "side.data").unlink()
    with pytest.raises(InputError, match=r"side\.data"):
        OnnxClassifier(tmp_path / "m.onnx", CROP, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pytorch_export(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, CROP - 2)
    network, x = nn.Sequential(*layers).eval(), torch.tensor(CHIPS.images[:5]).permute(0, 3, 1, 2)
    torch.onnx.export(network, x[:1], tmp_path / "m.onnx", dynamo=False)
    got = OnnxClassifier(tmp_path / "m.onnx", CROP, 3)(CHIPS.images[:5])
    np.testing.assert_allclose(got, network(x).detach().flatten(1), atol=1e-5)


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
    best = max(fooled(np.array(corner) @ quarters) for corner in product((-eps, eps), repeat=4))
    asked.clear()
    delta, used, sloped = query_search(predict, images, labels, Threat(eps), 20_000)
    assert used == sum(asked) <= 20_000 and abs(delta).max() <= np.float32(eps)
    assert sloped and fooled(delta) > 0.7 * best
    assert not query_search(lambda x: np.ones((len(x), 2)), images, labels, Threat(eps), 1000)[2]
    chips = data.Chips(images, labels, tuple(map(str, range(400))), ("a", "b"))
    assert fooled(white_box.strongest(toys.linear(weights), chips, Threat(eps)).delta) > 0.9 * best


@pytest.fixture
def auditing(chips_folder, tmp_path):
    model = write_onnx(tmp_path / "<b>x.onnx")
    return ["audit", "--model", model, "--data", chips_folder, "--crop", CROP, "--out", tmp_path]


def test_an_audit_agrees_with_a_direct_onnxruntime_loop(fbua, auditing, chips_folder, tmp_path):
    np.savez(tmp_path / "mine.npz", delta=np.full((CROP, CROP, 1), 0.05, np.float32))
    rungs = "--only", "controls", "query", "white_box", "--queries", 3000
    status, shown, _ = fbua(*auditing, *rungs, "--perturbation", tmp_path / "mine.npz")
    assert status == 0 and "not tested (no gradients)" in shown
    session, test = onnxruntime.InferenceSession(auditing[2]), data.read(chips_folder, crop=CROP)
    test = test.split("test")

    def right(delta):
        x = np.clip(test.images + delta, 0, 1).transpose(0, 3, 1, 2).astype(np.float32)
        return session.run(None, {"x": x})[0].argmax(1) == test.labels

    found = perturbations.load(next(tmp_path.glob("perturbations/query*"))).delta
    for attack, delta in {"query": found, "offset_up": 16 / 255, "mine": 0.05}.items():
        (row,) = results(tmp_path, attack=attack, metric="fooling", condition="")
        assert float(row["value"]) == pytest.approx(np.mean(~right(delta)[right(0)]), abs=1e-6)
    assert "<b>x" not in (tmp_path / "report.html").read_text("utf-8")


def test_fail_above_sets_the_exit_status(fbua, auditing):
    for limit, status in (0.1, 1), (1, 0):
        assert (
            fbua(*auditing, "--only", "controls", "--eps", "32/255", "--fail-above", limit)[0]
            == status
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fail-above", 30], "fraction"),
        (["--only", "white_box", "--fail-above", 0.5], "Widen --only"),
        (["--queries", 5], "1000"),
        (["--classes", *toys.CLASSES[:2]], "3 scores"),
        (["--classes", *toys.CLASSES[1:], toys.CLASSES[0]], "class order"),
        (["--model", __file__], "as an ONNX model"),
    ],
)
def test_a_mistake_gets_a_message(fbua, auditing, arguments, message):
    status, _, errors = fbua(*overriding(*auditing, *arguments))
    assert status == 2 and message in errors.splitlines()[-1]


def test_a_saved_model_is_audited_with_gradients(fbua, chips_folder, tmp_path):
    training = "--data", chips_folder, "--model", "toys:Flat", "--crop", CROP
    main(overriding("train", *training, "--out", tmp_path / "model"))
    how = "--model", tmp_path / "model", "--allow", "toys:Flat", "--data", chips_folder
    status, _, _ = fbua(
        "audit", *how, "--only", "controls", "white_box", "--per-image", "--out", tmp_path
    )
    rates = {
        r["attack"]: float(r["value"]) for r in results(tmp_path, metric="fooling", condition="")
    }
    assert status == 0 and rates["pgd"] >= rates["white_box"] >= rates["offset_up"]
    assert rates["white_box"] > rates["uniform"] + 0.2


def test_masking_leaves_nothing_of_the_centre():
    images = np.zeros((1, 88, 88, 1), np.float32)
    images[:, 18:70, 18:70] = 1
    assert not _mask_target(images, np.arange(1)).any()


def test_a_model_with_no_gradient_is_not_called_robust(fbua, chips_folder, tmp_path):
    model, how = "toys:Stepped", ("--data", chips_folder, "--out")
    main(overriding("train", "--model", model, "--crop", CROP, *how, tmp_path / "m"))
    rung = "--only", "per_image", "--allow", model
    shown = fbua("audit", "--model", tmp_path / "m", *rung, *how, tmp_path)[1]
    assert "pgd failed" in shown and results(tmp_path, attack="pgd", condition="never moved")
