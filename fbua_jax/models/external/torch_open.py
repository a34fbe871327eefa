"""Opens a PyTorch module, in memory or by name. Importing this file needs PyTorch."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fbua_jax.core.devices import on_cpu
from fbua_jax.models.external.interface import External, Feeding
from fbua_jax.models.external.plugin import Plugin, make_plugin
from fbua_jax.models.external.torch_bridge import TorchBridge
from fbua_jax.models.external.torch_files import to_safetensors
from fbua_jax.models.external.torch_module import owned_module, private_copy
from fbua_jax.models.external.torch_probe import Probed, probe
from fbua_jax.models.network import Network
from fbua_jax.models.saved import weights_digest


def open_torch(
    module: Any,
    feeding: Feeding,
    classes: tuple[str, ...],
    sample: np.ndarray | None,
    weights: Path | None = None,
) -> External:
    """Open a PyTorch classifier. The caller's module and random generator stay as they were.

    Args:
        module: A module or exported program; or its `package.module:build`, as a name or as the
            `Plugin` made from one. Only a named one can be loaded again after `models.save`.
        feeding: How images reach it.
        classes: Their names, in the order of its scores.
        sample: A few of the user's images [n, h, w, c], which show what the scores mean.
        weights: A state dict or checkpoint to load into it.
    """
    if isinstance(module, str):
        module = make_plugin(module, len(classes))
    with torch.inference_mode(False):
        if isinstance(module, Plugin):
            name, module = module.name, owned_module(module)
        else:
            name = type(module).__name__
            module = private_copy(name, module)
        probed = probe(name, module, feeding, len(classes), sample, weights)
        no_gradient = probed.no_gradient()
    network = Network(
        name,
        TorchBridge(probed),
        feeding.size or feeding.preprocessing.size,
        feeding.preprocessing,
        on_cpu(),
        _options(probed),
    )
    return _external(probed, network, tuple(classes), no_gradient, probed.variables)


def exported_module(probed: Probed, variables: Any) -> tuple[torch.nn.Module, dict[str, bytes]]:
    """A new module that holds these variables, and its state dict as a file."""
    module = probed.host.export(variables)
    return module, {"model.safetensors": to_safetensors(module.state_dict())}


def _options(probed: Probed) -> tuple[tuple[str, Any], ...]:
    """What `models.load` needs, as it rebuilds the module before it has the weights."""
    return (
        ("torch_mean", tuple(probed.feeding.mean)),
        ("torch_std", tuple(probed.feeding.std)),
        ("torch_channels", probed.channels.taken),
        ("torch_activation", probed.host.reading.activation or "none"),
    )


def _external(
    probed: Probed, network: Network, classes: tuple[str, ...], no_gradient: str, variables: Any
) -> External:
    host, model = probed.host, network.bind(variables, classes)

    def with_variables(trained: Any) -> External:
        return _external(probed, network, classes, no_gradient, host.weights.snapshot(trained))

    described = probed.feeding, probed.channels, host.reading, weights_digest(model)
    content = probed.code + probed.answers(variables) + repr(described).encode()
    trainable = bool(variables["params"]) and not no_gradient
    return External(
        fingerprint=hashlib.sha256(content).hexdigest(),
        predict=partial(probed.predict, variables),
        model=None if no_gradient else model,
        no_gradient=no_gradient,
        random=host.random,
        notes=probed.notes + host.reading.notes(classes),
        with_variables=with_variables if trainable else None,
        export=partial(exported_module, probed, variables),
    )
