"""Narrow, shallow versions of six architectures, from both of PyTorch's exporters."""

import numpy as np
import pytest
from onnx_toys import logits_and_gradient, opened

from fbua_jax import models
from fbua_jax.core.devices import on_cpu

pytestmark = pytest.mark.optimised

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision.models")
nn = torch.nn


def resnet():
    block = vision.resnet.BasicBlock
    stem = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block(64, 64), nn.Conv2d(64, 3, 3, 2), nn.AdaptiveAvgPool2d(1))


def efficientnet():
    block = vision.efficientnet.MBConvConfig(2, 5, 2, 8, 8, 1)
    return vision.EfficientNet([block], 0.2, num_classes=3)


def mobilenet():
    block = vision.mobilenetv3.InvertedResidualConfig(8, 3, 8, 8, True, "HS", 1, 1, 1.0)
    return vision.MobileNetV3([block], 16, 3)


def shufflenet():
    block = vision.shufflenetv2.InvertedResidual
    return nn.Sequential(block(3, 12, 2), block(12, 12, 1), nn.Flatten(), nn.Linear(12 * 16**2, 3))


def convnext():
    return vision.ConvNeXt([vision.convnext.CNBlockConfig(8, None, 2)], num_classes=3)


def vit():
    return vision.VisionTransformer(32, 8, 1, 2, 16, 32, num_classes=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("make", [resnet, efficientnet, mobilenet, shufflenet, convnext, vit])
def test_scores_and_gradients_match_pytorch(make, dynamo, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    network = make().eval()
    for weight in network.parameters():  # so that no zero gain hides a layer
        weight.data.normal_(0, weight[0].numel() ** -0.5)
    x, cotangent = torch.rand(5, 3, 32, 32, requires_grad=True), torch.randn(5, 3)
    expected = network(x).flatten(1)
    expected.backward(cotangent)
    # The newer exporter writes its fixed batch into every shape.
    axes = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    file, images = tmp_path / "m.onnx", x.detach().permute(0, 2, 3, 1).numpy()
    torch.onnx.export(network, (x[:2].detach(),), file, dynamo=dynamo, verbose=False, **axes)
    external = opened(file, images)
    assert external.model, external.no_gradient
    frozen = models.freeze(external.model)
    assert bool(frozen.cached) == (make is resnet and on_cpu())  # kernels in Winograd's form
    logits, gradient = logits_and_gradient(frozen, images, cotangent.numpy())
    for got, wanted in [
        (external.predict(images), expected.detach().numpy()),
        (logits, expected.detach().numpy()),
        (gradient, x.grad.permute(0, 2, 3, 1).numpy()),
    ]:
        np.testing.assert_allclose(got, wanted, atol=2e-4 * abs(wanted).max())
