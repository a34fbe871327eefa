"""Copies, calls and hashes a user's PyTorch module, whatever its habits."""

import copy
import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fbua_jax.errors import InputError, require
from fbua_jax.models.external.plugin import Plugin
from fbua_jax.models.external.scores import Activation, one_line

_LAYOUT = r"(View|Reshape|UnsafeView|Squeeze|Unsqueeze|Select|Slice|Clone|Alias)"


def owned_module(plugin: Plugin) -> nn.Module:
    """A plug-in's module, copied if it can be, as its maker may hand out one that it keeps."""
    require(plugin.kind == "torch", f"{plugin.name} does not give a PyTorch module.")
    try:
        return private_copy(plugin.name, plugin.value)
    except InputError:
        return _as_module(plugin.value)


def _as_module(model: Any) -> nn.Module:
    return model if isinstance(model, nn.Module) else model.module()


def private_copy(name: str, model: Any) -> nn.Module:
    """A copy that shares nothing with the module or exported program."""
    module = _as_module(model)
    parts = {id(part) for part in (*module.modules(), *module.parameters())}
    parts |= {
        id(x)
        for layer in module.modules()
        for x in vars(layer).values()
        if isinstance(x, dict | list)
    }
    memo: dict[int, Any] = {}
    for layer in module.modules():
        for value in *vars(layer).values(), *layer.buffers(recurse=False):
            if isinstance(value, nn.UninitializedBuffer):
                kind: Any = type(value)  # PyTorch cannot copy one, and mistypes its arguments
                memo[id(value)] = kind(device=value.device, dtype=value.dtype)
            elif isinstance(value, Tensor) and not value.is_leaf:  # as `weight_norm` leaves
                memo[id(value)] = value.detach().clone()
        # A copy of a function is that function, so it would go on calling the original's layers.
        hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
        require(
            is_wrapper(layer)
            or not any(parts & _mentioned(x) for x in (*vars(layer).values(), *hooks)),
            f"{name} cannot be copied, as a function or hook on it refers to the module itself. "
            "Make that function a method, or build the module in a function and name that as "
            "package.module:build.",
        )
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:  # the user's classes
        raise InputError(
            f"{name} cannot be copied: {one_line(error)} Build it in a function, and name that "
            "as package.module:build."
        ) from error


def _mentioned(value: Any) -> set[int]:
    """The ids of the outer variables that a function uses."""
    if not inspect.isfunction(value):
        return set()
    outer = inspect.getclosurevars(value)
    return set(map(id, (*outer.nonlocals.values(), *outer.globals.values())))


def is_wrapper(module: nn.Module) -> bool:
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    return isinstance(module, parallel) or "_orig_mod" in module._modules


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `DataParallel` or `torch.compile`, which would compile for each shape."""
    return unwrapped(next(module.children())) if is_wrapper(module) else module


def fixed_shape(module: nn.Module) -> tuple[int | None, ...]:
    """The batch, channels, height and width that `torch.export` fixed; None for a free one."""
    inputs = (
        module.graph.find_nodes(op="placeholder")
        if isinstance(module, torch.fx.GraphModule)
        else []
    )
    shape = getattr(inputs[0].meta.get("val"), "shape", ()) if inputs else ()
    return (
        tuple(n if isinstance(n, int) else None for n in shape) if len(shape) == 4 else (None,) * 4
    )


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's generator for a while, and then put it back as it was."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        yield


class LastActivation(TorchFunctionMode):
    """Notes the input of the last softmax or sigmoid.

    A confident model's probabilities round to 0 and 1, and have no gradient; that input has one.
    """

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self._activation = activation
        self._input: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "").partition(".")[0] == self._activation:
            self._input = args[0]
        return func(*args, **(kwargs or {}))

    def logits(self, scores: Tensor) -> Tensor | None:
        """The logits of `scores`, if that activation gave them."""
        if self._input is None or self._input.numel() != scores.numel():
            return None
        logits = self._input.reshape(scores.shape).float()
        softmax = self._activation == "softmax"
        if not torch.allclose(logits.softmax(1) if softmax else logits.sigmoid(), scores):
            return None
        return logits.log_softmax(1) if softmax else logits


def ends_in_linear(scores: Tensor) -> bool:
    """Whether a linear layer gave these scores, which are then logits however small they are."""
    step: Any = scores.grad_fn
    while step is not None and re.match(_LAYOUT, step.name()):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(("Addmm", "Convolution"))


def code_digest(module: nn.Module) -> bytes:
    """A hash of the layers, their settings, and the files that define their classes."""
    settings = [
        (key, value)
        for layer in module.modules()
        for key, value in vars(layer).items()
        if key[0] != "_" and key != "training" and _is_plain(value)
    ]
    text = re.sub("0x[0-9a-f]+", "", repr((str(module), settings, torch.__version__)))
    digest = hashlib.sha256(text.encode())
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    files = {getattr(inspect.getmodule(kind), "__file__", None) or "" for kind in kinds}
    for source in sorted(file.read_bytes() for file in map(Path, files) if file.is_file()):
        digest.update(source)
    return digest.digest()


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str)
