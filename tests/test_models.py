import zlib
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from toys import CROP, random_batch

from fbua_jax import InputError, Mode, models
from fbua_jax.core.plugins import fingerprint
from fbua_jax.models.layers import TRANSFORMED, BatchNorm, Conv, leaky_relu, max_pool, relu, relu6
from fbua_jax.settings import Preprocessing
from fbua_jax.train.steps import gradients

pytestmark = pytest.mark.optimised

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


def test_aconvnet_in_micro_batches_has_the_gradient_of_the_whole_batch():
    model, batch = models.create("aconvnet", KEY, 3, 88), random_batch(7, 88)
    batch = replace(batch, mask=np.arange(7) != 2)
    network = replace(model.apply, tuned=True)
    assert network.trains_in_parts
    ours, whole = (
        jax.jit(partial(gradients, each, 0.1))(model.variables, KEY, batch)[:2]
        for each in (network, replace(network, tuned=False))
    )
    for found, expected in zip(*map(jax.tree.leaves, (ours, whole)), strict=True):
        assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_densenet_keeps_the_statistics_of_what_each_norm_is_given():
    model = models.create("densenet121", KEY, 3, 32, tuned=False)
    images, given = random_batch(4, 32).images, {}

    def note(call, arguments, keywords, context):
        if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
            given[context.module.path] = arguments[0]
        return call(*arguments, **keywords)

    @jax.jit
    def run(variables):
        with nn.intercept_methods(note):
            return model.apply.train(variables, images, keys=KEY[None])[1]["batch_stats"], given

    kept, inputs = jax.device_get(run(model.variables))
    assert len(inputs) == 120
    for path, x in inputs.items():
        new = reduce(getitem, path, kept)
        np.testing.assert_allclose(new["mean"], 0.1 * x.mean((0, 1, 2)), atol=1e-5)
        np.testing.assert_allclose(new["var"], 0.9 + 0.1 * x.var((0, 1, 2)), atol=1e-5)


def test_freezing_keeps_outputs_and_drops_the_norms(tiny):
    images, frozen = random_batch(3).images, models.freeze(models.freeze(tiny))
    np.testing.assert_allclose(frozen(images).logits, tiny(images).logits, rtol=1e-4)
    assert not jax.tree.leaves(frozen.variables["batch_stats"])


@pytest.mark.parametrize("images", [1, 16])
def test_kernels_transformed_by_freezing_give_the_plain_gradients(images):
    model = models.create("toys:Wide", KEY, 3, CROP, tuned=True)
    plain = models.build("toys:Wide", 3, CROP, tuned=False).bind(model.variables, ())
    frozen, x = models.freeze(model), random_batch(images).images
    assert jax.tree.leaves(frozen.cached[TRANSFORMED])

    @jax.jit
    def pull(model):
        loss, (dx, dm) = jax.value_and_grad(lambda x, m: (m(x).logits ** 2).sum(), (0, 1))(x, model)
        stepped = jax.tree.map(lambda weight, slope: weight - 0.1 * slope, model, dm)
        return loss, dx, stepped(x).logits, *jax.tree.leaves(dm.variables["params"])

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


@pytest.mark.parametrize("name", TABLE_3)
def test_every_classifier_takes_oblong_images_of_several_channels(name):
    size = {"alexnet": (200, 64), "vgg11": (192, 256)}.get(name, (40, 64))
    network = models.build(name, 3, size, Preprocessing(size, channels=2), tuned=False)
    output, _ = jax.eval_shape(
        lambda x: network.module.init_with_output(KEY, x, Mode(tuned=False)), network.blank(2)
    )
    assert output.shape == (2, 3)


def test_aconvnet_keeps_its_weights_at_any_size_and_its_tuned_layers_agree():
    published = models.build("aconvnet", 3, 88, Preprocessing(channels=2)).shapes()
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 20, published)
    assert models.build("aconvnet", 3, 128, Preprocessing(128, channels=2)).shapes() == published
    described, images = Preprocessing((40, 64), channels=2), rng.random((2, 40, 64, 2), np.float32)
    tuned, plain = (models.build("aconvnet", 3, (40, 64), described, x) for x in (True, False))
    pull = jax.jit(jax.value_and_grad(lambda x, model: (model(x).logits ** 2).sum()))
    found = pull(images, models.freeze(tuned.bind(weights, ())))
    for ours, expected in zip(found, pull(images, plain.bind(weights, ())), strict=True):
        assert np.linalg.norm(ours - expected) < 2e-3 * np.linalg.norm(expected)


def test_edits_to_a_frozen_model_take_effect():
    frozen = models.freeze(models.create("toys:Wide", KEY, 3, CROP, tuned=True))
    images = random_batch(1).images
    plain = models.build("toys:Wide", 3, CROP, tuned=False)

    def squared(model):
        return replace(model, variables=jax.tree.map(lambda x: 9 * x * x, model.variables))

    run = jax.jit(lambda model: model(images).logits)
    expected = run(plain.bind(squared(frozen).variables, ()))
    refrozen = models.freeze(squared(frozen))
    inside = jax.jit(lambda model: squared(model)(images).logits)(frozen)
    assert refrozen.cached and jax.jit(lambda model: bool(model.cached))(frozen)
    frozen.variables["params"].update(squared(frozen).variables["params"])  # in place
    for logits in inside, run(refrozen), run(frozen):
        np.testing.assert_allclose(logits, expected, rtol=1e-3)


class Fixed(nn.Module):
    micro_batch, prefrozen = 3, True

    def __call__(self, x, mode):
        return x.mean((1, 2))


def test_a_module_may_fix_its_micro_batch_and_have_nothing_to_freeze():
    network = models.Network("fixed", Fixed(), (4, 6), Preprocessing((2, 3), channels=2), True)
    frozen = models.freeze(network.bind({}, ("a", "b")))
    assert (frozen.micro_batch, frozen.variables) == (3, {})
    np.testing.assert_allclose(
        frozen(np.tile([0.25, 0.5], (1, 2, 3, 1))).logits, [[0.25, 0.5]], 1e-6
    )


def test_a_fingerprint_follows_large_constants_but_not_files_or_lines():
    def hashed(file, blank_lines, mask):
        names, code = {"mask": mask, "jax": jax}, "def f(x): return jax.jit(lambda y: y * mask)(x)"
        exec(compile("\n" * blank_lines + code, file, "exec"), names)
        return fingerprint(names["f"], np.zeros((24, 24), np.float32))

    mask, settings = np.random.default_rng(0).random((24, 24), np.float32), jax.config.values
    other = mask.copy()
    other[20, 20] = 0
    assert hashed("a.py", 0, mask) == hashed("b.py", 5, mask) != hashed("a.py", 0, other)
    assert jax.config.values == settings
