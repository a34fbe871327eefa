import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, optimize

from fbua_jax import InputError, Threat
from fbua_jax.core.resizing import resize
from fbua_jax.core.threat import perturb
from fbua_jax.settings import parse_eps


def noise(seed, side=6):
    return np.random.default_rng(seed).uniform(-1, 1, (side, side, 1)).astype(np.float32)


@given(st.integers(0, 999), st.integers(0, 255), st.sampled_from(["linf", "l2"]))
def test_budgets_survive_resizing_and_clipping(seed, levels, norm):
    threat, images = Threat(levels / 255, norm), np.abs(noise(seed + 1, 9))[None]
    change = np.asarray(perturb(images, threat.project(resize(noise(seed), 9))) - images)
    used = np.abs(change).max() if norm == "linf" else np.sqrt((change**2).mean())
    assert used <= threat.eps + 1e-6


def test_removing_the_mean_finds_the_nearest_point_in_budget():
    delta = 0.1 * np.sign(noise(0, 4) + 0.5) * np.abs(noise(1, 4)) ** 0.2
    nearest = optimize.minimize(
        lambda x: ((x - delta.ravel()) ** 2).sum(),
        np.zeros(16),
        bounds=[(-0.1, 0.1)] * 16,
        constraints={"type": "eq", "fun": np.sum},
        tol=1e-12,
    )
    np.testing.assert_allclose(Threat(0.1).without_mean(delta).ravel(), nearest.x, atol=1e-5)


@pytest.mark.parametrize(("source", "side"), [(88, 224), (224, 88)])
def test_resizing_is_bilinear_with_aligned_corners(source, side):
    image = noise(0, source)
    expected = ndimage.zoom(image[..., 0], side / source, order=1, mode="nearest")
    np.testing.assert_allclose(resize(image, side)[..., 0], expected, atol=1e-5)


def test_budgets_are_read_as_people_write_them():
    assert [parse_eps(text) for text in ("16/255", "0.0627", " 8 / 255 ")] == [
        16 / 255,
        0.0627,
        8 / 255,
    ]


@pytest.mark.parametrize("text", ["16", "1", "-0.1", "nan", "1/0", "a", "300/255", "0,06"])
def test_bad_budgets_are_refused(text):
    with pytest.raises(InputError, match="--eps"):
        parse_eps(text)
