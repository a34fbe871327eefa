"""A Linen module with its preprocessing, as the static half of a `Model`."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fbua_jax.core.devices import on_cpu
from fbua_jax.core.plugins import accepts, fingerprint, resolve
from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Images, Mode, Model, Output
from fbua_jax.errors import InputError, require
from fbua_jax.models.classifiers import CLASSIFIERS, SMALLEST_INPUT
from fbua_jax.models.external.scores import one_line
from fbua_jax.models.external.torch_bridge import TorchBridge
from fbua_jax.models.yolo import YoloV3
from fbua_jax.settings import CELL, MAX_SIZE, Preprocessing, check_scene_size

BUILT_IN = {**CLASSIFIERS, "yolov3": YoloV3}
_CACHED_PIXELS = 4 * 224**2  # of the images whose activations stay in cache, unless a module says
_MOST_PIXELS = 16 * 224**2  # bounds memory, whatever a module asks for
_TORCH_BATCH = 32  # each call copies the weights over


@dataclass(frozen=True)
class Network:
    architecture: str
    module: nn.Module
    size: int  # of the module's input; crops are enlarged to it
    preprocessing: Preprocessing
    tuned: bool
    options: tuple[tuple[str, Any], ...] = ()  # what the module was given beside its classes
    frozen: bool = False

    def __call__(self, variables: Any, images: Images) -> Output:
        mode = Mode(tuned=self.tuned)
        return _output(self.module.apply(variables, self._prepare(images), mode), mode)

    @property
    def detects(self) -> bool:
        """A detector's module says so, and returns a whole `Output` in place of logits."""
        return getattr(self.module, "detects", False)

    @property
    def torch(self) -> Any:
        """The `TorchHost` of a user's PyTorch module, if this is one."""
        return self.module.host if isinstance(self.module, TorchBridge) else None

    def train(self, variables: Any, images: Images, **how: Any) -> tuple[Output, Any]:
        """Run with batch statistics and dropout. Also returns the new running statistics."""
        mode = Mode(train=True, tuned=self.tuned, **how)
        rngs = {"dropout": mode.keys[0]}  # for Linen's own Dropout, in a user's model
        answer, statistics = self.module.apply(
            variables, self._prepare(images), mode, rngs=rngs, mutable=["batch_stats"]
        )
        return _output(answer, mode), statistics

    def init(self, key: PRNGKeyArray) -> Any:
        return self.module.init(key, self.blank(), Mode(tuned=False))

    def blank(self, n: int = 1) -> Images:
        return jnp.zeros((n, self.size, self.size, 1))

    def shapes(self) -> Any:
        """The shapes of the unfolded variables."""
        return jax.eval_shape(self.init, jax.random.key(0))

    def fingerprint(self) -> str:
        """Changes when a user edits what the module computes."""
        if self.torch:
            return self.torch.fingerprint()
        plain = replace(self, tuned=False)  # so that it outlasts changes to the tuned layers

        def everything(key: PRNGKeyArray, images: Images) -> Any:
            variables = self.init(key)
            return plain(variables, images), plain.train(variables, images, keys=key[None])

        return fingerprint(everything, jax.random.key(0), self.blank())

    def bind(self, variables: Any, classes: tuple[str, ...]) -> Model:
        pixels = getattr(self.module, "cached_pixels", _CACHED_PIXELS)
        cached = 2 ** math.floor(math.log2(max(pixels / self.size**2, 1)))
        # A module with many weights asks for more images, among which to share their fetching.
        least = min(getattr(self.module, "least_batch", 1), _MOST_PIXELS // self.size**2)
        micro_batch = max(cached, least) if on_cpu() else 256
        micro_batch = _TORCH_BATCH if self.torch else micro_batch
        return Model(variables, self, classes, micro_batch)

    def _prepare(self, images: Images) -> Images:
        crop, mean, std = self.preprocessing.crop, self.preprocessing.mean, self.preprocessing.std
        if self.detects:
            require(
                images.shape[3:] == (1,) and not any(n % CELL for n in images.shape[1:3]),
                f"A detector takes images [n, height, width, 1] whose sides are multiples of "
                f"{CELL}; got {list(images.shape)}.",
            )
            return (images - mean) / std
        require(
            images.shape[1:] in {(crop, crop, 1), (self.size, self.size, 1)},
            f"This model takes images of shape [n, {crop}, {crop}, 1]; got {list(images.shape)}.",
        )
        return (resize(images, self.size) - mean) / std


def _output(answer: Any, mode: Mode) -> Output:
    output = answer if isinstance(answer, Output) else Output(answer)
    return output._replace(features=tuple(mode.features))


def build(
    name: str,
    num_classes: int,
    size: int,
    preprocessing: Preprocessing | None = None,
    tuned: bool | None = None,
    **options: Any,
) -> Network:
    smallest = SMALLEST_INPUT.get(name, 1)
    require(
        smallest <= size <= MAX_SIZE,
        f"{name} takes inputs of {smallest} to {MAX_SIZE} px; got {size}.",
    )
    module = _module(name, num_classes, size, **options)
    preprocessing = preprocessing or Preprocessing(crop=size)
    tuned = on_cpu() if tuned is None else tuned
    hashable = {key: tuple(own) if isinstance(own, list) else own for key, own in options.items()}
    network = Network(name, module, size, preprocessing, tuned, tuple(hashable.items()))
    if network.detects:
        check_scene_size(size)
    else:
        require(num_classes > 1, f"A classifier needs 2 classes or more; got {num_classes}.")
    return network


def bare_module(name: str, classes: int, **options: Any) -> Any:
    """What a built-in or the user's function makes. PyTorch modules are known by `state_dict`."""
    make = resolve("model", name, BUILT_IN)
    if hasattr(make, "state_dict") and not isinstance(make, type):
        return make
    require(callable(make), f"{name} must be a function or class that makes a model.")
    try:
        if "num_classes" in inspect.signature(make).parameters:
            return make(num_classes=classes, **options)
        if accepts(make, 0) and (hasattr(made := make(), "state_dict") or not accepts(make, 1)):
            return made
        return make(classes, **options)
    except Exception as error:  # the user's code
        raise InputError(f"{name} failed: {type(error).__name__}: {one_line(error)}") from error


def _module(name: str, classes: int, size: int, **options: Any) -> nn.Module:
    """A PyTorch module's options are `torch_mean` and `torch_std`, by channel."""
    normalisation = options.pop("torch_mean", ()), options.pop("torch_std", ())
    module = bare_module(name, classes, **options)
    if hasattr(module, "state_dict"):
        from fbua_jax.models.external.torch_host import TorchHost

        return TorchBridge(classes, TorchHost(name, module, size, classes, normalisation))
    if isinstance(module, nn.Module) and accepts(module.__call__, 2):
        return module
    raise InputError(
        f"{name}(num_classes) must return a Linen module with `__call__(self, x, mode)`, or "
        f"{name}() a PyTorch module."
    )


def network_of(model: Model) -> Network:
    if not isinstance(model.apply, Network):
        raise InputError("This needs a model made by `models.create` or `models.load`.")
    return model.apply


def create(
    name: str,
    key: PRNGKeyArray,
    num_classes: int = 10,
    size: int = 88,
    *,
    preprocessing: Preprocessing | None = None,
    tuned: bool | None = None,
    **options: Any,
) -> Model:
    """A new, untrained model. `options`, such as YOLOv3's `width`, go to its module.

    `name` is a built-in or `package.module:name`. Pass `tuned=False` for plain `lax` layers, which
    are slow on a CPU but allow forward-mode differentiation.
    """
    network = build(name, num_classes, size, preprocessing, tuned, **options)
    return network.bind(_init(network, key), tuple(map(str, range(num_classes))))


_init = jax.jit(Network.init, static_argnums=0)
