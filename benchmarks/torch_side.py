"""PyTorch's side of the benchmark: eager, channels-last, fused optimisers, denormals flushed."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

EPS = 16 / 255


def _tensor(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def prepare(work: str, model: nn.Module, images: np.ndarray, labels: np.ndarray) -> Callable:
    """A function that does some of the work and returns the images done."""
    torch.set_flush_denormal(True)
    x, y = _tensor(images), torch.from_numpy(labels).long()
    training = work == "training"
    model = model.to(memory_format=torch.channels_last).train(training).requires_grad_(training)
    delta = torch.zeros_like(x[:1], requires_grad=True)
    if training:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    else:
        optimizer = torch.optim.Adam([delta], 0.1, fused=True)

    def run() -> int:
        optimizer.zero_grad()
        if training:
            cross_entropy(model(x), y, label_smoothing=0.1).backward()
        else:
            (-cross_entropy(model((x + delta).clamp(0, 1)), y)).backward()
        optimizer.step()
        delta.data.clamp_(-EPS, EPS)
        return len(x)

    return run


@torch.no_grad()
def logits(model: nn.Module, images: np.ndarray) -> np.ndarray:
    return model.eval()(_tensor(images)).numpy()
