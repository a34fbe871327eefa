"""The simulator against physics worked out another way."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, signal, stats
from scipy.spatial import Delaunay

from fbua_jax.errors import InputError
from fbua_jax.simulate import CLASSES, simulate
from fbua_jax.simulate.blueprints import BLUEPRINTS, Part
from fbua_jax.simulate.chips import _render
from fbua_jax.simulate.imaging import form_image, image_of_ground
from fbua_jax.simulate.radar import BAND, view_from
from fbua_jax.simulate.scatterers import (
    Scatterers,
    cylinder,
    dihedral,
    phase_history,
    plate,
    trihedral,
)
from fbua_jax.simulate.solids import blocked, corners, half_spaces
from fbua_jax.simulate.terrain import shadow, speckle
from fbua_jax.simulate.worlds import build_world

pytestmark = pytest.mark.optimised

LIGHT = 299_792_458.0
WAVELENGTH = LIGHT / 9.6e9
AZIMUTHS = 12


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def train():
    return simulate(0, 17, size=88, azimuths=AZIMUTHS)


@jax.jit
def history_of(scatterers, solids, azimuth, depression):
    view = view_from(jnp.radians(azimuth), jnp.radians(depression))
    return phase_history(scatterers, solids, view, jnp.zeros(2))


def measure(centres, azimuth=0.0, depression=0.0, parts=()):
    table = Scatterers(*map(np.stack, zip(*centres, strict=True)))
    return np.asarray(history_of(table, half_spaces(parts), float(azimuth), float(depression)))


def back_project(points, amplitudes, azimuth, depression):
    """The central 48 pixels, pulse by pulse, with exact ranges to a radar 4.5 km away."""
    forward = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    away = np.cos(depression) * forward - [0, 0, np.sin(depression)]
    right = np.cross(forward, [0, 0, 1])
    steps = 0.2 * np.arange(-24, 24)
    pixels = -steps[:, None, None] * away + steps[None, :, None] * right

    count, padded = 128, 4096
    offsets = (np.arange(count) - count // 2) / count
    window = signal.windows.taylor(count, nbar=4, sll=35)
    bins = np.fft.fftshift(np.fft.fftfreq(padded, 2 * 591e6 / count / LIGHT))
    image = np.zeros(pixels.shape[:2], complex)
    for angle, weight in zip(offsets * 591e6 / 9.6e9, window, strict=True):
        radar = -4500 * (np.cos(angle) * away + np.sin(angle) * right)
        ranges = np.linalg.norm(points - radar, axis=-1) - 4500
        echo = np.exp(-4j * np.pi * np.outer(9.6e9 + 591e6 * offsets, ranges) / LIGHT) @ amplitudes
        spectrum = np.roll(np.pad(echo * window, (0, padded - count)), -count // 2)
        compressed = np.fft.fftshift(np.fft.ifft(spectrum)) * padded
        delay = np.linalg.norm(pixels - radar, axis=-1) - 4500
        carrier = np.exp(4j * np.pi * delay / WAVELENGTH)
        image += weight * np.interp(delay, bins, compressed) * carrier
    return image / window.sum() ** 2


@pytest.mark.parametrize(("azimuth", "depression"), [(0, 17), (125, 15)])
def test_fast_image_matches_time_domain_back_projection(azimuth, depression):
    rng = np.random.default_rng(0)
    points, amplitudes = rng.uniform((-3, -2, 0), (3, 2, 2), (40, 3)), rng.uniform(0.5, 1, 40)
    to_radar = np.asarray(view_from(np.radians(azimuth), np.radians(depression)).to_radar)
    centres = [trihedral(p, to_radar, a) for p, a in zip(points, amplitudes, strict=True)]
    fast = np.abs(form_image(measure(centres, azimuth, depression)))[40:88, 40:88]
    direct = np.abs(back_project(points, amplitudes, *np.radians([azimuth, depression])))
    assert np.linalg.norm(fast - direct) < 0.05 * np.linalg.norm(direct)


@pytest.mark.parametrize("direction", [(1, 0, 0), (0, 1, 0)], ids=["range", "cross-range"])
def test_point_response_has_mstar_resolution_and_sidelobes(direction):
    # Sliding a point by twentieths of a pixel samples its response finely.
    cuts = []
    for slide in np.arange(20) * 0.01:
        image = np.abs(form_image(measure([trihedral(slide * np.array(direction), (-1, 0, 0), 1)])))
        cuts.append(image[::-1, 64] if direction[0] else image[64, ::-1])
    decibels = 20 * np.log10(np.stack(cuts[::-1], -1).ravel() + 1e-9)
    assert decibels.max() == pytest.approx(0, abs=0.05)
    assert 0.01 * np.sum(decibels > -3) == pytest.approx(0.30, abs=0.015)
    lobes = np.sort(decibels[signal.find_peaks(decibels)[0]])
    assert lobes[-2] == pytest.approx(-35, abs=1)


@pytest.mark.parametrize(
    ("centre", "narrow_in_azimuth", "narrow_in_elevation"),
    [
        (plate((0, 0, 0), (0, -0.5, 0), (0, 0, 0.5), 1), True, True),
        (dihedral((0, 0, 0), (-1, 0, 0), (0, 0.5, 0), 1), True, False),
        (cylinder((0, 0, 0), (-1, 0, 0), (0, 0, 0.5), 1), False, True),
        (trihedral((0, 0, 0), (-1, 0, 0), 1), False, False),
    ],
    ids=["plate", "dihedral", "cylinder", "trihedral"],
)
def test_edges_put_the_first_null_where_theory_does(centre, narrow_in_azimuth, narrow_in_elevation):
    null = np.degrees(np.arcsin(WAVELENGTH / (2 * 0.5)))
    views = [(0, 0), (null, 0), (0, null), (180, 0)]
    strengths = [abs(measure([centre], *view)[50, 50]) for view in views]
    expected = [1, not narrow_in_azimuth, not narrow_in_elevation, 0]
    np.testing.assert_allclose(strengths, expected, atol=0.01)


def test_broadside_dihedral_images_as_a_line_of_its_own_length():
    row = np.abs(form_image(measure([dihedral((0, 0, 0), (-1, 0, 0), (0, 4.2, 0), 1)])))[64]
    assert 0.2 * np.sum(row > row.max() / 2) == pytest.approx(4.2)


def test_a_wall_hides_a_corner_until_the_radar_sees_over_it():
    wall = Part("block", (-3, -2), 2, (0, 1))  # hides the origin below atan(1 / 2) = 26.6°
    corner = trihedral((0, 0, 0), (-1, 0, 0.5), 1)
    assert not measure([corner], 0, 25, [wall]).any()
    assert np.abs(measure([corner], 0, 28, [wall])).min() > 0.9


@pytest.mark.parametrize("name", CLASSES)
def test_occlusion_matches_marching_along_each_ray(name):
    rng = np.random.default_rng(CLASSES.index(name))
    points = rng.uniform((-5, -3, 0), (5, 3, 2), (150, 3))
    direction = np.asarray(view_from(rng.uniform(0, 2 * np.pi), 0.3).to_radar)
    path = points[:, None] + np.arange(0, 12, 0.02)[None, :, None] * direction
    inside = [Delaunay(corners(part)).find_simplex(path) >= 0 for part in BLUEPRINTS[name]]
    marched = np.any(inside, axis=(0, 2))
    traced = np.asarray(blocked(half_spaces(BLUEPRINTS[name]), points, direction))
    assert 10 < marched.sum() < 140
    assert traced[marched].all()
    assert traced[~marched].sum() <= 1  # a step can jump over a grazed corner


@pytest.mark.parametrize("depression", np.radians([15, 17, 30]))
def test_shadow_of_a_box_points_up_with_the_closed_form_length(depression):
    box = Part("block", (-2, 2), 3, (0, 2))
    dark = np.asarray(shadow(half_spaces([box]), view_from(0.0, depression), jnp.zeros(2)))
    slant_ranges = 0.2 * (64 - np.flatnonzero(dark[:, 64]))
    near, far = np.cos(depression) * np.array([-2, 2 + 2 / np.tan(depression)])
    np.testing.assert_allclose([slant_ranges.min(), slant_ranges.max()], [near, far], atol=0.2)
    assert 0.2 * dark.any(0).sum() == pytest.approx(3)


def test_ground_is_imaged_like_any_other_scatterers():
    ground = np.asarray(speckle(jax.random.key(0), jnp.ones((128, 128))))
    ramps = np.exp(-2j * np.pi * np.outer(BAND, 0.2 * np.arange(-64, 64)))
    long_way = np.asarray(form_image(ramps.conj() @ ground @ ramps.T))
    short_way = np.asarray(image_of_ground(ground))
    np.testing.assert_allclose(short_way / short_way.std(), long_way / long_way.std(), atol=1e-3)


def test_speckle_is_rayleigh_with_the_power_asked_for():
    image = image_of_ground(speckle(jax.random.key(0), jnp.full((4, 128, 128), 3.0)))
    independent = np.abs(image)[:, ::4, ::4].ravel()
    assert stats.kstest(independent, stats.rayleigh(scale=np.sqrt(3 / 2)).cdf).pvalue > 0.01


def test_chips_are_labelled_and_named(train):
    count = 10 * AZIMUTHS * 3
    assert (train.images.shape, train.images.dtype) == ((count, 88, 88), np.uint8)
    assert train.labels.dtype == np.int32
    assert np.bincount(train.labels).tolist() == [count // 10] * 10
    assert list(CLASSES) == sorted(CLASSES)
    assert len(set(train.ids)) == count
    for name, label in zip(train.ids, train.labels, strict=True):
        assert re.fullmatch(rf"{CLASSES[label]}_dep17_az\d{{3}}p\d_(grass|mix|road)", name)


def test_a_chip_depends_on_neither_size_nor_the_other_azimuths(train):
    few = simulate(0, 17, azimuths=2)
    same = [train.ids.index(name) for name in few.ids]
    np.testing.assert_array_equal(few.images[:, 20:108, 20:108], train.images[same])


def test_bright_body_lies_below_a_dark_shadow(train):
    mean = train.images.mean(0)
    body, dark, clutter = mean[44:52, 40:48].mean(), mean[20:28, 40:48].mean(), mean[-10:].mean()
    assert body > 2.5 * clutter
    assert dark < 0.5 * clutter
    assert 0.002 < np.mean(train.images == 255) < 0.02


def test_another_depression_shows_the_same_objects_under_fresh_speckle(train):
    test = simulate(0, 15, size=88, azimuths=AZIMUTHS)
    clutter = [
        images[:, -8:] / images[:, -8:].mean((1, 2), keepdims=True)
        for images in (train.images, test.images)
    ]
    assert abs(np.corrcoef(clutter[0].ravel(), clutter[1].ravel())[0, 1]) < 0.02

    def shapes(images):
        smooth = ndimage.gaussian_filter(np.sqrt(images.astype(float)), (0, 2, 2))
        return stats.zscore(smooth[:, :70, 16:72].reshape(len(images), -1), axis=1)

    nearest = np.argmax(shapes(test.images) @ shapes(train.images).T, axis=1)
    assert np.mean(train.labels[nearest] == test.labels) > 0.85  # chance is 0.1


def test_worlds_differ_and_share_one_compilation(train):
    first, second = build_world(0), build_world(1)
    assert first.white != second.white
    assert all(a != b for a, b in zip(first.terrain, second.terrain, strict=True))
    assert (first.vehicles.solids != second.vehicles.solids).any((1, 2, 3)).all()
    simulate(0, 17, azimuths=1)
    compiled = _render._cache_size()
    simulate(2**40, 30.5, size=33, azimuths=1)
    assert _render._cache_size() == compiled


@pytest.mark.parametrize(
    "mistake",
    [{"world": -1}, {"depression": 0}, {"depression": np.nan}, {"size": 129}, {"azimuths": 0}],
)
def test_bad_settings_are_refused(mistake):
    with pytest.raises(InputError, match="got"):
        simulate(**{"world": 0, "depression": 17, **mistake})
