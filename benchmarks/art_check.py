"""Attack a saved built-in classifier with ART's universal attacks, as a check on our audit:
`python benchmarks/art_check.py --model DIR --mstar DIR`."""

from pathlib import Path

import numpy as np
import torch
import tyro
from art.attacks.evasion import UniversalPerturbation
from art.estimators.classification import PyTorchClassifier
from jax_side import weights_in_order
from torch_twins import load_weights, twin

from fbua_jax import data, models
from fbua_jax.settings import parse_eps


def main(model: Path, mstar: Path, eps: str = "16/255", chips: int = 200, passes: int = 2) -> None:
    """Print test accuracy under each perturbation, made on so many training chips."""
    ours, budget = models.load(model, frozen=False), parse_eps(eps)
    name, size = models.network_of(ours).architecture, models.network_of(ours).size
    module = load_weights(twin(name, size), size, weights_in_order(ours)).requires_grad_(False)
    shape, loss = (1, size, size), torch.nn.CrossEntropyLoss()
    victim = PyTorchClassifier(module, loss, shape, len(ours.classes), clip_values=(0, 1))
    train, test = (data.read(mstar, crop=size).split(part) for part in ("train", "test"))
    rows = np.random.default_rng(0).permutation(len(train))[:chips]
    inner_attacks = {
        "fgsm": {"eps": budget},
        "pgd": {"eps": budget, "eps_step": budget / 4, "max_iter": 8, "verbose": False},
        "deepfool": {"max_iter": 10, "epsilon": 0.02, "verbose": False},
    }

    def accuracy(delta: np.ndarray | int) -> str:
        images = np.clip(np.moveaxis(test.images, 3, 1) + delta, 0, 1).astype(np.float32)
        return f"{np.mean(victim.predict(images).argmax(1) == test.labels):.1%}"

    print("clean", accuracy(0))
    for inner, settings in inner_attacks.items():
        attack = UniversalPerturbation(victim, inner, settings, 0, passes, budget, verbose=False)
        attack.generate(np.moveaxis(train.images[rows], 3, 1))
        print(inner, accuracy(attack.noise), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
