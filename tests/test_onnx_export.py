"""Our own models as ONNX files."""

import os
import sys

import jax
import numpy as np
import pytest
from onnx_toys import logits_and_gradient, opened
from scipy.special import expit

from fbua_jax import InputError, Model, models
from fbua_jax.models.classifiers import CLASSIFIERS
from fbua_jax.models.external.onnx import description
from fbua_jax.models.external.onnx.session import start_runtime
from fbua_jax.models.external.onnx_export import to_onnx
from fbua_jax.settings import Preprocessing

pytestmark = pytest.mark.optimised

PIXELS = Preprocessing(resize=(40, 64), channels=2, mean=0.2, std=0.3)
# All eight take two minutes.
NAMES = CLASSIFIERS if os.environ.get("EXPORT_ALL") else ["shufflenet_v2"]
ENLARGED = {"toys:Tiny": (60, 80), "alexnet": (64, 72)}


def random_model(name):
    return randomised(models.build(name, 3, ENLARGED.get(name, PIXELS.size), PIXELS))


def randomised(network):
    """With no zero gain to hide a layer, and no time spent on compiling `init`."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key == "kernel":
            return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5
        return np.float32((path[-1].key in ("scale", "var")) + rng.uniform(-0.1, 0.1, leaf.shape))

    return network.bind(jax.tree.map_with_path(draw, network.shapes()), tuple("abc"))


@pytest.mark.export
@pytest.mark.parametrize("name", ["toys:Tiny", *NAMES])
def test_our_export_has_our_gradients_and_describes_its_input(name, tmp_path):
    pytest.importorskip("jax2onnx")
    model, rng = random_model(name), np.random.default_rng(1)
    (file := tmp_path / "m.onnx").write_bytes(to_onnx(model))
    assert description(file) == {
        "classes": ("a", "b", "c"),
        "preprocessing": Preprocessing(resize=(40, 64), channels=2),
    }
    images, cotangent = rng.random((3, 40, 64, 2), np.float32), rng.normal(size=(3, 3))
    external = opened(file, images)
    assert external.model, external.no_gradient
    logits, gradient = logits_and_gradient(model, images, cotangent)
    got = logits_and_gradient(external.model, images, cotangent)
    np.testing.assert_allclose(external.predict(images), logits, atol=1e-4 * abs(logits).max())
    np.testing.assert_allclose(got[0], logits, atol=1e-4 * abs(logits).max())
    assert np.linalg.norm(got[1] - gradient) < 0.01 * np.linalg.norm(gradient)
    # The same weights are trained: not the running statistics, nor the matrices that enlarge.
    counts = [
        sum(map(np.size, jax.tree.leaves(x.variables["params"]))) for x in (external.model, model)
    ]
    assert counts[0] == counts[1]


@pytest.mark.export
@pytest.mark.parametrize("name", ["resnet_fpn", "yolov3" if len(NAMES) > 1 else "toys:Spotter"])
def test_an_exported_detector_gives_its_boxes_as_yolov5_does(name, fbua, tmp_path):
    pytest.importorskip("jax2onnx")
    options = {} if ":" in name else {"width": 1 / 16}
    model = randomised(models.build(name, 3, 64, tuned=False, **options))
    models.save(model, tmp_path / "model")
    file = tmp_path / "m.onnx"
    assert fbua("export", "--model", tmp_path / "model", "--allow", name, "--out", file)[0] == 0
    assert description(file) == {"classes": ("a", "b", "c"), "preprocessing": Preprocessing(64)}
    images = np.random.default_rng(1).random((3, 1, 64, 64), np.float32)
    (rows,) = start_runtime(file.read_bytes()).run(["boxes"], {"images": images})
    ours = jax.jit(Model.__call__)(model, images.transpose(0, 2, 3, 1))
    corners = np.c_[rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2]
    np.testing.assert_allclose(corners, ours.boxes, atol=1e-2)
    np.testing.assert_allclose(rows[..., 4:], expit(ours.logits), atol=1e-5)


def test_an_export_that_cannot_run_names_the_versions_that_can(monkeypatch):
    model = random_model("toys:Tiny")
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(InputError, match=r"jax 0\.11.*install.sh export"):
        to_onnx(model)
    monkeypatch.setitem(sys.modules, "jax2onnx", sys)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(InputError, match=r"jax 0\.11.*install.sh export"):
        to_onnx(model)
