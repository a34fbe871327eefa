"""Export a model of ours as an ONNX file, with its enlargement and normalisation inside."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.core.boxes import centres, sides
from fbua_jax.core.types import Model, Output
from fbua_jax.errors import InputError, require
from fbua_jax.models.external.onnx.metadata import describe
from fbua_jax.models.external.scores import one_line
from fbua_jax.models.network import network_of


def exported_output(output: Output) -> Array:
    """A classifier's logits, or a detector's candidates in the layout of YOLOv5.

    That is [n, candidates, 5 + classes]: centre and size in pixels, then the probabilities of an
    object and of each class.
    """
    if output.boxes is None:
        return output.logits
    parts = centres(output.boxes), sides(output.boxes), jax.nn.sigmoid(output.logits)
    return jnp.concatenate(parts, -1)


def to_onnx(model: Model) -> bytes:
    """A file from `images` [n, channels, height, width] in [0, 1] to `logits` or `boxes`.

    See `exported_output`. The metadata holds the classes and the preprocessing, which
    `onnx.description` reads.
    """
    network = network_of(model)
    require(
        not network.torch, f"{network.architecture} is a PyTorch module: use torch.onnx.export."
    )
    height, width, channels = network.preprocessing.shape
    plain = replace(network, tuned=False)  # the tuned layers have no ONNX form

    def answer(images: Array) -> Array:
        return exported_output(plain(model.variables, images.transpose(0, 2, 3, 1)))

    jax2onnx = _import_jax2onnx()
    try:
        exported = jax2onnx.to_onnx(
            answer,
            [("n", channels, height, width)],
            input_names=["images"],
            output_names=["boxes" if network.detects else "logits"],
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
