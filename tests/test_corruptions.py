"""Each corruption against the physics that its parameter states."""

import jax
import numpy as np
import pytest
from scipy import ndimage, stats

from fbua_jax import Batch
from fbua_jax.evaluate.corruptions import corrupt

FLAT = np.full((4, 96, 80, 1), 0.2, np.float32)
RANDOM = np.random.default_rng(0).random(FLAT.shape, np.float32) / 3
POINT = np.zeros_like(FLAT)
POINT[:, 48, 40] = 1
_corrupt = jax.jit(corrupt, static_argnums=0)


def corrupted(name, images, severity, ids=(0, 1, 2, 3)):
    batch = Batch(images, None, ids=np.array(ids))
    return np.asarray(_corrupt(name, jax.random.key(0), batch, float(severity)))


@pytest.mark.parametrize(("severity", "looks"), [(1, 16), (3, 4), (5, 1)])
def test_speckle_has_the_gamma_distribution_of_its_looks(severity, looks):
    power = (corrupted("speckle", FLAT, severity) / 0.2).ravel() ** 2
    assert stats.kstest(power, stats.gamma(looks, scale=1 / looks).cdf).statistic < 0.02


def test_thermal_noise_is_rician_at_its_signal_to_noise_ratio():
    deviation = (0.04 / 10**0.6 / 2) ** 0.5
    rice = stats.rice(0.2 / deviation, scale=deviation)
    assert stats.kstest(corrupted("thermal_noise", FLAT, 3).ravel(), rice.cdf).statistic < 0.01


def test_lower_resolution_blurs_the_power_as_scipy_does():
    expected = ndimage.gaussian_filter(RANDOM**2, 4 / 2.35482, axes=(1, 2), truncate=6) ** 0.5
    inside = np.s_[:, 12:-12, 12:-12]
    np.testing.assert_allclose(corrupted("resolution", RANDOM, 3)[inside], expected[inside], 1e-4)


def test_defocus_smears_a_point_along_azimuth_as_a_fourier_transform_does():
    aperture = np.fft.fftfreq(4096) * 3  # a band of two thirds, for cells of 1.5 px
    taper = (0.54 + 0.46 * np.cos(np.pi * aperture)) * (abs(aperture) <= 1)
    expected = abs(np.fft.ifft(taper * np.exp(3j * np.pi * aperture**2))[:8]) ** 2
    power = corrupted("defocus", POINT, 3)[0, ..., 0] ** 2
    np.testing.assert_allclose(power[48, 40:48], expected / expected[0] * power[48, 40], atol=1e-3)
    assert power[48].sum() == pytest.approx(1, 1e-3) == power.sum()


def test_interference_adds_its_share_of_power_in_stripes_along_azimuth():
    added = corrupted("interference", FLAT, 5) ** 2 - 0.04
    np.testing.assert_allclose(added.mean((1, 2, 3)), 0.04 * 10**0.3, rtol=0.05)
    assert abs(np.diff(added, axis=1)).mean() > 4 * abs(np.diff(added, axis=2)).mean()


def test_calibration_is_a_gain_and_a_gamma():
    for before, after in zip(RANDOM, corrupted("calibration", RANDOM, 5), strict=True):
        gamma, gain = np.polyfit(np.log10(before.ravel()), np.log10(after.ravel()), 1)
        assert (abs(20 * gain), abs(np.log(gamma))) == pytest.approx((6, 6 * np.log(1.04)), 1e-3)


def test_a_shift_moves_the_image_whole_by_its_share_of_the_side():
    for point, after in zip(*[corrupted("shift", x, 5) for x in (POINT, RANDOM)], strict=True):
        move = np.argwhere(point[..., 0])[0] - (48, 40)
        assert np.hypot(*move / (96, 80)) == pytest.approx(0.15, abs=0.01)
        assert any((after[48 + move[0], 40 + move[1]] == RANDOM[:, 48, 40]).ravel())


def test_occlusion_darkens_its_share_of_the_area():
    hidden = corrupted("occlusion", FLAT, 5) < 0.03
    np.testing.assert_allclose(hidden.mean((1, 2, 3)), 0.05, atol=0.005)


def test_quantisation_leaves_the_levels_of_its_bits():
    np.testing.assert_allclose(corrupted("quantisation", RANDOM, 4), np.rint(RANDOM * 7) / 7, 1e-6)


def test_an_images_draws_depend_on_its_id_alone():
    first, second = (corrupted("speckle", FLAT, 2, ids) for ids in [(0, 1, 2, 3), (9, 8, 7, 1)])
    assert (first[1] == second[3]).all() and (first[0] != second[0]).mean() > 0.99


def test_the_trough_of_a_stripe_on_black_is_a_number():
    images = np.repeat(POINT[:1], 4096, 0)  # about one in 500 has a cosine that rounds below −1
    assert np.isfinite(corrupted("interference", images, 3, range(4096))).all()
