"""Opening a PyTorch module: its habits, its checkpoints, and what a gradient costs."""

import argparse
import collections
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fbua_jax import InputError, models, train
from fbua_jax.core.types import Batch
from fbua_jax.models.external.formats import what_is
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.plugin import is_torch, make_plugin
from fbua_jax.settings import Preprocessing

torch = pytest.importorskip("torch")
torch_toys = pytest.importorskip("torch_toys")
open_torch = pytest.importorskip("fbua_jax.models.external.torch_open").open_torch
nn, Affine = torch.nn, torch_toys.Affine

FEEDING = Feeding(Preprocessing(crop=(2, 3)))
IMAGES = np.random.default_rng(0).random((5, 2, 3, 1), np.float32)
BATCH, KEY = Batch(IMAGES, np.array([0, 1, 2, 0, 1])), jax.random.key(0)
gradients = jax.jit(train.gradients, static_argnums=(0, 1))
WEIGHT = Affine().layer.weight.detach().numpy()


def opened(module, classes="abc", weights=None, feeding=FEEDING, images=IMAGES):
    return open_torch(module, feeding, tuple(classes), images, weights)


def answers(module, images=IMAGES):
    return module(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()


def last_logit_gradient(model, images):
    return jax.grad(lambda x: model(x).logits[:, -1].sum())(images)


def jacobian(images, weight=WEIGHT):
    """[..., classes, pixels] of `Affine`, in closed form."""
    pixels = images.reshape(*images.shape[:-3], 6) - 0.5
    return (1 - np.tanh(pixels @ weight.T) ** 2)[..., None] * weight


def test_the_callers_module_and_generator_are_left_alone():
    module = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), Affine()).double().train()
    module[0].bias.requires_grad_(False)
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    external = opened(module)
    first, variables = external.predict(IMAGES), external.model.variables
    _, gradient, statistics = gradients(external.model.apply, 0, variables, KEY, BATCH)
    params = jax.tree.map(jnp.subtract, variables["params"], gradient)
    trained = external.with_variables({"params": params, **statistics})
    exported, files = trained.export()

    np.testing.assert_allclose(answers(exported), trained.predict(IMAGES), atol=1e-6)
    assert abs(trained.predict(IMAGES) - first).max() > 0.01
    np.testing.assert_array_equal(external.predict(IMAGES), first)
    assert trained.fingerprint != external.fingerprint == opened(module).fingerprint
    assert list(files) == ["model.safetensors"] and not external.random
    assert module.training and torch.equal(state, torch.get_rng_state())
    for kept in module, exported:
        assert [p.requires_grad for p in kept.parameters()] == [True, False, True, True]
    assert all(torch.equal(x, before[key]) for key, x in module.state_dict().items())


def test_the_fingerprint_follows_code_and_feeding():
    others = [
        opened(Affine()),
        opened(Affine(end=torch.sin)),
        opened(Affine(), feeding=replace(FEEDING, mean=(0.1,))),
        opened(Affine(noise=0.1)),
        opened(Affine(noise=0.2)),
    ]
    assert len({other.fingerprint for other in others}) == len(others)
    assert opened(Affine(noise=0.2)).fingerprint == others[-1].fingerprint


def test_two_bands_enlarged_and_normalised():
    images = np.concatenate([IMAGES, 1 - IMAGES], 3)
    feeding = Feeding(Preprocessing(crop=(2, 3), channels=2), (3, 5), (0.1, 0.2), (0.5,))
    external = opened(Affine(30), feeding=feeding, images=images)
    x = torch.tensor(images).permute(0, 3, 1, 2)
    x = nn.functional.interpolate(x, (3, 5), mode="bilinear", align_corners=True)
    expected = Affine(30)((x - torch.tensor([0.1, 0.2])[:, None, None]) / 0.5).detach()
    np.testing.assert_allclose(external.predict(images), expected, atol=1e-5)
    np.testing.assert_allclose(external.model(images).logits, expected, atol=1e-5)


def test_a_saturated_sigmoid_is_two_classes_and_keeps_its_gradient():
    module = Affine(outputs=1, end=torch.sigmoid, gain=1000)
    external = opened(module, "ab")
    assert set(answers(module).ravel().round(6)) == {0, 1} and "'b'" in external.notes[0]
    np.testing.assert_array_equal(external.predict(IMAGES).argmax(1), answers(module)[:, 0] > 0.5)
    found = last_logit_gradient(external.model, IMAGES).reshape(5, 6)
    np.testing.assert_allclose(found, module.layer.weight.detach().expand(5, 6), rtol=1e-5)


def test_a_small_logit_is_not_taken_for_a_probability(tmp_path):
    external = opened("torch_toys:faint_logit", "ab")
    assert external.predict(IMAGES).argmax(1).all()
    models.save(external.model, tmp_path)
    loaded = models.load(tmp_path, allow=["torch_toys:faint_logit"])
    np.testing.assert_allclose(loaded(IMAGES).logits[:, 1:], answers(torch_toys.faint_logit()))


def test_a_random_module_gets_fresh_draws_and_an_averaged_gradient():
    external = opened(Affine(end=torch.square, noise=1))
    images = np.full((400, 2, 3, 1), 0.5, np.float32)
    run = jax.jit(lambda x: external.model(x).logits)
    assert external.random and (external.predict(IMAGES) != external.predict(IMAGES)).all()
    assert (run(IMAGES) != run(IMAGES)).all()
    # One draw gives 2 (w · noise) w, and the mean of eight has an eighth of its variance.
    found = last_logit_gradient(external.model, images).reshape(400, 6)
    one_draw = 4 * (WEIGHT[-1] ** 2).sum() * WEIGHT[-1] ** 2
    np.testing.assert_allclose(found.var(0), one_draw / 8, rtol=0.25)


def test_randomness_behind_a_saturated_sigmoid_is_noticed():
    assert opened(Affine(outputs=1, end=torch.sigmoid, gain=1e6, noise=1e-3), "ab").random


class Watched(Affine):
    """Keeps a weak reference to a tensor that lives as long as each call's graph."""

    saved = []  # noqa: RUF012

    def forward(self, x):
        ones = torch.ones(1)
        self.saved.append(weakref.ref(ones))
        return super().forward(x) * ones

    @classmethod
    def graphs(cls):
        return sum(tensor() is not None for tensor in cls.saved)


STACK = np.stack([IMAGES, 1 - IMAGES, IMAGES / 2])


def by_map(model):
    return jax.lax.map(lambda x: last_logit_gradient(model, x), STACK)


def by_vmap(model):
    return jax.vmap(last_logit_gradient, (None, 0))(model, STACK)


def through_scan(model):
    return jax.grad(lambda x: jax.lax.map(model, x).logits[..., -1].sum())(STACK)


def by_jacobian(model):
    rows = jax.vmap(jax.jacrev(lambda x: model(x).logits.sum(0)))(STACK)
    return rows[:, -1]


@pytest.mark.parametrize("differentiate", [by_map, by_vmap, through_scan, by_jacobian])
def test_an_input_gradient_takes_one_forward_pass_and_leaves_no_graph(differentiate):
    model = opened(Watched()).model
    Affine.calls = 0
    found = np.reshape(jax.jit(differentiate)(model), (3, 5, 6))
    np.testing.assert_allclose(found, jacobian(STACK)[..., -1, :], atol=1e-5)
    assert (Affine.calls, Watched.graphs()) == (3, 0)


def test_several_cotangents_and_a_weight_gradient_take_one_forward_pass_each():
    model = opened(Watched()).model
    Affine.calls = 0
    rows = jax.jit(jax.jacrev(lambda x: model(x[None]).logits[0]))(IMAGES[0])
    np.testing.assert_allclose(rows.reshape(3, 6), jacobian(IMAGES[0]), atol=1e-5)
    jax.block_until_ready(gradients(model.apply, 0, model.variables, KEY, BATCH))
    assert (Affine.calls, Watched.graphs()) == (2, 0)


def test_graphs_that_nobody_claims_are_bounded_and_made_again():
    model = opened(Watched()).model
    forward = jax.jit(lambda x: jax.vjp(lambda x: model(x).logits[:, -1].sum(), x))
    pull_backs = [jax.block_until_ready(forward(IMAGES * k / 50))[1] for k in range(50)]
    assert Watched.graphs() <= 32
    for k in 1, 49, 49:
        found = pull_backs[k](np.float32(1))[0].reshape(5, 6)
        np.testing.assert_allclose(found, jacobian(IMAGES * k / 50)[:, -1], atol=1e-5)
    retrained = replace(model, variables=jax.tree.map(np.negative, model.variables))
    np.asarray(retrained(IMAGES).logits)
    assert Watched.graphs() == 0


def test_threads_with_different_weights_do_not_mix():
    external, gradient = opened(Affine()), jax.jit(last_logit_gradient)

    def check(gain):
        variables = jax.tree.map(lambda x: gain * x, external.model.variables)
        model = external.with_variables(variables).model
        for _ in range(20):
            found = gradient(model, IMAGES).reshape(5, 6)
            np.testing.assert_allclose(found, jacobian(IMAGES, gain * WEIGHT)[:, -1], atol=1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [1, 2, -1]))


def test_weights_edited_in_place_take_effect():
    model = opened(Affine()).model
    model = replace(model, variables=jax.tree.map(np.array, model.variables))
    first = np.array(model(IMAGES).logits)
    model.variables["params"]["layer.weight"] *= -1
    np.testing.assert_allclose(model(IMAGES).logits, -first, atol=1e-6)


def state(gain, prefix=""):
    return {prefix + key: x for key, x in Affine(gain=gain).state_dict().items()}


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


EXTRAS = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "curve": np.zeros(2)}
AVERAGE = {"n_averaged": torch.tensor(3)}
CHECKPOINTS = {
    "timm": ({"state_dict": state(1), "state_dict_ema": state(2, "module."), **EXTRAS}, "EMA"),
    "torchvision": ({"model": state(1), "model_ema": state(2, "module.") | AVERAGE}, "EMA"),
    "lightning": (
        {
            "state_dict": state(2, "net._orig_mod.") | {"loss.weight": torch.ones(3)},
            "hyper_parameters": collections.defaultdict(list, a=[1]),
            **EXTRAS,
        },
        "'state_dict.net'",
    ),
    "lightning_ema": ({"state_dict": state(1, "model.") | state(2, "ema.module.")}, "EMA"),
    "compiled": (state(2, "_orig_mod.module."), ""),
}


@pytest.mark.parametrize("maker", CHECKPOINTS)
def test_checkpoints_load_with_no_code_run(maker, tmp_path):
    checkpoint, note = CHECKPOINTS[maker]
    torch.save(checkpoint | {"trap": Trap(tmp_path / "ran")}, tmp_path / "last.ckpt")
    external = opened(Affine(gain=0), weights=tmp_path / "last.ckpt")
    np.testing.assert_allclose(external.predict(IMAGES), answers(Affine(gain=2)), atol=1e-6)
    assert note in " ".join(external.notes) and not (tmp_path / "ran").exists()
    assert "--weights" in what_is(tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (state(1), {"_use_new_zipfile_serialization": False}, "old, non-zip.*torch.save"),
        (Affine(), {}, "not a state dict"),
        ({"teacher": state(1), "student": state(2)}, {}, "'student' and 'teacher'"),
        ({"model": state(1) | {"deeper.weight": torch.ones(3)}}, {}, "does not fit.*deeper"),
        (Affine(outputs=4).state_dict(), {}, "does not fit.*size mismatch"),
    ],
)
def test_checkpoints_that_cannot_be_used_are_named(content, options, message, tmp_path):
    torch.save(content, tmp_path / "last.pt", **options)
    with pytest.raises(InputError, match=message):
        opened(Affine(), weights=tmp_path / "last.pt")


def test_a_lazy_module_takes_its_shapes_from_the_weights(tmp_path):
    trained, colour = torch_toys.lazy().eval(), IMAGES.repeat(3, 3)
    expected = answers(trained, colour)
    torch.save(trained.state_dict(), tmp_path / "lazy.pt")
    external = opened("torch_toys:lazy", weights=tmp_path / "lazy.pt")
    np.testing.assert_allclose(external.predict(IMAGES), expected, atol=1e-6)
    untouched = torch_toys.lazy()
    assert opened(untouched).model and untouched[1].has_uninitialized_params()
    models.save(external.model, tmp_path)
    loaded = models.load(tmp_path, allow=["torch_toys:lazy"])
    np.testing.assert_allclose(loaded(IMAGES).logits, expected, atol=1e-6)


def test_complex_parameters_get_their_gradient():
    module = torch_toys.Complex()
    model = opened(module).model
    _, gradient, _ = gradients(model.apply, 0, model.variables, KEY, BATCH)
    logits = module(torch.tensor(IMAGES))
    nn.functional.cross_entropy(logits, torch.tensor(BATCH.labels)).backward()
    np.testing.assert_allclose(
        gradient["weight"], torch.view_as_real(module.weight.grad), atol=1e-5
    )


def test_an_exported_program_with_a_fixed_batch():
    program = torch.export.export(Affine().eval(), (torch.zeros(2, 1, 2, 3),))
    external = opened(program)
    assert is_torch(program)
    np.testing.assert_allclose(external.predict(IMAGES), answers(Affine()), atol=1e-6)
    found = last_logit_gradient(external.model, IMAGES).reshape(5, 6)
    np.testing.assert_allclose(found, jacobian(IMAGES)[:, -1], atol=1e-5)
    with pytest.raises(InputError, match="--resize 2 3"):
        opened(program, feeding=Feeding(Preprocessing(crop=4)), images=None)


@pytest.mark.parametrize("end", [torch.detach, lambda x: torch.tensor(x.numpy())])
def test_a_module_with_no_gradient_says_so_and_still_predicts(end):
    external = opened(Affine(end=end))
    assert external.model is None and external.no_gradient
    np.testing.assert_allclose(
        external.predict(IMAGES), answers(Affine(end=abs)) * np.sign(answers(Affine())), atol=1e-6
    )


@pytest.mark.parametrize(
    "end",
    [
        lambda x: [{"boxes": row, "labels": row, "scores": row} for row in x],
        lambda x: (x[..., None].expand(-1, -1, 100), [x]),
    ],
)
def test_a_detector_is_named(end):
    with pytest.raises(InputError, match="looks like a detector"):
        opened(Affine(end=end))


def test_a_module_whose_copy_would_run_the_original_is_refused():
    module = Affine()
    module.forward = lambda x: module.layer(x.flatten(1))
    with pytest.raises(InputError, match="cannot be copied"):
        opened(module)


def test_a_plugin_is_built_once_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    plugin = make_plugin("torch_toys:lazy", 3)
    assert plugin.kind == "torch" and opened(plugin).predict(IMAGES).shape == (5, 3)
    assert make_plugin("torch_toys:build", 3).kind == "torch"
    assert torch.equal(before, torch.get_rng_state())
