"""PyTorch modules as users write them."""

import torch
from torch import nn


def build(channels=1, end=nn.Identity):
    torch.manual_seed(0)
    body = nn.Conv2d(channels, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(4 * 7 * 7, 3), end())


def colour_softmax():
    return build(3, lambda: nn.Softmax(1))


def dropping():
    return build(1, nn.Dropout)


class Awkward(nn.Module):
    """Unseeded, with a large weight, a table of integers, a frozen norm and a dictionary."""

    def __init__(self, *, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(256, 2048), nn.BatchNorm1d(2048))
        self.head = nn.Linear(2048, num_classes)
        self.register_buffer("order", torch.arange(num_classes))

    def train(self, mode=True):
        super().train(mode)
        self.body.eval()

    def forward(self, x):
        return {"features": x, "logits": self.head(self.body(x))[:, self.order]}


class Affine(nn.Module):
    """`end` of a linear function of the pixels. The class counts the calls of all its copies."""

    calls = 0

    def __init__(self, pixels=6, outputs=3, end=torch.tanh, gain=1.0, noise=0.0):
        super().__init__()
        self.layer, self.end, self.noise = nn.Linear(pixels, outputs), end, noise
        weight = torch.randn(outputs, pixels, generator=torch.Generator().manual_seed(0))
        self.layer.load_state_dict({"weight": gain * weight, "bias": torch.zeros(outputs)})

    def forward(self, x):
        Affine.calls += 1
        x = x + self.noise * torch.randn_like(x) if self.noise else x
        return self.end(self.layer(x.flatten(1) - 0.5))


def lazy():
    return nn.Sequential(nn.LazyConv2d(2, 1), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3))


def faint_logit():
    """Untrained, its one output lies in [0, 1], as a probability would."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(6, 1))
    nn.init.constant_(module[1].weight, 0.01)
    nn.init.constant_(module[1].bias, 0.3)
    return module


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3, dtype=torch.complex64))

    def forward(self, x):
        return (torch.fft.fft(x.flatten(1)) @ self.weight).abs()
