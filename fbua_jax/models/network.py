"""A Linen module with its preprocessing, as the static half of a `Model`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fbua_jax.core.devices import arithmetic, on_cpu
from fbua_jax.core.plugins import accepts, fingerprint
from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Images, Mode, Model, Output
from fbua_jax.errors import InputError, require
from fbua_jax.models.classifiers import CLASSIFIERS, SMALLEST_INPUT
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.plugin import make_plugin
from fbua_jax.models.external.torch_bridge import TorchBridge
from fbua_jax.models.ops import widened
from fbua_jax.models.resnet_fpn import ResNetFpn
from fbua_jax.models.yolo import YoloV3
from fbua_jax.settings import (
    CELL,
    MAX_SIZE,
    Precision,
    Preprocessing,
    Size,
    as_size,
    check_scene_size,
    show_size,
    sides,
)

BUILT_IN = {**CLASSIFIERS, "resnet_fpn": ResNetFpn, "yolov3": YoloV3}
_CACHED_PIXELS = 4 * 224**2  # of the images whose activations stay in cache, unless a module says
_MOST_PIXELS = 16 * 224**2  # bounds memory, whatever a module asks for
_LEAST_VARIANCE = 255.0**-2  # so that a flat image is not divided by zero
_ACCELERATOR_BATCH, _ACCELERATOR_PIXELS = 256, 64 * 224**2  # enough to fill one, in a few GB


@dataclass(frozen=True)
class Network:
    """A Linen module, called as `module(x, mode)`, and how images are fed to it.

    The module may have these attributes:
        detects: It returns a whole `Output` with boxes, in place of logits.
        micro_batch: How many images it runs at once, in place of a number that fits the cache.
        trains_in_parts: It has no batch statistics, so a CPU may train a micro-batch at a time.
        one_device: Training must give it the whole batch on one device.
        prefrozen: `freeze` has nothing to fold, and leaves its variables as they are.
        fingerprint: A method that hashes what it computes, in place of a hash of its traced code.
    """

    architecture: str
    module: nn.Module
    size: Size  # of the module's input; images are enlarged to it
    preprocessing: Preprocessing
    tuned: bool
    options: tuple[tuple[str, Any], ...] = ()  # `standardise`, and what the module was given
    frozen: bool = False
    precision: Precision = "float32"

    def __call__(self, variables: Any, images: Images) -> Output:
        mode = self.mode()
        with arithmetic(self.precision):
            return _output(self.module.apply(variables, self._prepare(images), mode), mode)

    def mode(self, **fields: Any) -> Mode:
        return Mode(tuned=self.tuned, dtype=jnp.dtype(self.precision), **fields)

    @property
    def detects(self) -> bool:
        return getattr(self.module, "detects", False)

    @property
    def one_device(self) -> bool:
        return getattr(self.module, "one_device", False)

    @property
    def trains_in_parts(self) -> bool:
        return self.tuned and getattr(self.module, "trains_in_parts", False)

    @property
    def micro_batch(self) -> int:
        return getattr(self.module, "micro_batch", None) or self._fitting_batch()

    @property
    def prefrozen(self) -> bool:
        return getattr(self.module, "prefrozen", False)

    @property
    def standardises(self) -> bool:
        """Whether it brings each image to mean 0 and deviation 1."""
        return bool(dict(self.options).get("standardise"))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels of the module's input."""
        return *sides(self.size), self.preprocessing.channels

    @property
    def torch(self) -> bool:
        """Whether this is a user's PyTorch module."""
        return isinstance(self.module, TorchBridge)

    def train(self, variables: Any, images: Images, **fields: Any) -> tuple[Output, Any]:
        """Run with batch statistics and dropout. Also returns the new running statistics."""
        mode = self.mode(train=True, **fields)
        rngs = {"dropout": mode.keys[0]}  # for Linen's own Dropout, in a user's model
        with arithmetic(self.precision):
            answer, statistics = self.module.apply(
                variables, self._prepare(images), mode, rngs=rngs, mutable=["batch_stats"]
            )
        return _output(answer, mode), statistics

    def init(self, key: PRNGKeyArray) -> Any:
        return self.module.init(key, self.blank(), Mode(tuned=False))

    def blank(self, n: int = 1) -> Images:
        return jnp.zeros((n, *self.shape))

    def shapes(self) -> Any:
        """The shapes of the unfolded variables."""
        return jax.eval_shape(self.init, jax.random.key(0))

    def fingerprint(self) -> str:
        """Changes when a user edits what the module computes."""
        if hasattr(self.module, "fingerprint"):
            return self.module.fingerprint()
        plain = replace(self, tuned=False, precision="float32")  # it outlasts the tuned layers

        def everything(key: PRNGKeyArray, images: Images) -> Any:
            variables = self.init(key)
            return plain(variables, images), plain.train(variables, images, keys=key[None])

        return fingerprint(everything, jax.random.key(0), self.blank())

    def bind(self, variables: Any, classes: tuple[str, ...]) -> Model:
        """The model that runs this network with these variables."""
        return Model(variables, self, classes, self.micro_batch)

    def _fitting_batch(self) -> int:
        """On a CPU, the images whose activations stay in cache."""
        area, pixels = math.prod(sides(self.size)), _ACCELERATOR_PIXELS
        if on_cpu():
            pixels = getattr(self.module, "cached_pixels", _CACHED_PIXELS)
        cached = 2 ** math.floor(math.log2(max(pixels / area, 1)))
        if not on_cpu():
            return min(cached, _ACCELERATOR_BATCH)
        # A module with many weights asks for more images, among which to share their fetching.
        return max(cached, min(getattr(self.module, "least_batch", 1), _MOST_PIXELS // area))

    def _prepare(self, images: Images) -> Images:
        """Check the images' shape, then enlarge and normalise them."""
        height, width, channels = shape = self.preprocessing.shape
        if self.detects:
            require(
                images.shape[3:] == (channels,) and not any(n % CELL for n in images.shape[1:3]),
                f"A detector takes images [n, height, width, {channels}] whose sides are "
                f"multiples of {CELL}; got {list(images.shape)}.",
            )
        else:
            require(
                images.shape[1:] in {shape, self.shape},
                f"This model takes images of shape [n, {height}, {width}, {channels}]; "
                f"got {list(images.shape)}.",
            )
            images = resize(images, self.size)
        if self.standardises:
            return jax.nn.standardize(images, (1, 2, 3), epsilon=_LEAST_VARIANCE)
        return (images - self.preprocessing.mean) / self.preprocessing.std


class Unnamed(tuple[str, ...]):
    """The classes of a new model: "0", "1" and so on, until training gives them names."""


def _output(answer: Any, mode: Mode) -> Output:
    output = answer if isinstance(answer, Output) else Output(answer)
    return jax.tree.map(widened, output._replace(features=tuple(mode.features)))


def build(
    name: str,
    num_classes: int,
    size: Size,
    preprocessing: Preprocessing | None = None,
    tuned: bool | None = None,
    **options: Any,
) -> Network:
    """The network of a built-in or a plug-in, whose module takes inputs of `size`."""
    smallest = SMALLEST_INPUT.get(name, 1)
    require(
        all(smallest <= side <= MAX_SIZE for side in sides(size)),
        f"{name} takes inputs of {smallest} to {MAX_SIZE} px a side; got {show_size(size)}. "
        "--size enlarges or shrinks what the model is fed.",
    )
    size = as_size(size, "--size")
    preprocessing = preprocessing or Preprocessing(crop=size)
    for_module = {key: x for key, x in options.items() if key != "standardise"}
    module = _module(name, num_classes, Feeding(preprocessing, size), **for_module)
    tuned = on_cpu() if tuned is None else tuned
    hashable = {key: tuple(x) if isinstance(x, list) else x for key, x in options.items()}
    network = Network(name, module, size, preprocessing, tuned, tuple(hashable.items()))
    if network.standardises:
        require(
            not (network.detects or network.torch),
            f"--standardise is for Linen classifiers. Do it inside {name}.",
        )
        require(
            (preprocessing.mean, preprocessing.std) == (0, 1),
            "--standardise takes the place of --mean and --std.",
        )
    if network.detects:
        for side in sides(size):
            check_scene_size(side)
    else:
        require(num_classes > 1, f"A classifier needs 2 classes or more; got {num_classes}.")
    return network


def _module(name: str, classes: int, feeding: Feeding, **options: Any) -> nn.Module:
    """A PyTorch module's options are `torch_mean` and `torch_std`, by channel.

    A saved one also has `torch_channels` and `torch_activation`, which its weights decided.
    """
    mean, std = (tuple(options.pop(key, ())) for key in ("torch_mean", "torch_std"))
    taken, activation = options.pop("torch_channels", None), options.pop("torch_activation", None)
    plugin = make_plugin(name, classes, BUILT_IN, **options)
    if plugin.kind == "torch":
        from fbua_jax.models.external.torch_module import owned_module
        from fbua_jax.models.external.torch_probe import probe

        feeding = replace(feeding, mean=mean, std=std)
        module = owned_module(plugin)
        probed = probe(name, module, feeding, classes, taken=taken, activation=activation)
        require(probed.variables["params"], f"{name} gives a module with no parameters.")
        return TorchBridge(probed)
    require(
        plugin.kind == "linen" and accepts(plugin.value.__call__, 2),
        f"{name}(num_classes) must return a Linen module with `__call__(self, x, mode)`, or "
        f"{name}() a PyTorch module.",
    )
    return plugin.value


def network_of(model: Model) -> Network:
    if not isinstance(model.apply, Network):
        raise InputError("This needs a model made by `models.create` or `models.load`.")
    return model.apply


def create(
    name: str,
    key: PRNGKeyArray,
    num_classes: int = 10,
    size: Size | None = None,
    *,
    preprocessing: Preprocessing | None = None,
    tuned: bool | None = None,
    **options: Any,
) -> Model:
    """A new, untrained model. `options`, such as YOLOv3's `width`, go to its module.

    `name` is a built-in or `package.module:name`. `preprocessing` describes its images, channels
    included, and `size` is what they are enlarged to; either one sets the other, and with neither
    they are grey and of 88 px. Pass `tuned=False` for plain `lax` layers, which are slow on a CPU
    but allow forward-mode differentiation, and `standardise=True` for a classifier that brings each
    image to mean 0 and deviation 1.
    """
    size = (preprocessing or Preprocessing()).size if size is None else size
    network = build(name, num_classes, size, preprocessing, tuned, **options)
    return network.bind(_init(network, key), Unnamed(map(str, range(num_classes))))


_init = jax.jit(Network.init, static_argnums=0)
