"""bfloat16 serves searches and training, and never a reported figure."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fbua_jax
from fbua_jax import Batch, InputError, evaluate, models
from fbua_jax.attacks.gradient import loss_gradient
from fbua_jax.core import devices
from fbua_jax.models import ops

RNG = np.random.default_rng(0)
IMAGES = RNG.random((4, 32, 32, 1), np.float32)


def cosine(a, b):
    a, b = (np.asarray(x, float).ravel() for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("size", "stride", "groups"), [(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 2, 64)], ids=str
)
def test_each_form_takes_bfloat16_and_sums_in_float32(size, stride, groups):
    x = jnp.bfloat16(RNG.standard_normal((4, 24, 24, 64)))
    kernel = jnp.float32(RNG.standard_normal((size, size, 64 // groups, 64)))
    assert bool(ops.winograd_tile(x, kernel, stride, 1)) == ((size, stride) == (3, 1))

    def ours(x, kernel):
        form = ops.convolve_depthwise if groups > 1 else ops.convolve
        return form(x, kernel, stride, size // 2)

    def plain(x, kernel):
        sides, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            jnp.float32(x), kernel, (stride,) * 2, sides, None, None, layout, groups
        )

    def with_gradients(form):
        sums, pull_back = jax.vjp(form, x, kernel)
        return sums, *pull_back(plain(x, kernel))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(form) for form in (ours, plain))
    assert [each.dtype for each in found] == [jnp.float32, jnp.bfloat16, jnp.float32]
    assert min(map(cosine, found, expected, strict=True)) > 0.9995


@pytest.mark.parametrize("name", models.BUILT_IN)
@pytest.mark.parametrize("tuned", [True, False])
def test_every_architecture_narrows_its_layers_but_not_its_answers(name, tuned):
    network = replace(models.build(name, 3, 96, tuned=tuned), precision="bfloat16")
    traced = jax.make_jaxpr(network)(network.shapes(), network.blank())
    assert {each.dtype for each in traced.out_avals} == {np.dtype("float32")}
    has_only_large_kernels = tuned and name == "aconvnet"
    assert ("bf16" in str(traced)) != has_only_large_kernels


@pytest.mark.parametrize(("has_it", "usual"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_uses_bfloat16_only_if_it_has_the_instructions(monkeypatch, has_it, usual):
    assert "AVX512BF16" in devices.__cpu_features__  # NumPy still has it under that name
    monkeypatch.setitem(devices.__cpu_features__, "AVX512BF16", has_it)
    monkeypatch.setattr(devices, "on_cpu", lambda: True)
    chosen = map(devices.chosen_precision, (None, "float32", "bfloat16"))
    assert list(chosen) == [usual, "float32", "bfloat16"]


@pytest.mark.parametrize(("name", "tuned"), [("squeezenet", True), ("aconvnet", False)])
def test_a_search_gets_nearly_the_same_gradient_and_a_figure_the_very_same_scores(name, tuned):
    model = models.create(name, jax.random.key(0), 3, 32, tuned=tuned)
    exact, narrow = models.freeze(model), models.freeze(model, "bfloat16")
    batch = Batch(IMAGES, np.arange(4) % 3)
    gradients = [jax.jit(loss_gradient)(each, batch, IMAGES) for each in (exact, narrow)]
    assert 0.95 < cosine(*gradients) < 1 - 1e-7
    np.testing.assert_array_equal(*[evaluate.predictor(each)(IMAGES) for each in (exact, narrow)])


@pytest.mark.parametrize("tuned", [True, False])
def test_the_first_layer_tells_bright_grey_levels_apart(tuned):
    model = models.create("aconvnet", jax.random.key(0), 3, 32, tuned=tuned)
    model = models.freeze(model, "bfloat16")
    bright = np.full_like(IMAGES, 0.75)
    assert (jnp.bfloat16(bright + 1e-3) == jnp.bfloat16(bright)).all()
    assert (model(bright + 1e-3).features[0] != model(bright).features[0]).any()


def test_precision_is_in_the_record_and_the_keys(fbua, chips_folder, tmp_path):
    model, store = tmp_path / "model", tmp_path / "store"
    arguments = "--model", "toys:Tiny", "--data", chips_folder, "--crop", 16, "--epochs", 6
    assert fbua("train", *arguments, "--precision", "bfloat16", "--out", model)[0] == 0
    assert json.loads((model / "model.json").read_text())["training"]["precision"] == "bfloat16"
    options = {"only": "clean", "attack": "fgsm", "store": store, "allow": "toys:Tiny"}
    cleans = []
    for count, precision in enumerate(["float32", "bfloat16"], 1):
        result = fbua_jax.audit(model, chips_folder, precision=precision, **options)
        assert result.summary["precision"] == precision
        notes = " ".join(result.results.report.notes)
        assert ("except on ONNX files" in notes) == (precision == "bfloat16")
        assert len(list(store.glob("score/*/job.json"))) == count
        cleans.append(result.summary["models"][0]["clean"]["value"])
    assert cleans[0] == cleans[1] > 0.9
    with pytest.raises(InputError, match="precision"):
        fbua_jax.audit(model, chips_folder, precision="float16", **options)
