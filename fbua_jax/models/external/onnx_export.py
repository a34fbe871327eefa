"""Export a classifier of ours as an ONNX file, with its enlargement and normalisation inside."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
from jaxtyping import Array

from fbua_jax.core.types import Model
from fbua_jax.errors import InputError, require
from fbua_jax.models.external.onnx.metadata import describe
from fbua_jax.models.external.scores import one_line
from fbua_jax.models.network import network_of


def to_onnx(model: Model) -> bytes:
    """A file from `images` [n, channels, height, width] in [0, 1] to `logits` [n, classes].

    Its metadata holds the classes and the preprocessing, which `onnx.description` reads.
    """
    network = network_of(model)
    require(not network.detects, f"{network.architecture} is a detector; this needs a classifier.")
    require(
        not network.torch, f"{network.architecture} is a PyTorch module: use torch.onnx.export."
    )
    height, width, channels = network.preprocessing.shape
    plain = replace(network, tuned=False)  # the tuned layers have no ONNX form

    def logits(images: Array) -> Array:
        return plain(model.variables, images.transpose(0, 2, 3, 1)).logits

    jax2onnx = _import_jax2onnx()
    try:
        exported = jax2onnx.to_onnx(
            logits,
            [("n", channels, height, width)],
            input_names=["images"],
            output_names=["logits"],
        )
    except Exception as error:  # it raises whatever tracing does
        raise InputError(
            f"Cannot export {network.architecture}: {one_line(error)} Write x.shape[0] for the "
            "batch size, not len(x), and use operations that jax2onnx knows."
        ) from error
    describe(exported, model.classes, network.preprocessing)
    return exported.SerializeToString()


def _import_jax2onnx() -> Any:
    try:
        jax2onnx = import_module("jax2onnx")
        import_module("flax.nnx")  # jax2onnx imports it only once it exports
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"Exporting needs jax2onnx 0.20 or later on jax 0.11. Here, on jax {jax.__version__}: "
            f"{one_line(error).rstrip('.')}. The export extra installs both: "
            "VENV=.venv-export ./install.sh export"
        ) from error
    return jax2onnx
