import json
import zlib
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from toys import CROP, random_batch

from fbua_jax import InputError, Mode, models
from fbua_jax.models.layers import TRANSFORMED, BatchNorm, Conv, leaky_relu, max_pool, relu, relu6
from fbua_jax.settings import Preprocessing

KEY = jax.random.key(0)
TABLE_3 = {
    "alexnet": 58_299_082,
    "vgg11": 128_814_154,
    "resnet50": 23_522_250,
    "densenet121": 6_957_706,
    "mobilenet_v2": 2_236_106,
    "aconvnet": 303_498,
    "shufflenet_v2": 1_263_422,
    "squeezenet": 726_474,
}
# Checksums of the names and shapes under which released versions saved their weights.
RELEASED = {
    "alexnet": 0x61441094,
    "vgg11": 0x01090A9D,
    "resnet50": 0x54AF183D,
    "densenet121": 0xF8B25236,
    "mobilenet_v2": 0x45E6D01A,
    "aconvnet": 0x009A8B1A,
    "shufflenet_v2": 0x153C0C80,
    "squeezenet": 0x729C36D4,
    "yolov3": 0x300F53A6,
}


@pytest.fixture
def tiny():
    model = models.create(
        "toys:Tiny", KEY, 3, CROP, preprocessing=Preprocessing(CROP, None, 0.2, 0.5)
    )
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: x + rng.random(x.shape, np.float32) / 4, model.variables)
    return model.apply.bind(variables, ("a", "b", "c"))


@pytest.mark.parametrize("name", TABLE_3)
def test_parameter_counts_equal_the_papers(name):
    shapes = models.build(name, 10, 88 if name == "aconvnet" else 224).shapes()
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == TABLE_3[name]


@pytest.mark.parametrize("name", RELEASED)
def test_weights_keep_their_released_names(name):
    leaves = jax.tree.leaves_with_path(models.build(name, 10, 96).shapes())
    layout = [([part.key for part in path], leaf.shape) for path, leaf in leaves]
    assert zlib.crc32(str(layout).encode()) == RELEASED[name]


@pytest.mark.parametrize("name", TABLE_3)
def test_last_map_is_at_least_3_by_3_at_88_px(name):
    network = models.build(name, 10, 88)
    assert jax.eval_shape(network, network.shapes(), network.blank()).features[-1].shape[1] >= 3


@pytest.mark.parametrize(
    ("name", "size"),
    [*[(name, 88) for name in TABLE_3], ("vgg11", 224), ("alexnet", 224), ("yolov3", 64)],
)
def test_frozen_tuned_model_equals_pytorch_on_shared_weights(name, size, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import jax_side
    import torch_side
    from torch_twins import load_weights, twin

    model, images = jax_side.random_model(name, size), random_batch(2, size).images
    peer = load_weights(twin(name, size), size, jax_side.weights_in_order(model))
    expected = torch_side.logits(peer, images)
    logits = jax.jit(lambda m, x: m(x).logits)(models.freeze(model), images)
    np.testing.assert_allclose(logits, expected, atol=2e-5 * np.abs(expected).max())


def test_batch_norm_uses_only_the_real_rows():
    x = np.random.default_rng(0).normal(1, 2, (5, 3, 3, 4)).astype(np.float32)
    variables = BatchNorm().init(KEY, x, Mode())
    mode = Mode(train=True, weights=np.float32([1, 1, 1, 0, 0]))
    y, new = BatchNorm().apply(variables, x, mode, mutable=["batch_stats"])
    mean, variance = x[:3].mean((0, 1, 2)), x[:3].var((0, 1, 2))
    np.testing.assert_allclose(y, (x - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    np.testing.assert_allclose(new["batch_stats"]["var"], 0.9 + 0.1 * variance, rtol=1e-5)


def test_freezing_keeps_outputs_and_drops_the_norms(tiny):
    images, frozen = random_batch(3).images, models.freeze(models.freeze(tiny))
    np.testing.assert_allclose(frozen(images).logits, tiny(images).logits, rtol=1e-4)
    assert not jax.tree.leaves(frozen.variables["batch_stats"])


@pytest.mark.parametrize("images", [1, 16])
def test_kernels_transformed_by_freezing_give_the_plain_gradients(images):
    model = models.create("toys:Wide", KEY, 3, CROP)
    plain = models.build("toys:Wide", 3, CROP, tuned=False).bind(model.variables, ())
    frozen, x = models.freeze(model), random_batch(images).images
    assert jax.tree.leaves(frozen.variables[TRANSFORMED])

    @jax.jit
    def pull(model):
        loss, (dx, dm) = jax.value_and_grad(lambda x, m: (m(x).logits ** 2).sum(), (0, 1))(x, model)
        return loss, dx, *jax.tree.leaves(dm.variables["params"])

    for ours, expected in zip(pull(frozen), pull(models.freeze(plain)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("activation", "reference"),
    [(relu, nn.relu), (relu6, nn.relu6), (leaky_relu, lambda x: nn.leaky_relu(x, 0.1))],
)
def test_pooling_first_changes_neither_output_nor_features(activation, reference):
    x = np.float32(np.random.default_rng(0).normal(-2, 5, (2, 9, 9, 1)))
    layer = Conv(1, norm=False, activation=activation, pool=max_pool)
    identity = {"params": {"kernel": np.ones((1, 1, 1, 1), np.float32), "bias": np.zeros(1)}}

    def ours(x):
        return layer.apply(identity, x, mode := Mode()), *mode.features

    def expected(x):
        return nn.max_pool(reference(x), (3, 3), (2, 2)), reference(x)

    def with_gradient(function):
        return function(x), jax.grad(lambda x: sum(y.sum() for y in function(x)))(x)

    jax.tree.map(np.testing.assert_allclose, with_gradient(ours), with_gradient(expected))


def test_plain_layers_allow_forward_mode_and_agree(tiny):
    plain = models.build("toys:Tiny", 3, CROP, tiny.apply.preprocessing, tuned=False)
    images = random_batch(1).images
    forward = jax.jit(jax.jacfwd(lambda x: plain(tiny.variables, x).logits))(images)
    reverse = jax.jit(jax.jacrev(lambda x: tiny(x).logits))(images)
    np.testing.assert_allclose(forward, reverse, atol=1e-5)


def test_wrong_sizes_are_refused(tiny):
    with pytest.raises(InputError, match="16, 16, 1"):
        tiny(np.zeros((1, 20, 20, 1), np.float32))
    with pytest.raises(InputError, match="64 to 1024 px a side; got 40 × 64"):
        models.create("alexnet", KEY, size=(40, 64))


def test_saved_model_comes_back_whole(tiny, tmp_path):
    folder = tmp_path / "mon modèle"
    models.save(tiny, folder)
    loaded = models.load(folder, frozen=False, allow=["toys:Tiny"])
    assert (loaded.apply, loaded.classes) == (tiny.apply, tiny.classes)
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, tiny.variables)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade"),
        ({"classes": ["a", "b"]}, "another architecture"),
        ({"architecture": "os:abort"}, "--allow os:abort"),
        ({"preprocessing": 3}, "damaged"),
    ],
)
def test_a_model_that_cannot_be_trusted_is_refused(tiny, tmp_path, change, message):
    models.save(tiny, tmp_path)
    card = tmp_path / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(InputError, match=message):
        models.load(tmp_path, allow=["toys:Tiny"])
