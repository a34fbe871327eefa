"""`fbua export`: one model, as an ONNX file."""

import jax
import numpy as np

from fbua_jax import models
from fbua_jax.cli.options import Export
from fbua_jax.core.devices import true_float32
from fbua_jax.core.files import write_file
from fbua_jax.core.types import Model
from fbua_jax.errors import require
from fbua_jax.jobs.outputs import require_replaceable
from fbua_jax.models.external.onnx import description
from fbua_jax.models.external.onnx.session import start_runtime
from fbua_jax.models.external.onnx_export import exported_output, to_onnx
from fbua_jax.models.external.scores import probe_images


def run(options: Export) -> None:
    out = options.out
    require(out.suffix == ".onnx", f"--out must be an .onnx file, such as model.onnx; got {out}.")
    require_replaceable(out, out.exists() and bool(description(out)))
    model = models.load(options.model, allow=options.allow, tuned=False)
    content, network = to_onnx(model), models.network_of(model)
    require(
        _agrees(content, model),
        f"The export of {options.model} answers differently in onnxruntime. Nothing was written.",
    )
    write_file(out, content)
    height, width, channels = network.preprocessing.shape
    answer = "`boxes`, as YOLOv5 does and before suppression," if network.detects else "`logits`"
    print(
        f"It takes `images`, float32 [n, {channels}, {height}, {width}] in [0, 1], and gives "
        f"{answer} for: {', '.join(model.classes)}."
    )
    if network.detects:
        print(f"Rescale a scene's longer side to {width}, and pad its right and bottom with black.")
    print(f"ONNX file: {out}")


def _agrees(content: bytes, model: Model) -> bool:
    """Whether onnxruntime answers as the model does, on a few images."""
    network = models.network_of(model)
    probes = probe_images(network.preprocessing.shape)
    (found,) = start_runtime(content).run(None, {"images": probes.transpose(0, 3, 1, 2)})
    with true_float32():
        expected = np.asarray(jax.jit(lambda model, x: exported_output(model(x)))(model, probes))
    # A detector's columns hold pixels and probabilities, which need a tolerance each.
    largest = np.abs(expected).max((0, 1))
    return bool((np.abs(found - expected) <= 1e-2 * largest + 1e-6).all())
