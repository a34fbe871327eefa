import numpy as np
import pytest
from scipy import ndimage, stats
from toys import linear, random_batch

from fbua_jax import InputError, evaluate
from fbua_jax.evaluate import metrics
from fbua_jax.evaluate.conditions import interfere


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (3, 7), (7, 7), (646, 1000)])
def test_intervals_equal_scipys(hits, n):
    rate = metrics.rate(np.arange(n) < hits)
    expected = stats.binomtest(hits, n).proportion_ci(method="wilson")
    np.testing.assert_allclose([rate.low, rate.high], expected, atol=1e-12)


def test_an_empty_set_has_no_rate():
    assert metrics.rate(np.array([], bool)) is None
    assert metrics.mean_rate([None]) is None


def test_dominant_labels_ignore_right_answers():
    labels, answers = np.array([(0, 0)] * 50 + [(0, 2)] * 6 + [(2, 1)] * 3 + [(1, 0), (1, -1)]).T
    counts = metrics.transfers(labels, answers, 3)
    assert counts.tolist() == [[50, 0, 6], [1, 0, 0], [0, 3, 0]]
    assert metrics.dominant_labels(counts) == [2, 1]
    assert metrics.dominant_labels(np.eye(3)) == []


def test_the_subset_takes_what_there_is():
    labels = np.repeat([0, 1, 2], 10)
    eligible = (labels == 0) | (np.arange(30) == 12)
    assert metrics.balanced_subset(labels, eligible, 5).tolist() == [0, 2, 4, 6, 8, 12]


@pytest.mark.parametrize(("n", "micro_batch"), [(7, 1), (7, 4), (600, 256)])
def test_every_image_gets_its_own_score(n, micro_batch):
    weights, images = np.random.default_rng(0).normal(size=(16, 3)), random_batch(n, 4).images
    (logits,) = evaluate.scores([evaluate.predictor(linear(weights, 0, micro_batch))], images)
    np.testing.assert_allclose(logits, images.reshape(n, -1) @ weights, atol=1e-5)


@pytest.mark.parametrize("pixel", [255, -0.1, np.nan])
def test_images_out_of_range_are_refused(pixel):
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        evaluate.scores([np.ravel], np.full((1, 2, 2, 1), pixel))


def test_noises_have_the_papers_distributions():
    ones, rows = np.ones((1, 88, 88, 1), np.float32), np.arange(2)
    speckle = interfere("multiplicative", ones, rows, 0)
    assert stats.kstest(speckle.ravel(), stats.truncexpon(2).cdf).pvalue > 0.01
    assert (
        stats.kstest(interfere("additive", ones, rows, 0).ravel(), stats.norm(1, 0.01).cdf).pvalue
        > 0.01
    )
    np.testing.assert_array_equal(speckle[1:], interfere("multiplicative", ones, rows[1:], 0))


def test_filters_equal_brute_force():
    x, rows = random_batch(2, 7).images, np.arange(2)
    bell = np.exp(-(np.arange(-3, 4) ** 2) / 2)
    blurred = np.einsum("nij,i,j->n", x[..., 0], bell, bell) / bell.sum() ** 2
    np.testing.assert_allclose(
        interfere("gaussian_filter", x, rows, 0)[:, 3, 3, 0], blurred, rtol=1e-5
    )
    oblong = np.random.default_rng(0).random((2, 9, 5, 2), np.float32)
    expected = ndimage.median_filter(oblong, 7, axes=(1, 2))
    np.testing.assert_array_equal(interfere("median_filter", oblong, rows, 0), expected)
    assert (interfere("median_filter", x, rows, 0)[:, 3, 3, 0] == np.median(x, (1, 2, 3))).all()
