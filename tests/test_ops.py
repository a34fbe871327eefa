"""The tuned forms against `lax`: values and both gradients."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

from fbua_jax.models import ops
from fbua_jax.models.ops import winograd

pytestmark = pytest.mark.optimised

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_same_with_gradients(ours, reference, *inputs):
    g = normal(*jax.eval_shape(reference, *inputs).shape)

    def both(function, *inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, *pull_back(g)

    got, expected = jax.jit(lambda *x: (both(ours, *x), both(reference, *x)))(*inputs)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


def plain(stride, padding, groups=1):
    return lambda x, w: lax.conv_general_dilated(
        x,
        w,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding", "height", "width"),
    [
        (1, 5, 1, 0, 20, 23),
        (1, 3, 2, 1, 16, 17),
        (1, 3, 2, 0, 16, 16),
        (1, 7, 2, 3, 22, 22),
        (1, 11, 3, 2, 30, 31),
        (1, 11, 4, 2, 32, 32),
        (3, 3, 1, 1, 9, 8),
        (3, 7, 2, 3, 16, 19),
        (2, 3, 2, 0, 8, 9),
        (3, 4, 4, 0, 9, 14),
        (12, 2, 2, 0, 6, 7),
        (12, 1, 1, 0, 5, 6),
        (12, 1, 2, 0, 7, 6),
        (12, 3, 1, 1, 7, 6),
        (12, 3, 2, 1, 7, 6),
        (12, 3, 2, 0, 8, 9),
        (12, 6, 1, 0, 19, 19),
        (12, 5, 1, 0, 7, 7),
        (12, 3, 1, 0, 3, 3),
    ],
)
def test_convolution(channels, size, stride, padding, height, width):
    x, w = normal(3, height, width, channels), normal(size, size, channels, 5)
    assert_same_with_gradients(
        lambda x, w: ops.convolve(x, w, stride, padding), plain(stride, padding), x, w
    )


def test_a_stem_with_many_more_features_than_taps():
    x, w = normal(3, 16, 17, 1), normal(3, 3, 1, 24)
    assert_same_with_gradients(lambda x, w: ops.convolve(x, w, 2, 1), plain(2, 1), x, w)


@pytest.mark.parametrize(
    ("n", "stride", "side"), [(8, 1, 6), (4, 1, 6), (3, 2, 6), (2, 2, 7), (1, 1, 1)]
)
def test_depthwise_convolution(n, stride, side):
    x, w = normal(n, side, side + 1, 5), normal(3, 3, 1, 5)
    assert_same_with_gradients(
        lambda x, w: ops.convolve_depthwise(x, w, stride, 1), plain(stride, 1, groups=5), x, w
    )


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("window", "side", "padding"), [(2, 8, (0, 0)), (2, 7, (0, 0)), (3, 8, (1, 1)), (3, 8, (0, 1))]
)
def test_max_pool(window, side, padding, ties):
    x = normal(2, side, side, 3)
    assert_same_with_gradients(
        lambda x: ops.max_pool(x, window, 2, (padding, padding)),
        lambda x: nn.max_pool(x, (window, window), (2, 2), (padding, padding)),
        x.round() if ties else x,
    )


@pytest.mark.parametrize("side", [4, 5])
def test_average_pool(side):
    padding = ((0, side % 2),) * 2
    assert_same_with_gradients(
        ops.average_pool,
        lambda x: nn.avg_pool(x, (2, 2), (2, 2), padding, count_include_pad=False),
        normal(2, side, side, 3),
    )


@pytest.mark.parametrize(
    ("size", "tile", "padding", "height", "width"),
    [
        (3, 5, 1, 3, 1),
        (3, 6, 1, 8, 11),
        (3, 7, 0, 9, 6),
        (3, 8, 1, 13, 6),
        (2, 4, 1, 5, 4),
        (5, 8, 2, 7, 6),
        (4, 6, 0, 9, 8),
        (6, 8, 0, 12, 10),
    ],
)
def test_winograd(size, tile, padding, height, width):
    def ours(x, w):
        return winograd.convolve(x, winograd.transform(w, tile), size, padding)

    inputs = normal(2, height, width, 5), normal(size, size, 5, 7)
    assert_same_with_gradients(ours, plain(1, padding), *inputs)


@pytest.mark.parametrize("rows", [2, 100])
def test_product(rows):
    assert_same_with_gradients(ops.product, jax.numpy.matmul, normal(rows, 2, 30), normal(30, 40))


@pytest.mark.parametrize("axes", [(3,), (1, 2)])
def test_standardise_has_the_values_and_gradient_of_its_formula(axes):
    x, g = np.random.default_rng(0).normal(3, 2, (2, 2, 5, 6, 7)).astype(np.float32)
    got, pull_back = jax.vjp(lambda x: ops.standardise(x, axes, 0.1), x)
    expected, expected_back = jax.vjp(lambda x: jax.nn.standardize(x, axes, epsilon=0.1), x)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    np.testing.assert_allclose(pull_back(g), expected_back(g), atol=1e-5)


def test_a_recomputed_sine_has_the_cosine_as_its_slope():
    x, g = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)
    got, pull_back = jax.vjp(lambda x: ops.recomputed(jax.numpy.sin, x), x)
    np.testing.assert_allclose(got, np.sin(x), atol=1e-6)
    np.testing.assert_allclose(*pull_back(g), g * np.cos(x), atol=1e-6)
