"""YOLOv3 at width 0.25 in PyTorch. It gives the class and objectness scores, and raw boxes."""

import torch
from torch import nn

_STEM, _ANSWERS, _RARE = 8, 6, -6.0


def _leaky(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.LeakyReLU(0.1, inplace=True))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.branch = nn.Sequential(_leaky(channels, half), _leaky(half, channels, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


class YoloV3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, channels = _leaky(1, _STEM, 3), _STEM
        self.stages, self.ups, self.necks, self.heads = (nn.ModuleList() for _ in range(4))
        for blocks in 1, 2, 8, 8, 4:
            residuals = [_Residual(2 * channels) for _ in range(blocks)]
            self.stages.append(nn.Sequential(_leaky(channels, 2 * channels, 3, 2), *residuals))
            channels *= 2
        for level in range(3):
            half = channels >> (level + 1)
            if level:
                self.ups.append(nn.Sequential(_leaky(2 * half, half), nn.Upsample(scale_factor=2)))
            neck = [_leaky((3 if level else 2) * half, half)]
            for _ in range(2):
                neck += [_leaky(half, 2 * half, 3), _leaky(2 * half, half)]
            self.necks.append(nn.Sequential(*neck))
            head = _leaky(half, 2 * half, 3), nn.Conv2d(2 * half, 3 * _ANSWERS, 1)
            self.heads.append(nn.Sequential(*head))
        self.register_buffer("start", torch.tensor([0, 0, 0, 0, _RARE, 0]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, maps, rows = self.stem(x), [], []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        for level in range(3):
            if level:
                x = torch.cat([self.ups[level - 1](x), maps[-1 - level]], 1)
            x = self.necks[level](x)
            rows.append(self.heads[level](x).permute(0, 2, 3, 1).flatten(1))
        return torch.cat(rows, 1).unflatten(1, (-1, _ANSWERS)) + self.start
