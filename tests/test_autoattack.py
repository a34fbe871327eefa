"""AutoAttack's four attacks against closed forms, a linear programme and the reference."""

import jax
import numpy as np
import pytest
import toys
from scipy import optimize

import fbua_jax
from fbua_jax import Batch, Model, Output, Threat, attacks
from fbua_jax.attacks.autoattack.apgd import periods
from fbua_jax.attacks.autoattack.fab import shortest_change
from fbua_jax.evaluate import classify

RNG = np.random.default_rng(0)
IMAGES = np.float32(RNG.integers(100, 156, (64, 6, 8, 1))) / np.float32(255)  # nothing is clipped
WEIGHTS = RNG.normal(size=(48, 5)).astype(np.float32)
BIAS = -0.5 * WEIGHTS.sum(0)
LOGITS = IMAGES.reshape(64, -1) @ WEIGHTS + BIAS
LABELS = LOGITS.argmax(1)
MODEL = toys.linear(WEIGHTS, BIAS)


def distances(norm):
    """To the nearest boundary: the largest change of a pixel, or the root mean square."""
    normals = WEIGHTS.T[LABELS][:, None] - WEIGHTS.T[None]
    lengths = abs(normals).sum(2) if norm == "linf" else np.linalg.norm(normals, axis=2) * 48**0.5
    gaps = LOGITS.max(1, keepdims=True) - LOGITS
    return np.where(gaps > 0, gaps / np.maximum(lengths, 1e-9), np.inf).min(1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("name", "reach"), [("apgd_ce", 0.8), ("apgd_t", 0.999), ("fab_t", 0.94), ("square", 0.7)]
)
def test_each_attack_fools_a_linear_model_within_its_budget(name, reach, norm):
    threat = Threat(2 / 255, norm)
    change = classify.attacking(attacks.find(name).built(threat), MODEL, threat, exact=True)
    changed = change(Batch(IMAGES, LABELS, ids=np.arange(64)))
    fooled = (changed.reshape(64, -1) @ WEIGHTS + BIAS).argmax(1) != LABELS
    assert 10 < fooled.sum() < 54 and fooled[distances(norm) < reach * threat.eps].all()
    assert max(map(threat.measure, changed - IMAGES)) <= threat.eps * 1.0001
    assert (abs(changed * 255 - np.rint(changed * 255)).max() < 1e-3) == (norm == "linf")


def test_the_checkpoints_are_the_papers():
    assert np.flatnonzero(periods(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize("l2", [False, True])
def test_the_shortest_change_within_the_pixel_range_is_scipys(l2):
    x, w, gap = RNG.random(30), RNG.normal(size=30), -6.0
    found = np.asarray(shortest_change(x[None], w[None], np.array([gap]), l2))[0]
    bounds = list(zip(-x, 1 - x, strict=True))
    if l2:
        on_plane = {"type": "eq", "fun": lambda d: w @ d - gap}
        best = optimize.minimize(lambda d: d @ d, 0 * x, bounds=bounds, constraints=on_plane).fun
    else:
        within = np.c_[np.r_[np.eye(30), -np.eye(30)], -np.ones(60)]
        plane, bounds = [np.r_[w, 0]], [*bounds, (0, 1)]
        best = optimize.linprog(np.eye(31)[30], within, np.zeros(60), plane, [gap], bounds).fun
    length = found @ found if l2 else abs(found).max()
    assert (w @ found, length) == pytest.approx((gap, best), 1e-3)
    assert ((x + found).round(5) % 1 == 0).any()  # so the bounds mattered


def accuracies(result):
    rows = [row for row in result.rows if row["metric"] == "accuracy" and row["rung"]]
    return {row["attack"]: row["value"] for row in rows}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("linf", 0.007), ("l2", 2 / 255)])
def test_the_rung_is_exact_on_a_linear_model_and_holds_for_its_saved_images(norm, eps, tmp_path):
    data = {"test": (IMAGES, LABELS)}
    options = {"eps": eps, "norm": norm, "only": "per_image", "save_images": True}
    found = accuracies(fbua_jax.audit(MODEL, data, out=tmp_path, **options))
    expected = (distances(norm) > eps).mean()
    assert list(found) == [*attacks.AUTOATTACK, "worst_case"]
    assert found["worst_case"] == found["square"] == pytest.approx(expected, abs=1e-6)
    (file,) = tmp_path.glob("images/*/per_image/images.npz")
    saved = fbua_jax.data.read(file, crop=(6, 8)).split("test").images[:]
    assert ((saved.reshape(64, -1) @ WEIGHTS + BIAS).argmax(1) == LABELS).mean() == expected


def test_square_exposes_a_model_that_hides_half_its_gradient():
    def apply(_, images):
        flat = images.reshape(len(images), -1)
        hidden = jax.lax.stop_gradient(flat[:, :24]) @ WEIGHTS[:24]
        return Output(hidden + flat[:, 24:] @ WEIGHTS[24:] + BIAS)

    model, data = Model({}, apply, tuple("01234")), {"test": (IMAGES, LABELS)}
    result = fbua_jax.audit(model, data, eps=2 / 255, only="per_image", fail_above=1)
    assert any("Square, which uses no gradient" in line for line in result.summary["warnings"])
    assert result.status == 2


def test_robust_accuracy_of_a_network_is_the_reference_implementations():
    torch, reference = map(pytest.importorskip, ["torch", "pyautoattack"])
    torch.set_num_threads(1)  # its threads spin while another test holds the cores
    first, second = (np.float32(RNG.normal(size=shape)) for shape in [(48, 24), (24, 4)])

    def network(flat, tanh, convert):
        return tanh((flat - 0.5) @ convert(first)) @ convert(second)

    def apply(_, images):
        return Output(network(images.reshape(len(images), -1), jax.numpy.tanh, np.asarray))

    def module(images):
        return network(images.flatten(1), torch.tanh, torch.tensor)

    images = torch.tensor(IMAGES).permute(0, 3, 1, 2)
    labels = module(images).argmax(1)
    attack = reference.AutoAttack(module, eps=3 / 255, seed=0, device="cpu", version="custom")
    attack.attacks_to_run, attack.apgd_targeted.n_target_classes = ["apgd-ce", "apgd-t"], 3
    theirs = (attack.run_standard_evaluation(images, labels)[1] == labels).float().mean().item()
    model, data = Model({}, apply, tuple("0123")), {"test": (IMAGES, labels.numpy())}
    ours = accuracies(fbua_jax.audit(model, data, eps=3 / 255, only="per_image"))["worst_case"]
    assert 0.1 < theirs < 0.9 and theirs - 0.05 < ours <= theirs + 1e-6
