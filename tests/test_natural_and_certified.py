"""The natural and certified rungs, and the samples of a default audit, on a linear model."""

import io
from functools import cache

import jax
import numpy as np
import pytest
from linear_toys import MODEL, SIGNS, TEST, arrays, distances, scores
from scipy import stats

import fbua_jax
from fbua_jax import Batch
from fbua_jax.evaluate import classify, smoothing

SIGMA, DRAWS = 0.4, 2000
DATA = {"test": TEST}


def rows_of(result, **columns):
    return [row for row in result.rows if columns.items() <= row.items()]


def value(result, **columns):
    (row,) = rows_of(result, **{"metric": "accuracy", "condition": ""} | columns)
    return row["value"]


def saved(result):
    return np.load(io.BytesIO(result.results.files["predictions.npz"]))


@pytest.fixture(scope="module")
def certified():
    options = {"eps": [0.05, 0.5], "sigma": SIGMA, "draws": DRAWS, "only": "certified"}
    return fbua_jax.audit(scores, DATA, min_accuracy={"certified": 0.1}, **options)


def test_a_radius_is_clopper_and_pearsons_bound_through_the_normal_quantile():
    lower = stats.binomtest(930, 1000, alternative="greater").proportion_ci(0.999).low
    assert smoothing.radius(930, 1000, 0.25, 16) == pytest.approx(stats.norm.ppf(lower) / 16)
    assert smoothing.radius(0, 1000, 0.25, 16) < smoothing.radius(540, 1000, 0.25, 16) < 0


def test_a_linear_models_radius_is_just_short_of_its_distance_to_the_boundary(certified):
    (radii,), true = saved(certified)["radii"], distances(TEST[0])
    near = true < 0.12  # beyond that, the draws bound the radius
    assert (radii <= true).all() and (true - radii)[near].max() < 0.025
    assert value(certified, attack="certified", eps=0.05) == pytest.approx((radii >= 0.05).mean())


def test_the_strongest_attack_within_a_radius_leaves_the_smoothed_class(certified):
    images, labels = TEST
    radii = saved(certified)["radii"][0]
    moved = images - ((2 * labels - 1) * radii)[:, None, None, None] * SIGNS  # at the boundary
    noise = np.random.default_rng(0).normal(0, SIGMA, (10_000, *SIGNS.shape))
    votes = np.array([scores(image + noise).argmax(1).mean() for image in moved])
    assert (votes.round() == labels).all() and abs(votes - 0.5).min() < 0.06


def test_the_smoothed_model_abstains_on_the_boundary():
    image = np.full(SIGNS.shape, 0.5, np.float32)
    found = smoothing.certify(scores, image, SIGMA, DRAWS, jax.random.key(0))
    assert found == (smoothing.ABSTAINED, 0)


def test_a_budget_that_no_certificate_can_reach_fails_its_floor_and_says_why(certified):
    assert certified.status == 1 and value(certified, attack="certified", eps=0.5) == 0
    assert any("no radius above 39.8/255" in line for line in certified.summary["warnings"])
    assert "promises nothing about the plain model" in repr(certified)


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    out, data = tmp_path_factory.mktemp("default"), {"test": arrays(240)}
    options = {"eps": 0.1, "effort": "quick", "attack": "fgsm", "save_images": True}
    with pytest.MonkeyPatch.context() as patch:  # the substitutes are slow, and tested elsewhere
        patch.setattr("fbua_jax.auditing.plan.Plan.transferred", lambda *_: {})
        return fbua_jax.audit(MODEL, data, out=out, **options), out


def test_a_default_audit_samples_the_slow_rungs_and_says_so(default):
    result, _ = default
    overall = rows_of(result, metric="accuracy", attack="worst_case")
    sizes = {row["rung"]: row["n"] for row in overall}
    assert sizes == {
        "natural": 200,
        "controls": 240,
        "per_image": 30,
    }
    assert rows_of(result, attack="fgsm", metric="accuracy")[0]["n"] == 240
    assert "natural 200, per_image 30 of the 240 chips" in repr(result)
    file = saved(result)
    (answers,) = file["predictions"][["square" in trial for trial in file["trials"]]]
    expected = (distances(arrays(240)[0]) > 0.1)[answers[0] != -2].mean()
    assert value(result, rung="per_image", attack="worst_case") == pytest.approx(expected, abs=1e-6)


def test_the_natural_headline_is_the_mean_of_nine_kinds_at_five_severities(default):
    result, _ = default
    each = [r for r in rows_of(result, rung="natural", metric="accuracy") if r["condition"]]
    assert len({(row["attack"], row["condition"]) for row in each}) == len(each) == 45
    mean = value(result, attack="mean")
    assert mean == pytest.approx(np.mean([row["value"] for row in each]), abs=1e-5)
    assert result.summary["models"][0]["rungs"]["natural"]["mean"]["accuracy"]["value"] == mean


@pytest.mark.parametrize("rung", ["natural", "per_image"])
def test_the_saved_worst_case_of_a_sample_gives_its_figure(default, rung):
    result, out = default
    file = out / "images/model" / rung / "images.npz"
    chips = fbua_jax.data.read(file, crop=(6, 8)).split("test")
    right = scores(chips.images[:]).argmax(1) == chips.labels
    assert right.mean() == pytest.approx(value(result, rung=rung, attack="worst_case"), abs=1e-6)


def test_the_gate_judges_the_natural_mean_and_never_passes_on_no_attack():
    def audit(**limits):
        return fbua_jax.audit(MODEL, DATA, only="natural", **limits)

    mean = value(result := audit(fail_above=0.5), attack="mean")
    assert result.status == 2 and value(result, attack="worst_case") < mean - 0.02
    assert [audit(min_accuracy={"natural": mean + d}).status for d in (-0.01, 0.01)] == [0, 1]


def test_a_corruption_is_traced_once_for_scoring_and_for_pictures(monkeypatch):
    traced = []
    monkeypatch.setattr(classify, "_corrupted", cache(classify._corrupted.__wrapped__))
    monkeypatch.setattr(
        classify, "corrupt", lambda name, key, batch, severity: traced.append(name) or batch.images
    )
    images = np.zeros((3, 8, 8, 1), np.float32)
    for severity, labels in (1, np.arange(3)), (2, None):
        classify.corrupting("speckle", severity, 0)(Batch(images, labels, ids=np.arange(3)))
    assert traced == ["speckle"]
