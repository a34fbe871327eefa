"""`fbua_jax.audit`, on linear models whose answers are known."""

import json
from statistics import NormalDist

import numpy as np
import pytest
import toys
from linear_toys import DATA, MODEL, SIGNS, TEST, TRAIN, arrays, distances, scores

import fbua_jax
from fbua_jax import InputError, audit
from fbua_jax.data import read

DISTANCES = distances(TEST[0])


def figure(result, **wanted):
    wanted = {"metric": "fooling", "condition": "", "attack": "worst_case"} | wanted
    (row,) = [row for row in result.rows if wanted.items() <= row.items()]
    return row


def test_each_budget_fools_the_chips_that_lie_within_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = audit(MODEL, DATA, eps=[0.1, 0.05], only=["white_box", "per_image"], effort="quick")
    for eps in 0.05, 0.1:
        near = eps > DISTANCES
        each = figure(result, rung="per_image", eps=eps)
        assert (each["value"], each["n"]) == (pytest.approx(near.mean(), abs=1e-6), 60)
        # One δ can only push one class over the boundary.
        one_class = [pytest.approx(np.mean(near & (TEST[1] == c)), abs=0.02) for c in (0, 1)]
        assert figure(result, rung="white_box", eps=eps)["value"] in one_class
    assert result.passed is None and "<iframe" in result._repr_html_()
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())
    result.save("out")
    assert json.loads((tmp_path / "out/summary.json").read_text("utf-8")) == result.summary
    assert [list(row) for row in toys.results(tmp_path / "out")] == list(map(list, result.rows))


def up(key, model, batch, eps):
    return batch.images + eps * SIGNS


def down(key, model, batch, eps):
    return batch.images - eps * SIGNS


def test_the_worst_case_of_two_attacks_that_fool_different_halves():
    result = audit(MODEL, TEST, eps=0.25, only="controls", attack=[up, down])
    halves = [figure(result, attack=name)["value"] for name in ("up", "down")]
    assert sum(halves) == pytest.approx(1) and max(halves) < 1
    assert figure(result, rung="per_image", metric="accuracy")["value"] == 0


def test_two_models_are_compared_on_the_same_chips():
    def shy(images):
        return scores(images) + np.array([0, -4])

    result = audit({"plain": scores, "shy": shy}, {"test": TEST}, only="controls")
    row = figure(result, metric="accuracy_difference", attack="none", condition="minus plain")
    lost = (shy(TEST[0]).argmax(1) != TEST[1]).astype(float)
    half = NormalDist().inv_cdf(0.975) * lost.std() / np.sqrt(len(lost))
    assert (row["victim"], row["value"]) == ("shy", pytest.approx(-lost.mean(), abs=1e-6))
    assert (row["low"], row["high"]) == pytest.approx(
        (-lost.mean() - half, -lost.mean() + half), abs=0.03
    )
    assert [model["name"] for model in result.summary["models"]] == ["plain", "shy"]


def test_a_limit_takes_a_seeded_sample_of_each_class():
    def counts(seed):
        result = audit(scores, {"test": TEST}, only="controls", limit=20, seed=seed)
        clean = [row["n"] for row in result.rows if row["attack"] == "none"]
        return clean[:3], result.summary["models"][0]["data"]["hash"]

    assert counts(0) == counts(0) != counts(1) and counts(0)[0] == [20, 10, 10]


def test_numpy_scalars_serve_as_keywords():
    spread = {"mean": [np.float32(0)], "std": np.ones(1), "crop": [np.int64(6), np.int64(8)]}
    result = audit(scores, {"test": TEST}, only="controls", eps=np.float32(0.25), **spread)
    assert result.summary["models"][0]["preprocessing"]["mean"] == [0]


def test_rungs_that_lack_gradients_or_training_images_are_not_tested():
    result = audit(scores, {"test": TEST}, only=["controls", "query", "per_image"])
    (model,) = result.summary["models"]
    assert list(model["rungs"]) == ["controls"]
    assert "training" in model["not_tested"]["query"]
    assert "gradients" in model["not_tested"]["per_image"]


def test_a_pytorch_module_and_data_set_give_the_same_and_are_left_alone(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2)).train()
    weights, bias = map(torch.tensor, MODEL.variables)
    module[1].load_state_dict({"weight": weights.T, "bias": bias})
    images, labels = map(torch.tensor, TEST)
    dataset = torch.utils.data.TensorDataset(images.permute(0, 3, 1, 2), labels)
    result = audit(module, {"test": dataset}, eps=0.1, only="per_image", save_images=True)
    assert figure(result)["value"] == pytest.approx(np.mean(DISTANCES < 0.1), abs=1e-6)
    assert module.training and module[1].weight.grad is None
    result.save(tmp_path)
    saved = read(next(tmp_path.glob("images/*/per_image/images.npz")), crop=(6, 8)).split("test")
    assert ((scores(saved.images).argmax(1) != saved.labels) == (DISTANCES < 0.1)).all()


def test_a_random_model_is_named_and_a_transposed_one_is_noticed():
    rng = np.random.default_rng(0)

    def noisy(images):
        return scores(images) + rng.normal(0, 2, (len(images), 2))

    assert "random at inference" in repr(audit(noisy, {"test": TEST}, only="controls"))
    chips = toys.shortcut_chips(20)

    def by_columns(images):
        lines = images[:, 12].mean((1, 2)), images[:, :, 12].mean((1, 2))
        return np.stack([np.full(len(images), 0.6), *lines], 1)

    result = audit(by_columns, {"test": (chips.images, chips.labels)}, only="controls")
    assert "100.0% of transposed chips right" in repr(result)


@pytest.mark.parametrize(
    ("model", "data", "keywords", "message"),
    [
        (MODEL, DATA, {"epsilon": 0.1}, "Unknown keyword 'epsilon'"),
        (MODEL, DATA, {"only": "whitebox"}, "white_box"),
        (MODEL, DATA, {"eps": 8}, "8/255"),
        (3, DATA, {}, "not a model"),
        ([], DATA, {}, "no model"),
        (MODEL, (255 * TRAIN[0], TRAIN[1]), {}, "--scale 255"),
        (MODEL, (arrays(90)[0], np.arange(90) % 3), {}, "2 scores for 3 classes"),
    ],
)
def test_a_mistake_raises_with_its_cause(model, data, keywords, message):
    with pytest.raises(InputError, match=message):
        fbua_jax.audit(model, data, **keywords)
