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
