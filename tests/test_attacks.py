from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from scipy.special import softmax
from toys import CROP, linear, random_batch

from fbua_jax import Batch, InputError, Threat, attacks, compile_step, models, objectives
from fbua_jax.attacks.crafting import craft
from fbua_jax.attacks.layout import layout, regions
from fbua_jax.data import Chips
from fbua_jax.settings import Crafting

UNIVERSAL = [n for n, m in attacks.ATTACKS.items() if m.kind == "universal" and m.classifiers]
KEY = jax.random.key(0)
WEIGHTS = np.random.default_rng(0).normal(size=(16, 3))


def chips_for(model, n=24):
    images = random_batch(n, 4).images
    logits = np.asarray(model(images).logits)
    names = tuple("abc"[: logits.shape[1]])
    return Chips(images, logits.argmax(1), tuple(map(str, range(n))), names)


@pytest.mark.parametrize("micro_batch", [1, 4, 256])
def test_df_uap_gradient_has_its_closed_form_whatever_the_micro_batch(micro_batch):
    batch, attack = replace(random_batch(7, 4), mask=np.arange(7) != 2), attacks.df_uap(Threat())
    model = linear(WEIGHTS, micro_batch=micro_batch)
    _, info = compile_step(attack.step)(attack.init(KEY, (4, 4, 1)), model, batch)
    errors = softmax(batch.images.reshape(7, -1) @ WEIGHTS, 1) - np.eye(3)[batch.labels]
    np.testing.assert_allclose(
        info.gradient.ravel(), -WEIGHTS @ errors[batch.mask].mean(0), atol=1e-5
    )


def test_a_sign_step_finds_the_worst_corner_of_a_linear_model():
    weights, batch = WEIGHTS[:4, :2], Batch(np.full((1, 2, 2, 1), 0.5), np.array([0]))
    attack = attacks.universal(objectives.true_class, Threat(0.1), optax.sign_sgd(1.0))
    state, _ = attack.step(attack.init(KEY, (2, 2, 1)), linear(weights), batch)
    corners = np.array(list(product([-0.1, 0.1], repeat=4)))
    np.testing.assert_allclose(state.delta.ravel(), corners[np.argmin(corners @ weights @ [1, -1])])


def test_a_tuple_of_models_averages_their_gradients():
    attack, batch = attacks.cosine_uap(Threat()), random_batch(5, 4)
    ensemble = linear(WEIGHTS), linear(WEIGHTS[::-1], micro_batch=2)
    state, step = attack.init(KEY, (4, 4, 1)), jax.jit(attack.step)
    cached = replace(batch, clean=tuple(model(batch.images).logits for model in ensemble))
    alone = [step(state, model, batch)[1].gradient for model in ensemble]
    np.testing.assert_allclose(
        step(state, ensemble, cached)[1].gradient, np.mean(alone, 0), atol=1e-6
    )


def test_objectives_equal_the_papers_equations():
    batch, model = random_batch(3, 4), models.freeze(models.create("toys:Tiny", KEY, 3, 8))
    delta = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 4, 1)).astype(np.float32)
    a, b = (x.reshape(3, -1) @ WEIGHTS for x in (batch.images, (batch.images + delta).clip(0, 1)))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    np.testing.assert_allclose(objectives.cosine(linear(WEIGHTS), delta, batch), cosines, rtol=1e-5)
    delta = np.tile(delta, (2, 2, 1))
    layers = model(delta[None]).features
    assert len(layers) == 2
    for ours, theirs in (
        (objectives.mean_activation, np.mean),
        (objectives.euclidean, np.linalg.norm),
    ):
        loss = objectives.spurious(ours, on_images=False)(model, delta, batch)
        np.testing.assert_allclose(loss, -np.log(np.prod([theirs(x) for x in layers])), rtol=1e-4)


@pytest.mark.parametrize(
    ("norm", "classes", "shape"), [("linf", 2, (4, 4, 1)), ("l2", 3, (2, 4, 2))]
)
@pytest.mark.parametrize("name", UNIVERSAL)
def test_every_attack_moves_and_stays_in_budget(name, norm, classes, shape):
    model, threat = linear(WEIGHTS[:, :classes], 1), Threat(0.05, norm)
    attack, chips = attacks.named(name, threat), chips_for(model)
    first = state = attack.init(KEY, shape)
    batch = Batch(chips.images.reshape(-1, *shape), chips.labels)
    for _ in range(3):
        state, info = compile_step(attack.step)(state, model, batch)
    delta = np.asarray(state.delta)
    used = np.abs(delta).max() if norm == "linf" else np.sqrt((delta**2).mean())
    assert 0.025 < used <= 0.05 * (1 + 1e-6)
    assert delta.shape == shape
    assert np.isfinite(info.loss) and (delta != first.delta).any()


@pytest.mark.parametrize("name", UNIVERSAL)
def test_constant_logits_are_a_failure_and_not_nan(name):
    model = linear(np.zeros((16, 3)))
    made = craft(
        attacks.named(name, Threat()), model, chips_for(model), Threat(), Crafting(steps=2)
    )
    assert np.isfinite(made.delta).all()
    assert "never moved" in made.warning


@pytest.mark.parametrize("name", ["cosine_uap", "gd_uap_range", "deepfool_uap"])
def test_seeds_and_budgets_vmap(name):
    attack, model, batch = attacks.named(name, Threat()), linear(WEIGHTS, 1), random_batch(5, 4)

    def run(key, eps):
        return attack.step(attack.init(key, (4, 4, 1), eps), model, batch)[0].delta

    keys, budgets = jax.random.split(KEY, 2), jnp.array([0.01, 0.2])
    apart = list(map(jax.jit(run), keys, budgets, strict=True))
    np.testing.assert_allclose(jax.jit(jax.vmap(run))(keys, budgets), apart, atol=1e-5)


@pytest.mark.parametrize(("name", "halved_at"), [("fff", 300), ("gd_uap", 1)])
def test_saturated_perturbations_are_halved(name, halved_at):
    attack = getattr(attacks, name)(Threat(0.25), optax.sgd(0.0))
    state = replace(attack.init(KEY, (4, 4, 1)), delta=jnp.full((4, 4, 1), 0.25))
    step, sizes = jax.jit(attack.step), []
    for _ in range(halved_at + 1):
        state, _ = step(state, linear(WEIGHTS), random_batch(1, 4))
        sizes.append(float(state.delta.max()))
    assert sizes[-2:] == [0.25, 0.125]


def test_deepfool_has_its_closed_form_on_a_linear_model():
    image = np.full((4, 4, 1), 0.5, np.float32)
    bias = np.array([0.3, 0, -0.1]) - image.ravel() @ WEIGHTS
    normals, gaps = WEIGHTS[:, 1:] - WEIGHTS[:, :1], np.array([0.3, 0.4])
    lengths = np.linalg.norm(normals, axis=0)
    k = np.argmin(gaps / lengths)
    expected = 1.02 * (gaps[k] / lengths[k] + 1e-4) * normals[:, k] / lengths[k]
    change = attacks.deepfool(linear(WEIGHTS, bias), image, 0)
    np.testing.assert_allclose(change.ravel(), expected, atol=1e-6)
    assert not attacks.deepfool(linear(WEIGHTS, bias), image, 1).any()


def test_deepfool_matches_foolbox_on_the_same_weights():
    foolbox, torch = pytest.importorskip("foolbox"), pytest.importorskip("torch")
    model, images = models.create("toys:Flat", KEY, 4, CROP), random_batch(8).images
    conv, dense = jax.tree.map(
        lambda x: torch.tensor(np.array(x)), model.variables["params"]
    ).values()

    class Peer(torch.nn.Module):
        def forward(self, x):
            x = torch.conv2d(x, conv["kernel"].permute(3, 2, 0, 1), conv["bias"], stride=4).relu()
            return x.permute(0, 2, 3, 1).flatten(1) @ dense["kernel"] + dense["bias"]

    labels = np.array(model(images).logits.argmax(1), np.int64)
    peer = foolbox.PyTorchModel(Peer().eval(), (0, 1), device="cpu")
    x = torch.tensor(images).permute(0, 3, 1, 2)
    expected = foolbox.attacks.L2DeepFoolAttack(steps=10).run(peer, x, torch.tensor(labels)) - x
    ours = list(
        map(jax.jit(lambda x, y: attacks.deepfool(model, x, y)), images, labels, strict=True)
    )
    assert np.abs(ours).max() > 0.01
    np.testing.assert_allclose(ours, expected.permute(0, 2, 3, 1), atol=1e-5)


def test_deepfool_uap_stops_at_its_goal_or_says_that_it_did_not():
    model = linear(WEIGHTS[:, :2], [3, 0] - WEIGHTS[:, :2].sum(0) / 2)
    chips, settings = chips_for(model), Crafting(epochs=3)
    wide, narrow = (
        craft(attacks.deepfool_uap(threat), model, chips, threat, settings)
        for threat in (Threat(0.5), Threat(1e-4))
    )
    assert (wide.steps, wide.warning) == (1, None) and wide.fooled >= 0.8
    assert narrow.steps == 3 and "stopped at its limit" in narrow.warning


@pytest.mark.parametrize("count", [None, 5])
def test_clean_logits_that_are_at_hand_give_the_same_perturbation(count):
    model, threat = linear(WEIGHTS), Threat()
    chips, settings = chips_for(model), Crafting(steps=3, chips=count)
    logits, attack = np.asarray(model(chips.images).logits), attacks.cosine_uap(threat)
    own, given, wrong = (
        craft(attack, model, chips, threat, settings, clean=clean).delta
        for clean in (None, [logits], [logits + 3])
    )
    np.testing.assert_allclose(given, own, atol=1e-5)
    assert np.abs(wrong - own).max() > 0.01


def test_targeted_and_discriminative_attacks_choose_their_classes():
    # One pixel stands for each class, and a fourth for nothing.
    model, threat = linear(10 * np.eye(4, 3)), Threat(0.2)
    labels = np.arange(12) % 3
    images = (0.4 + 0.1 * np.eye(4)[labels]).reshape(-1, 2, 2, 1)
    chips = Chips(images, labels, tuple(map(str, range(12))), ("a", "b", "c"))

    def answers(attack):
        delta = craft(attack, model, chips, threat, Crafting(steps=60)).delta
        return np.asarray(model(chips.images + delta).logits.argmax(1))

    assert (answers(attacks.targeted(threat, 2)) == 2).all()
    moved = answers(attacks.discriminative(threat, move=[0]))
    assert (moved[labels == 0] != 0).all() and (moved == labels)[labels != 0].all()


def test_attacking_leaves_the_model_alone():
    model, chips = models.create("toys:Tiny", KEY, 3, CROP), toys.chips(4, side=CROP)
    before = jax.tree.map(np.array, model.variables)
    runs = [craft(attacks.df_uap(Threat()), model, chips, Threat()).delta for _ in range(2)]
    jax.tree.map(np.testing.assert_array_equal, model.variables, before)
    np.testing.assert_array_equal(*runs)


def test_smooth_uap_is_smooth_deepens_the_shadow_and_is_chosen_by_the_last_model():
    rng, eps = np.random.default_rng(0), np.float32(16 / 255)
    ensemble = tuple(linear(rng.normal(size=(64 * 64, 3)) / 64) for _ in range(3))
    scene = np.full((64, 64, 1), 0.5, np.float32)
    scene[4:24, 20:44], scene[32:52, 20:44] = 0.1, 1
    batch = random_batch(8, 64)
    batch, attack = replace(batch, images=batch.images * scene), attacks.smooth_uap(Threat())

    def crafted(ensemble):
        state = attack.init(KEY, (64, 64, 1))
        for _ in range(attack.steps):
            state, _ = compile_step(attack.step)(state, ensemble, batch)
        return np.asarray(state.delta), np.asarray(state.memory.deltas)

    delta, runs = crafted(ensemble[:2])
    assert np.corrcoef(delta[1:48].ravel(), delta[:47].ravel())[0, 1] > 0.7
    assert delta[8:20, 24:40].mean() < 0 < delta[:48, :12].mean() and abs(delta).max() <= eps
    judged = [objectives.cosine(ensemble[1], run, batch).mean() for run in runs]
    np.testing.assert_array_equal(delta, runs[np.argmin(judged)])
    np.testing.assert_array_equal(crafted(ensemble[::2])[1], runs)


def test_an_objective_that_returns_a_mean_is_refused():
    attack = attacks.universal(lambda *a: objectives.true_class(*a).mean(), Threat())
    with pytest.raises(InputError, match="one loss an image"):
        attack.step(attack.init(KEY, (4, 4, 1)), linear(WEIGHTS), random_batch(2, 4))


def test_controls_have_their_stated_distributions():
    eps = 16 / 255
    drawn = {
        name: attacks.control(name, KEY, (88, 88, 1), Threat(eps)) for name in attacks.CONTROLS
    }
    at_budget = {name: np.mean(np.abs(delta) == np.float32(eps)) for name, delta in drawn.items()}
    # The shares of a normal distribution beyond three deviations, and beyond half of one.
    assert at_budget["gaussian"] == pytest.approx(0.0027, abs=0.002)
    assert at_budget["smooth"] == pytest.approx(0.62, abs=0.1)
    deviations = [drawn[name].std() / eps for name in ("uniform", "gaussian", "sign")]
    np.testing.assert_allclose(deviations, [3**-0.5, 1 / 3, 1], rtol=0.03)
    assert (drawn["offset_up"] == eps).all() and (drawn["offset_down"] == -eps).all()
    assert np.corrcoef(drawn["smooth"][1:].ravel(), drawn["smooth"][:-1].ravel())[0, 1] > 0.9
    for name in attacks.CONTROLS:
        delta = np.asarray(attacks.control(name, KEY, (88, 88, 1), Threat(eps, "l2")))
        assert np.sqrt((delta**2).mean()) == pytest.approx(eps, rel=1e-4)


def test_the_regions_find_each_channels_shadow_in_an_oblong_chip():
    chip = np.full((30, 60, 2), [0.2, 0.6], np.float32)
    chip[5:15, 40:55, 0] = chip[15:25, 5:20, 1] = 0.05
    found = np.asarray(regions(chip))
    assert found[[10, 20], [47, 12]].tolist() == [[-1, 1], [1, -1]]


def vehicle_chip():
    """The shadow's centre is in row 20, and the target's in row 50."""
    chip = np.full((88, 88, 1), 0.2, np.float32)
    chip[10:31, 34:55], chip[42:59, 34:55] = 0.05, 0.8
    return chip


def test_the_layout_is_a_dark_patch_on_bright_ground_with_stripes_in_front():
    found = np.asarray(layout(vehicle_chip(), 16 / 255))[..., 0]
    assert (found[10:38, 34:55] == -1).all() and (found[44:50, 38:50] == -0.5).all()
    assert (found[:60, :24] == 1).all() and (found[:60, 65:] == 1).all()
    front = found[66:]
    np.testing.assert_array_equal(front[1:, 1:], front[:-1, :-1])
    np.testing.assert_array_equal(front[:, 2:], -front[:, :-2])
    assert (np.asarray(layout(vehicle_chip(), 8 / 255))[66:] == 1).all()


def test_the_layout_turns_with_each_channel_and_is_zero_with_no_shadow():
    chip = vehicle_chip()
    channels = np.c_[chip, 3 * np.rot90(chip), np.maximum(chip, 0.2), 0 * chip]
    found = np.asarray(layout(channels, 8 / 255))
    assert (found[..., 1] == np.rot90(found[..., 0])).mean() > 0.995
    assert found[..., 0].any() and not found[..., 2:].any()


def test_the_compiled_step_refuses_grey_levels():
    attack, batch = attacks.df_uap(Threat()), random_batch(2, 4)
    with pytest.raises(InputError, match="Divide"):
        compile_step(attack.step)(
            attack.init(KEY, (4, 4, 1)), linear(WEIGHTS), Batch(255 * batch.images, batch.labels)
        )
