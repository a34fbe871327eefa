"""A classifier of ours as an ONNX file, with its preprocessing inside."""

import json

from jaxtyping import Array

from fbua_jax.core.types import Model
from fbua_jax.errors import InputError, import_extra, require
from fbua_jax.models.external.onnx_file import DESCRIPTION
from fbua_jax.models.external.scores import one_line
from fbua_jax.models.network import network_of


def to_onnx(model: Model) -> bytes:
    """From `images` [n, 1, crop, crop] in [0, 1] to `logits`. `model` has `tuned=False`."""
    network = network_of(model)
    require(not network.detects, f"{network.architecture} is a detector; this needs a classifier.")
    require(
        not network.torch, f"{network.architecture} is a PyTorch module: use torch.onnx.export."
    )
    crop, scale = network.preprocessing.crop, network.preprocessing.scale

    def logits(images: Array) -> Array:
        return model(images.transpose(0, 2, 3, 1)).logits

    jax2onnx = import_extra("jax2onnx", "export")
    try:
        exported = jax2onnx.to_onnx(
            logits, [("n", 1, crop, crop)], input_names=["images"], output_names=["logits"]
        )
    except Exception as error:  # it raises whatever tracing does
        raise InputError(
            f"Cannot export {network.architecture}: {one_line(error)} Write x.shape[0] for the "
            "batch size, not len(x), and use operations that jax2onnx knows."
        ) from error
    description = {"classes": model.classes, "crop": crop, "scale": scale}
    exported.metadata_props.add(key=DESCRIPTION, value=json.dumps(description))
    return exported.SerializeToString()
