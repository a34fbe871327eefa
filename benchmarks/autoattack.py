"""Run our AutoAttack and `pyautoattack` on the same chips, each from a cold start:
`python benchmarks/autoattack.py --model DIR [DIR ...] --data DIR`."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from sides import process

from fbua_jax.settings import Norm, parse_eps


def ours(folder: Path, images: np.ndarray, labels: np.ndarray, eps: float, norm: Norm) -> tuple:
    """The whole audit, with its compiling, its checks and its report."""
    import fbua_jax

    fbua_jax.split_cores()
    began, data = time.perf_counter(), {"test": (images, labels)}
    result = fbua_jax.audit(folder, data, eps=eps, norm=norm, only="per_image")
    (case,) = result.summary["models"][0]["rungs"]["per_image"].values()
    return case["accuracy"]["value"], time.perf_counter() - began


def theirs(twin_of: tuple, images: np.ndarray, labels: np.ndarray, eps: float, norm: Norm) -> tuple:
    """The reference, on a twin with frozen weights, in the faster memory layout."""
    import torch
    from pyautoattack import AutoAttack
    from torch_twins import load_weights, twin

    name, size, weights = twin_of
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_flush_denormal(True)
    module = load_weights(twin(name, size), size, weights).requires_grad_(False).to(device)
    module = module.to(memory_format=torch.channels_last)
    x, y = torch.tensor(images).permute(0, 3, 1, 2).to(device), torch.tensor(labels).to(device)
    radius = eps * images[0].size ** 0.5 if norm == "l2" else eps
    began = time.perf_counter()
    attack = AutoAttack(module, norm=norm.capitalize(), eps=radius, seed=0, device=device)
    answers = attack.run_standard_evaluation(x.contiguous(), y.long())[1]
    return (answers == y).float().mean().item(), time.perf_counter() - began


def prepared(folder: Path, data: Path, chips: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """A model's weights, and the test chips that `--limit` picks."""
    from jax_side import weights_in_order

    import fbua_jax
    from fbua_jax.evaluate.metrics import balanced_sample

    model = fbua_jax.models.load(folder, frozen=False)
    network = fbua_jax.models.network_of(model)
    test = fbua_jax.data.read(data, crop=network.size).split("test")
    rows = balanced_sample(test.labels, chips, 0)
    twin_of = network.architecture, network.size, weights_in_order(model)
    return twin_of, np.array(test.images[rows]), test.labels[rows]


def main(
    model: tuple[Path, ...], data: Path, eps: str = "8/255", norm: Norm = "linf", chips: int = 100
) -> None:
    """Print each side's robust accuracy and time."""
    print("| Model | Ours | Reference | Our time | Its time | Ratio |\n|---|--:|--:|--:|--:|--:|")
    for folder in model:
        with process() as run:
            twin_of, images, labels = run(prepared, folder, data, chips)
        found = []
        for side, subject in (ours, folder), (theirs, twin_of):
            with process() as run:
                found.append(run(side, subject, images, labels, parse_eps(eps), norm))
        (mine, my_time), (other, its_time) = found
        times = f"{my_time:.0f} s | {its_time:.0f} s | {its_time / my_time:.1f}"
        print(f"| {folder.name} | {mine:.1%} | {other:.1%} | {times} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
