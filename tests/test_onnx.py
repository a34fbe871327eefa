"""Opening ONNX files: how they are fed and read, their gradients, and hardening them."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from onnx_toys import cosine, logits_and_gradient, opened, write
from scipy.special import log_softmax
from toys import CROP

from fbua_jax import InputError, models, train
from fbua_jax.core import devices
from fbua_jax.core.resizing import resize
from fbua_jax.models.external.onnx import description, operators
from fbua_jax.settings import Hardening, Preprocessing, Recipe

rng = np.random.default_rng(0)
IMAGES = rng.random((7, 6, 8, 1), np.float32)
W, B, COTANGENT = rng.normal(size=(48, 3)) / 4, rng.normal(size=3), rng.normal(size=(7, 3))
LOGITS, GRADIENT = IMAGES.reshape(7, -1) @ W + B, (COTANGENT @ W.T).reshape(IMAGES.shape)
SIDE_FILE = {"save_as_external_data": True, "location": "side.data", "size_threshold": 0}


def linear(
    folder,
    w=W,
    b=B,
    shape=("n", 1, 6, 8),
    first="u = Identity(x)",
    last="y = Identity(z)",
    more=None,
    **options,
):
    text = f"{first} flat = Flatten(u) z = Gemm(flat, w, b) {last}"
    return write(folder / "é m.onnx", text, {"w": w, "b": b, **(more or {})}, shape, **options)


@pytest.mark.parametrize(
    "form",
    [
        {"shape": (1, 6, 8, 1)},
        {"shape": (4, 1, 6, 8), "last": "y = Softmax(z)"},
        {"shape": ("n", "c", "h", "w"), "w": np.tile(W, (3, 1)) / 3},
        {"shape": ("n", 6, 8, 3), "w": W.repeat(3, 0) / 3},
        {"last": "y = Sigmoid(z)", **SIDE_FILE},
        {"kind": "float16"},
        {"kind": "uint8", "first": "u = Cast<to=1>(x)", "w": W / 255},
        {"last": "s = Squeeze(z) y = Softmax<axis=1>(s)"},  # fails on one image
        {"first": "u = Reshape(x, one)", "more": {"one": [1, 48]}},  # fails on several
    ],
)
def test_every_form_gives_the_same_scores_and_gradients(form, tmp_path):
    external = opened(linear(tmp_path, **form), IMAGES)
    centred = COTANGENT - COTANGENT.mean(1, keepdims=True)  # blind to a softmax's shift
    logits, gradient = logits_and_gradient(external.model, IMAGES, centred)
    atol = 1e-2 if "kind" in form else 1e-5
    for got in logits, external.predict(IMAGES), external.predict(IMAGES[:1]):
        np.testing.assert_allclose(
            log_softmax(got, 1), log_softmax(LOGITS, 1)[: len(got)], atol=atol
        )
    np.testing.assert_allclose(gradient.reshape(7, -1), centred @ W.T, atol=atol)
    assert not external.random


def test_threads_share_one_session(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(opened(linear(tmp_path), IMAGES).predict, IMAGES[:, None])
    np.testing.assert_allclose(np.concatenate(list(parts)), LOGITS, atol=1e-5)


def test_one_saturated_sigmoid_is_two_classes_with_a_gradient(tmp_path):
    external = opened(linear(tmp_path, W[:, :1], [40.0], last="y = Sigmoid(z)"), IMAGES, "ab")
    _, gradient = logits_and_gradient(external.model, IMAGES, np.tile([0, 1], (7, 1)))
    assert (external.predict(IMAGES).argmax(1) == 1).all()
    np.testing.assert_allclose(gradient[0].ravel(), W[:, 0], atol=1e-6)


def test_another_size_is_refused_until_the_feeding_says_how(tmp_path):
    w = rng.normal(size=(2 * 10 * 12, 3))
    file, images = (
        linear(tmp_path, w, shape=("n", 10, 12, 2)),
        np.concatenate([IMAGES, IMAGES**2], 3),
    )
    with pytest.raises(InputError, match=r"--crop 10 12.*--resize 10 12.*--size 10 12"):
        opened(file, images)
    with pytest.raises(InputError, match="2 channels, but the data's have 1"):
        opened(file, IMAGES, size=(10, 12))
    external = opened(file, images, size=(10, 12), mean=(0.2, 0.4), std=(0.5,))
    expected = ((np.asarray(resize(images, (10, 12))) - [0.2, 0.4]) / 0.5).reshape(7, -1) @ w + B
    np.testing.assert_allclose(external.predict(images), expected, atol=1e-4)
    assert external.model, external.no_gradient


def test_new_weights_in_a_side_file_are_noticed_and_a_lost_one_is_named(tmp_path):
    def fingerprint(w, **feeding):
        (tmp_path / "side.data").unlink(missing_ok=True)
        return opened(linear(tmp_path, w, **SIDE_FILE), IMAGES, **feeding).fingerprint

    assert fingerprint(W, mean=(0.5,)) != fingerprint(W) == fingerprint(W) != fingerprint(1.01 * W)
    (tmp_path / "side.data").unlink()
    with pytest.raises(InputError, match=r"side\.data"):
        opened(tmp_path / "é m.onnx", IMAGES)


def test_what_is_no_classifier_is_named(tmp_path):
    detector = write(tmp_path / "d.onnx", "y = Reshape(x, s)", {"s": [1, 5, 20]}, (1, 1, 10, 10))
    with pytest.raises(InputError, match="detector"):
        opened(detector, IMAGES)
    with pytest.raises(InputError, match="3 scores, but the data has 4"):
        opened(linear(tmp_path), IMAGES, "abcd")
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    with pytest.raises(InputError, match="PyTorch"):
        opened(tmp_path / "m.pt", IMAGES)
    assert description(tmp_path / "m.pt") == {}


def test_operators_that_we_lack_are_named_and_the_file_still_predicts(tmp_path):
    external = opened(linear(tmp_path, last="s = Asinh(z) y = Sinh(s)"), IMAGES)
    assert external.model is external.with_variables is None
    assert "operators Asinh, Sinh" in external.no_gradient
    np.testing.assert_allclose(external.predict(IMAGES), LOGITS, atol=1e-5)


def test_a_graph_that_we_misread_gives_no_gradient(tmp_path, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Tanh", operators.OPERATORS["Sin"])
    external = opened(linear(tmp_path, first="u = Tanh(x)"), IMAGES)
    assert external.model is None and "differ from onnxruntime's" in external.no_gradient


@pytest.mark.parametrize("rounding", ["r = Round(m)", "i = Cast<to=6>(m) r = Cast<to=1>(i)"])
def test_gradients_pass_straight_through_rounding(rounding, tmp_path):
    first = f"m = Mul(x, k) {rounding} u = Div(r, k)"
    external = opened(linear(tmp_path, first=first, more={"k": 7.0}), IMAGES)
    logits, gradient = logits_and_gradient(external.model, IMAGES, COTANGENT)
    np.testing.assert_allclose(logits, external.predict(IMAGES), atol=1e-5)
    np.testing.assert_allclose(gradient, GRADIENT, atol=1e-5)
    assert "straight through" in external.notes[0]


@pytest.mark.parametrize(
    ("first", "deviation"),
    [
        ("r = RandomNormalLike<mean=1.0, scale=0.5>(x) u = Mul(x, r)", 0.5),
        ("r = RandomUniform<shape=[6, 8], high=2.0>() u = Mul(x, r)", 3**-0.5),
        ("u = Dropout(x, half, yes)", 1),
        ("s = Shape(x) p = Expand(half, s) r = Bernoulli(p) m = Mul(x, r) u = Div(m, half)", 1),
    ],
)
def test_a_random_file_draws_afresh_and_averages_eight_gradients(
    first, deviation, tmp_path, monkeypatch
):
    # Optimising the generator's code would take most of the time.
    monkeypatch.setitem(devices._CPU_OPTIONS, "xla_backend_optimization_level", 0)
    external = opened(linear(tmp_path, first=first, more={"half": 0.5, "yes": True}), IMAGES)
    assert external.random and not np.allclose(external.predict(IMAGES), external.predict(IMAGES))
    gains = logits_and_gradient(external.model, IMAGES, COTANGENT)[1] / GRADIENT
    assert gains.mean() == pytest.approx(1, abs=0.07)
    assert gains.std(0, ddof=1).mean() == pytest.approx(deviation / 8**0.5, rel=0.2)


CHIPS = toys.chips(32)
SAMPLE = CHIPS.cropped(CROP).images[::12]
# The two convolutions share a bias, and the normalisation a vector, as exporters have them.
NETWORK = """
    centred = Sub(x, mean) scaled = Mul(centred, gain)
    a = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(scaled, k1, zeros) b = Relu(a)
    alias = Identity(zeros) c = Conv<pads=[1, 1, 1, 1], group=8>(b, k2, alias)
    d = BatchNormalization(c, ones, zeros, zeros, ones) e = Add(d, b) f = Sigmoid(e) g = Mul(e, f)
    h = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(g) i = Flatten(h)
    y = Gemm<transB=1>(i, w, bias)
"""
ARRAYS = {
    "mean": np.full((1, 1, CROP, CROP), 0.2),
    "gain": np.full((1, 1, CROP, CROP), 3.0),
    "k1": rng.normal(size=(8, 1, 3, 3)) / 3,
    "k2": rng.normal(size=(8, 1, 3, 3)) / 3,
    "zeros": np.zeros(8),
    "ones": np.ones(8),
    "w": rng.normal(size=(3, CROP**2 // 2)) / CROP,
    "bias": np.zeros(3),
}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_an_int8_file_has_nearly_the_gradient_of_its_float_original(form, tmp_path):
    from onnxruntime import quantization

    text, arrays = NETWORK.replace("alias)", "shift)"), {**ARRAYS, "shift": np.linspace(-1, 1, 8)}
    file = write(tmp_path / "m.onnx", text, arrays, ("n", 1, CROP, CROP))
    small = tmp_path / "q.onnx"

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": SAMPLE.transpose(0, 3, 1, 2)}])

        def get_next(self):
            return next(self.batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(file, small, weight_type=quantization.QuantType.QUInt8)
    else:
        types = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(file, small, Calibration(), kind, per_channel=True, **types)
    external, cotangent = opened(small, SAMPLE), np.ones((len(SAMPLE), 3))
    assert external.model, external.no_gradient
    logits, gradient = logits_and_gradient(external.model, SAMPLE, cotangent)
    scores = external.predict(SAMPLE)
    np.testing.assert_allclose(logits, scores, atol=0.02 * np.ptp(scores))
    np.testing.assert_array_equal(scores[:1], external.predict(SAMPLE[:1]))
    assert (
        cosine(gradient, logits_and_gradient(opened(file, SAMPLE).model, SAMPLE, cotangent)[1])
        > 0.9
    )
    assert external.with_variables is None and "straight through" in external.notes[0]


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_trained_weights_go_back_into_a_file_of_the_same_form(kind, tmp_path):
    file = write(tmp_path / "m.onnx", NETWORK, ARRAYS, (1, 1, CROP, CROP), kind, **SIDE_FILE)
    before = opened(file, SAMPLE, CHIPS.classes)
    scores, test = before.predict(SAMPLE), toys.chips(20, seed=5).cropped(CROP)
    if kind == "float":
        recipe, hardening = Recipe(epochs=12, rate=0.01, shift=1), Hardening("pgd", 0.01)
        variables = train.train(before.model, CHIPS, recipe, hardening=hardening).variables
    else:
        variables = jax.tree.map(
            lambda x: np.asarray(x) + rng.normal(0, 0.05, x.shape), before.model.variables
        )
    after = before.with_variables(variables)
    content, files = after.export()
    assert files == {"model.onnx": content} and after.fingerprint != before.fingerprint
    np.testing.assert_array_equal(before.predict(SAMPLE), scores)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-6), after.model.variables, variables
    )

    old, new = onnx.load(file).graph, onnx.load_from_string(content).graph
    assert (old.input, old.output) == (new.input, new.output)
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in new.initializer}
    (norm,) = (node for node in new.node if node.op_type == "BatchNormalization")
    for name, original in zip(
        [*norm.input[3:], "mean", "gain"], ["zeros", "ones", "mean", "gain"], strict=True
    ):
        np.testing.assert_allclose(arrays[name], ARRAYS[original], 1e-3)
    assert not np.allclose(*(arrays[node.input[2]] for node in new.node if node.op_type == "Conv"))
    if kind == "float":
        session = onnxruntime.InferenceSession(content)
        labels = [
            session.run(None, {"x": x.transpose(2, 0, 1)[None]})[0].argmax() for x in test.images
        ]
        assert (
            np.mean(labels == test.labels)
            > 0.9
            > np.mean(before.predict(test.images).argmax(1) == test.labels)
        )


def test_a_channels_last_graph_with_a_function_and_a_branch(tmp_path):
    text = """
        <ir_version: 9, opset_import: ["": 17, "mine": 1]>
        keras (float[N, 6, 8, 1] x) => (float[N, 3] y) <int64 zero = {0}, int64[2] space = {2, 3}> {
            first = Transpose<perm=[0, 3, 1, 2]>(x)
            a = mine.Block(first, k)
            size = Size(x) big = Greater(size, zero)
            y = If(big) <
                then_branch = yes () => (float[N, 3] s) { s = ReduceSum<keepdims=0>(a, space) },
                else_branch = no () => (float[] t) { t = ReduceSum<keepdims=0>(first, space) }
            >
        }
        <domain: "mine", opset_import: ["": 17]>
        Block (x, k) => (y) { y = Conv(x, k) }
    """
    proto = onnx.parser.parse_model(text)
    kernel = np.float32(W.T.reshape(3, 1, 6, 8))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "k"))
    onnx.save(proto, tmp_path / "m.onnx")
    external = opened(tmp_path / "m.onnx", IMAGES)
    np.testing.assert_allclose(
        logits_and_gradient(external.model, IMAGES, COTANGENT)[1], GRADIENT, atol=1e-5
    )
    doubled = external.with_variables(jax.tree.map(lambda x: 2 * x, external.model.variables))
    np.testing.assert_allclose(doubled.predict(IMAGES), 2 * (LOGITS - B), atol=1e-5)


def test_the_description_of_release_0_2_1_is_read(tmp_path):
    file = linear(tmp_path)
    assert description(file) == {}
    proto = onnx.load(file)
    proto.metadata_props.add(
        key="fbua", value=json.dumps({"classes": ["a"], "crop": 16, "scale": 2})
    )
    onnx.save(proto, file)
    assert description(file) == {"classes": ("a",), "preprocessing": Preprocessing(16, 2)}


@pytest.mark.parametrize(("layer", "images"), [("Gemm(flat, w)", 16), ("Gemm(few, v)", 1)])
def test_a_file_with_many_weights_shares_them_among_more_images(layer, images, tmp_path):
    text = f"""
        flat = Flatten(x) c = Conv(x, k) mean = GlobalAveragePool(c) few = Flatten(mean) y = {layer}
    """
    arrays = {"w": W, "v": W[:4], "k": np.ones((4, 1, 1, 1))}
    model = opened(write(tmp_path / "m.onnx", text, arrays, ("n", 1, 6, 8)), IMAGES).model
    assert models.network_of(model).module.least_batch == images
