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
