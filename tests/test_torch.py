"""A user's PyTorch module gives, through the bridge, what PyTorch gives."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from toys import CROP, overriding, results

from fbua_jax import InputError, data, models, train
from fbua_jax.attacks.gradient import loss_gradient

torch = pytest.importorskip("torch")
torch_toys = pytest.importorskip("torch_toys")

BATCH, KEY = toys.random_batch(6), jax.random.key(0)
LABELS = torch.tensor(BATCH.labels).long()


def tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2)


def test_three_channels_a_softmax_and_the_image_gradient():
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    model = models.create("torch_toys:colour_softmax", KEY, 3, CROP, torch_mean=mean, torch_std=std)
    x = tensor(BATCH.images).requires_grad_()
    fed = (x - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    scores = torch_toys.colour_softmax().eval()(fed).log()
    torch.nn.functional.cross_entropy(scores, LABELS, reduction="sum").backward()
    np.testing.assert_allclose(model(BATCH.images).logits, scores.detach(), atol=1e-5)
    found = jax.jit(loss_gradient)(model, BATCH, BATCH.images)
    np.testing.assert_allclose(found, x.grad.permute(0, 2, 3, 1), atol=1e-6)


def test_weight_gradients_and_running_statistics():
    model, module = models.create("torch_toys:build", KEY, 3, CROP), torch_toys.build().train()
    _, gradient, statistics = train.gradients(model.apply, 0, model.variables, KEY, BATCH)
    torch.nn.functional.cross_entropy(module(tensor(BATCH.images)), LABELS).backward()
    for name, value in module.named_parameters():
        # A bias before a norm has no gradient, so both sides hold only a long sum's rounding.
        np.testing.assert_allclose(gradient[name], value.grad, atol=2e-5)
    for name, value in statistics["batch_stats"].items():
        np.testing.assert_allclose(value, module.state_dict()[name], atol=1e-6)
    untouched = torch_toys.build().eval()(tensor(BATCH.images)).detach()
    np.testing.assert_allclose(model(BATCH.images).logits, untouched, atol=1e-6)


def test_the_gradient_meets_the_dropout_of_its_own_forward_pass():
    model = models.create("torch_toys:dropping", KEY, 3, CROP)

    def summed(params):
        variables = model.variables | {"params": params}
        logits = model.apply.train(variables, BATCH.images, keys=KEY[None])[0].logits
        return logits.sum(), logits

    gradient, logits = jax.grad(summed, has_aux=True)(model.variables["params"])
    assert (logits == 0).any()
    np.testing.assert_allclose(gradient["4.bias"], 2 * (logits != 0).sum(0))


def test_a_wrong_size_or_class_count_is_named():
    with pytest.raises(InputError, match=r"--crop.*--resize.*--pad.*--size"):
        models.build("torch_toys:build", 3, 24)
    with pytest.raises(InputError, match="gives 3 scores"):
        models.build("torch_toys:build", 4, CROP)


def test_a_checkpoint_of_an_awkward_module_on_two_devices(fbua, shortcut_folder, tmp_path):
    module = torch_toys.Awkward(num_classes=3)
    module.order = torch.tensor([2, 0, 1])
    state = {f"module.{name}": value for name, value in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pt")
    arguments = overriding(
        *["harden", "--model", "torch_toys:Awkward", "--weights", tmp_path / "last.pt"],
        *["--data", shortcut_folder, "--crop", CROP, "--only", "per_image", "--epochs", 1],
        *["--defence", "pgd", "--out", tmp_path],
    )
    two, tests = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, Path(__file__).parent
    command = [sys.executable, "-m", "fbua_jax", *arguments]
    subprocess.run(command, env=two, cwd=tests, check=True, timeout=200)
    module.eval()
    answers = module(tensor(data.read(shortcut_folder, crop=CROP).split("test").images))["logits"]
    with np.load(tmp_path / "predictions.npz") as saved:
        np.testing.assert_array_equal(answers.argmax(1), saved["test_predictions"][0])
    status, _, progress = fbua(*arguments)
    assert status == 0 and "finished" not in progress


def test_the_manuals_round_trip(fbua, shortcut_folder, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/pytorch.md").read_text("utf-8")
    source, reloading = re.findall(r"```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = source.replace("88", str(CROP)).replace("CLASSES = 10", "CLASSES = 3")
    Path("sar_net.py").write_text(source, "utf-8")
    subprocess.run([sys.executable, "sar_net.py", shortcut_folder], check=True)
    small = "--data", shortcut_folder, "--crop", CROP, "--only", "controls", "--eps", "32/255"
    for line in re.findall(r"^fbua (.* --.*)", page.replace("\\\n", " "), re.M):
        status, _, errors = fbua(*overriding(*shlex.split(line), *small))
        assert status == 0, errors
    before, after = (
        max(float(row["value"]) for row in results(out, metric="fooling", condition=""))
        for out in (Path("runs/before"), Path("runs/after"))
    )
    assert after < before / 2
    names, test = {}, data.read(shortcut_folder, crop=CROP).split("test")
    exec(reloading, names)
    with np.load("runs/hardened/predictions.npz") as saved:
        answers = names["model"](tensor(test.images)).argmax(1)
        np.testing.assert_array_equal(answers, saved["test_predictions"][1])
    assert models.load("runs/hardened", allow=["sar_net:build"]).classes == test.classes
