"""Our models in PyTorch, from torchvision where it has them, with our weights."""

import numpy as np
import torch
import torchvision
from torch import nn
from torch_yolo import YoloV3

CLASSES = 10


def twin(name: str, size: int) -> nn.Module:
    small = size < 192
    if name == "yolov3":
        return YoloV3()
    if name in ("aconvnet", "alexnet", "vgg11"):
        return {"aconvnet": _aconvnet, "alexnet": _alexnet, "vgg11": _vgg11}[name](small)
    stock = {"shufflenet_v2": "shufflenet_v2_x1_0", "squeezenet": "squeezenet1_1"}.get(name, name)
    model = torchvision.models.get_model(stock, num_classes=CLASSES)
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem.weight, stem.in_channels = nn.Parameter(stem.weight[:, :1].clone()), 1
    if name == "squeezenet":
        model.classifier[2] = nn.Identity()
    if name == "densenet121":
        model.features.norm0 = model.features.relu0 = nn.Identity()
        for block in 1, 2, 3:
            getattr(model.features, f"transition{block}").pool.ceil_mode = True
    return model


def _conv(*shape: int, **options: int) -> list[nn.Module]:
    return [nn.Conv2d(*shape, **options), nn.ReLU(inplace=True)]


def _aconvnet(small: bool) -> nn.Module:
    layers = []
    for shape in (1, 16, 5), (16, 32, 5), (32, 64, 6):
        layers += [*_conv(*shape), nn.MaxPool2d(2)]
    layers += [*_conv(64, 128, 5), nn.Dropout(), nn.Conv2d(128, CLASSES, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _alexnet(small: bool) -> nn.Module:
    layers = [*_conv(1, 96, 11, 3 if small else 4, 2), nn.MaxPool2d(3, 2)]
    layers += [*_conv(96, 256, 5, 1, 2), nn.MaxPool2d(3, 2)]
    for widths in (256, 384), (384, 384), (384, 256):
        layers += _conv(*widths, 3, 1, 1)
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2, ceil_mode=small), *_head(small))


def _vgg11(small: bool) -> nn.Module:
    layers = [nn.Conv2d(1, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    channels = 64
    for stage in (128,), (256, 256), (512, 512), (512, 512):
        layers.append(nn.MaxPool2d(2, ceil_mode=small))
        for width in stage:
            layers += [nn.Conv2d(channels, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
    if not small:
        layers += [nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(7)]
    return nn.Sequential(*layers, *_head(small))


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def _head(small: bool) -> list[nn.Module]:
    layers: list[nn.Module] = [_FlattenChannelsLast()]
    for _ in range(2):
        layers += [nn.LazyLinear(1024 if small else 4096), nn.ReLU(inplace=True), nn.Dropout()]
    return [*layers, nn.LazyLinear(CLASSES)]


def load_weights(model: nn.Module, size: int, arrays: list[np.ndarray]) -> nn.Module:
    """Fill the layers in the order in which they run, from `weights_in_order`."""
    layers = []
    hooks = [
        module.register_forward_hook(lambda layer, *_: layers.append(layer))
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear)
    ]
    model.eval()(torch.zeros(1, 1, size, size))
    for hook in hooks:
        hook.remove()
    names = "weight", "bias", "running_mean", "running_var"
    tensors = [t for m in layers for n in names if (t := getattr(m, n, None)) is not None]
    for tensor, array in zip(tensors, arrays, strict=True):
        value = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        tensor.data.copy_(torch.tensor(value).reshape(tensor.shape))
    return model
