"""The eight classifiers of the FBUA paper, in the variants that give its parameter counts."""

from fbua_jax.models.classifiers.aconvnet import AConvNet
from fbua_jax.models.classifiers.alexnet import AlexNet
from fbua_jax.models.classifiers.densenet import DenseNet121
from fbua_jax.models.classifiers.mobilenet import MobileNetV2
from fbua_jax.models.classifiers.resnet import ResNet50
from fbua_jax.models.classifiers.shufflenet import ShuffleNetV2
from fbua_jax.models.classifiers.squeezenet import SqueezeNet
from fbua_jax.models.classifiers.vgg import VGG11

CLASSIFIERS = {
    "alexnet": AlexNet,
    "vgg11": VGG11,
    "resnet50": ResNet50,
    "densenet121": DenseNet121,
    "mobilenet_v2": MobileNetV2,
    "aconvnet": AConvNet,
    "shufflenet_v2": ShuffleNetV2,
    "squeezenet": SqueezeNet,
}

# Under these sizes the last feature map would be empty.
SMALLEST_INPUT = dict.fromkeys(CLASSIFIERS, 32) | {"aconvnet": 16, "alexnet": 64}
