"""Time the input gradient from an ONNX file beside the same model in PyTorch, on an idle machine.

As in `speed.py`, each side has a process of its own and they take turns. `--check` times nothing,
and compares scores and gradients for the files of both of PyTorch's exporters.
"""

import copy
import statistics
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import sides
import tyro
from sides import Ready, Run, Task

Name = Literal[
    "resnet18",
    "efficientnet_b0",
    "mobilenet_v3_large",
    "shufflenet_v2_x1_0",
    "convnext_tiny",
    "vit_s_16",
]
Setting = Literal["eager", "folded", "compiled"]
_CLASSES = 10
_CHECKED = 2  # images
_PREPARED: dict[str, Run] = {}  # in PyTorch's process: one model, in each setting
# As shares of the length of the expected array. In a gradient, rounding flips a few ReLUs.
_TOLERANCES = {"scores": 1e-4, "gradients": 2e-2}


def main(
    models: tuple[Name, ...] = get_args(Name),
    size: int = 224,
    batch: int = 8,
    rounds: int = 3,
    settings: tuple[Setting, ...] = get_args(Setting),
    check: bool = False,
) -> None:
    """Print a Markdown table of milliseconds an image: the median of the rounds.

    Args:
        models: torchvision's architectures, with random weights.
        size: The side of the colour images.
        batch: Images a step.
        rounds: Turns that each side gets.
        settings: Of PyTorch, each on top of those before it: as built; channels last, with batch
            norms folded; under `torch.compile`. The fastest counts.
        check: Print the errors of both exporters' files, and no times.
    """
    rng, count = np.random.default_rng(0), _CHECKED if check else batch
    images = rng.random((count, size, size, 3), np.float32)
    tasks = [Task("gradient", name, images, rng.integers(_CLASSES, size=count)) for name in models]
    with tempfile.TemporaryDirectory() as folder, sides.process() as ours, sides.process() as peer:
        ours(_start)

        def exported(task: Task, dynamo: bool) -> tuple:
            file = Path(folder, f"{task.model}-{dynamo}.onnx")
            scores, gradients = peer(_export, task, file, dynamo)
            return task, file, gradients, scores if check else None

        if check:
            print("| Model | Exporter | Scores' error | Gradient's error |\n" + "|---" * 4 + "|")
            for task in tasks:
                for dynamo in False, True:
                    errors = ours(_open, *exported(task, dynamo))
                    found = " | ".join(f"{x:.0e}" for x in errors.values())
                    print(f"| {task.model} | dynamo={dynamo} | {found} |", flush=True)
            return
        print("| Model | Ours | PyTorch | Speed-up | PyTorch's setting |\n" + "|---" * 5 + "|")
        gains = []
        for task in tasks:
            with ThreadPoolExecutor() as pool:  # both sides compile at once, before any timing
                opening = pool.submit(ours, _open, *exported(task, dynamo=False))
                peer(_prepare, task, settings)
                opening.result()
            best = peer(_fastest)
            mine, theirs = sides.in_turns([ours, peer], rounds)
            gains.append(theirs / mine)
            times = f"{mine:.2f} | {theirs:.2f} | {gains[-1]:.2f}×"
            print(f"| {task.model} | {times} | {best.setting} |", flush=True)
        print(f"| geometric mean | | | {statistics.geometric_mean(gains):.2f}× | |")


def _start() -> None:
    import jax_side

    jax_side.start("gradient")


def _open(
    task: Task, file: Path, gradients: np.ndarray, scores: np.ndarray | None
) -> dict[str, float]:
    """Open the file as an audit does, check it, and keep its gradient as this side's work."""
    from fbua_jax import Batch, evaluate, models
    from fbua_jax.attacks.gradient import loss_gradient
    from fbua_jax.core.devices import replicate
    from fbua_jax.models.external.interface import Feeding
    from fbua_jax.models.external.onnx import open_onnx
    from fbua_jax.settings import Preprocessing

    size, sample = task.images.shape[1], task.images[:_CHECKED]
    feeding = Feeding(Preprocessing(crop=size, channels=3))
    external = open_onnx(file, feeding, tuple(map(str, range(_CLASSES))), sample)
    assert external.model, external.no_gradient
    model = replicate(models.freeze(external.model))
    gradient = evaluate.runner(lambda model, b: loss_gradient(model, b, b.images), model)
    # `runner` works in whole calls, so the batch is repeated to fill them.
    count = len(task.images) + -len(task.images) % evaluate.call_size(model, size, size)
    rows = np.arange(count) % len(task.images)
    batch = Batch(task.images[rows], np.int32(task.labels[rows]))
    pairs = {"gradients": (gradient(batch)[:_CHECKED], gradients)}
    if scores is not None:
        np.testing.assert_allclose(external.predict(sample), scores, atol=1e-3 * abs(scores).max())
        pairs = {"scores": (evaluate.predictor(model)(sample), external.predict(sample)), **pairs}
    errors = {name: np.linalg.norm(a - b) / np.linalg.norm(b) for name, (a, b) in pairs.items()}
    assert all(errors[name] < _TOLERANCES[name] for name in errors), (task.model, errors)
    sides.keep_fastest({"": lambda: lambda: len(gradient(batch))})
    return errors


def build(name: str, images: np.ndarray) -> Any:
    """With random gains, so that none hides a layer, and the images' own batch statistics."""
    import torch
    from torchvision import models

    torch.manual_seed(0)
    if name == "vit_s_16":
        model = models.VisionTransformer(images.shape[1], 16, 12, 6, 384, 1536, 0, 0, _CLASSES)
    else:
        model = models.get_model(name, num_classes=_CLASSES)
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight.data += 0.1 * torch.randn_like(weight)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.from_numpy(images).permute(0, 3, 1, 2)], model)
    return model.eval()


def _gradient(model: Any, x: Any, y: Any) -> Any:
    import torch

    x = x.detach().requires_grad_()
    loss = torch.nn.functional.cross_entropy(model(x), y, reduction="sum")
    return torch.autograd.grad(loss, x)[0]


def _export(task: Task, file: Path, dynamo: bool) -> tuple[np.ndarray, np.ndarray]:
    """Write the file, for one image at a time. Returns PyTorch's scores and gradients."""
    import torch

    model = build(task.model, task.images[:_CHECKED])
    x, y = torch.from_numpy(task.images[:_CHECKED]).permute(0, 3, 1, 2), task.labels[:_CHECKED]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x[:1].contiguous(),), file, dynamo=dynamo, verbose=False)
    gradients = _gradient(model, x, torch.from_numpy(y)).permute(0, 2, 3, 1)
    return model(x).detach().numpy(), gradients.numpy()


def _prepare(task: Task, settings: tuple[Setting, ...]) -> None:
    import torch
    import torch_side

    torch.set_flush_denormal(True)
    torch.compiler.reset()
    plain = build(task.model, task.images[:_CHECKED])
    for setting in settings:
        arguments = torch_side.configured(copy.deepcopy(plain), task, setting)
        _PREPARED[setting] = lambda arguments=arguments: len(_gradient(*arguments))
        _PREPARED[setting]()


def _fastest() -> Ready:
    return sides.keep_fastest({name: lambda run=run: run for name, run in _PREPARED.items()})


if __name__ == "__main__":
    tyro.cli(main)
