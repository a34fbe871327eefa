"""Finds out, by trying it, how a PyTorch module is fed and what its scores mean."""

import hashlib
import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.torch_files import load_weights
from fbua_jax.models.external.torch_host import ONE_AT_A_TIME, TorchHost
from fbua_jax.models.external.torch_module import (
    code_digest,
    ends_in_linear,
    fixed_shape,
    unwrapped,
)
from fbua_jax.models.external.torch_weights import Arrays
from fbua_jax.settings import show_size


@dataclass(frozen=True, eq=False)
class Probed:
    """A module that is ready to run, and what trying it showed."""

    host: TorchHost
    feeding: Feeding
    channels: scores.Channels
    variables: Arrays  # as it came
    code: bytes  # a hash of its layers and their source
    notes: tuple[str, ...]

    @property
    def micro_batch(self) -> int:
        draws = scores.GRADIENT_DRAWS if self.host.random else 1  # each keeps a graph
        height, width = self.feeding.sides
        return scores.batch_size((draws * height, width))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its code, and of what it answers with fixed weights, for code elsewhere."""
        rng = np.random.default_rng(0)
        fixed = {
            kind: {
                name: rng.random(x.shape, np.float32) / 50 if x.dtype.kind == "f" else 0 * x
                for name, x in arrays.items()
            }
            for kind, arrays in self.variables.items()
        }
        with ONE_AT_A_TIME:
            answers = self.answers(fixed)
            self.host.load(self.variables)
        return hashlib.sha256(self.code + answers).hexdigest()

    def answers(self, variables: Arrays) -> bytes:
        """Its seeded scores for fixed noise; nothing if a seed does not make them repeat."""
        noise = scores.probe_images((*self.feeding.sides, self.channels.given))[1:4]
        first, second = (
            self.host.predict(variables, self.channels(noise), seed=0).tobytes() for _ in range(2)
        )
        return first if first == second else b""

    def predict(self, variables: Arrays, images: np.ndarray) -> np.ndarray:
        def call(part: np.ndarray) -> np.ndarray:
            return self.host.predict(
                variables, scores.feed(part, self.feeding.sides, self.channels)
            )

        return scores.in_batches(call, images, scores.batch_size(self.feeding.sides))

    def no_gradient(self) -> str:
        """Why the module gives no gradient by its input; nothing if it gives one."""
        noise = scores.probe_images((*self.feeding.sides, self.channels.given))[2:4]
        x = torch.tensor(self.channels(noise), device=self.host.device, requires_grad=True)
        try:
            with ONE_AT_A_TIME, torch.enable_grad():
                self.host.load(self.variables)
                total = self.host.output(x, 0).sum()
                if (
                    total.requires_grad
                    and torch.autograd.grad(total, x, allow_unused=True)[0] is not None
                ):
                    return ""
        except Exception as error:  # the user's code
            return f"PyTorch cannot differentiate the module ({scores.one_line(error)})"
        return "the module detaches its scores from its input"


def probe(
    name: str,
    module: nn.Module,
    feeding: Feeding,
    classes: int,
    sample: np.ndarray | None = None,
    weights: Path | None = None,
    taken: int | None = None,
    activation: str | None = None,
) -> Probed:
    """Load `weights` into a module, which is then ours, and try it on `sample` and on noise.

    `taken` (its channels) and `activation` ("softmax", "sigmoid" or "none") are found out, unless
    a saved model gives them.
    """
    scores.require_classes(classes)
    require(
        not any(tensor.is_meta for tensor in _tensors(module)),
        f"{name} is on the meta device, and holds no weights. Build it on the CPU.",
    )
    code = code_digest(module)  # before a call can change its attributes
    module._apply(_single_precision)
    notes = load_weights(name, module, weights) if weights else ()
    with ONE_AT_A_TIME, torch.inference_mode(False):
        channels = _channels(TorchHost(name, module, classes), feeding, taken)
    require(
        not any(map(nn.parameter.is_lazy, _tensors(module))),
        f"{name} has a lazy layer that its forward pass never runs. Give that layer its sizes.",
    )
    host = TorchHost(name, module, classes)  # anew, as lazy layers now have their parameters
    probed = Probed(host, feeding, channels, host.weights.variables(), code, notes + channels.notes)
    images = scores.probe_images(feeding.preprocessing.shape, sample)
    host.reading = _reading(probed, images, activation)
    require(
        not (isinstance(module, torch.fx.GraphModule) and host.weights.load(probed.variables)),
        f"{name} was exported in training mode, so its scores depend on the rest of the batch. "
        "Call .eval() before torch.export.export.",
    )
    # By the logits before any last softmax or sigmoid, whose saturation would hide the draws.
    host.random = scores.is_random(
        lambda fed: host.forward((False, False), probed.variables, fed, None)[0],
        scores.feed(images[::3], feeding.sides, channels),
    )
    return probed


def _tensors(module: nn.Module) -> Any:
    return itertools.chain(module.parameters(), module.buffers())


def _single_precision(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() else tensor


def _channels(host: TorchHost, feeding: Feeding, taken: int | None) -> scores.Channels:
    """Try the images' own channels, and then grey for colour or colour for grey."""
    _, fixed, height, width = fixed_shape(unwrapped(host.module))
    scores.require_size(host.name, feeding, (height, width))
    known = taken or fixed
    choices = (known,) if known else scores.channel_choices(feeding.preprocessing.channels)
    failures = []
    # Three means show that it was trained on three channels, even if it would take one.
    for count in sorted(choices, key=lambda n: n < max(len(feeding.mean), len(feeding.std))):
        try:
            with torch.no_grad():
                host.output(torch.zeros(2, *feeding.sides, count, device=host.device), 0)
        except InputError:
            raise
        except Exception as error:  # the user's code
            kind = f"{count} channel{'s' * (count > 1)}"
            failures.append(f"With {kind}: {scores.one_line(error).rstrip('.')}.")
        else:
            return scores.channels_for(feeding, count)
    raise InputError(
        f"{host.name} fails on images of {show_size(feeding.sides)} px. {' '.join(failures)} "
        f"If it takes another size: {scores.size_choices()}"
    )


def _reading(probed: Probed, images: np.ndarray, activation: Any) -> scores.Reading:
    host = probed.host
    output = probed.predict(probed.variables, images)
    if activation:
        return scores.Reading(None if activation == "none" else activation, output.shape[1] == 1)
    reading = scores.read_scores(host.name, output, host.classes)
    if reading.activation == "sigmoid" and not probed.no_gradient():
        x = torch.zeros(2, *probed.feeding.sides, probed.channels.taken, device=host.device)
        with ONE_AT_A_TIME, torch.enable_grad():
            if ends_in_linear(host.output(x.requires_grad_(), 0)):
                return scores.Reading(None, reading.single)
    return reading
