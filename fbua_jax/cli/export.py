"""`fbua export`: one classifier, as an ONNX file."""

import numpy as np

from fbua_jax import evaluate, models
from fbua_jax.cli.options import Export
from fbua_jax.core.files import write_file
from fbua_jax.errors import require
from fbua_jax.jobs.outputs import require_replaceable
from fbua_jax.models.external.onnx import description
from fbua_jax.models.external.onnx.session import start_runtime
from fbua_jax.models.external.onnx_export import to_onnx
from fbua_jax.models.external.scores import probe_images


def run(options: Export) -> None:
    out = options.out
    require(out.suffix == ".onnx", f"--out must be an .onnx file, such as model.onnx; got {out}.")
    require_replaceable(out, out.exists() and bool(description(out)))
    model = models.load(options.model, allow=options.allow, tuned=False)
    content, shape = to_onnx(model), models.network_of(model).preprocessing.shape
    probes = probe_images(shape)
    (found,) = start_runtime(content).run(None, {"images": probes.transpose(0, 3, 1, 2)})
    expected = evaluate.predictor(model)(probes)
    require(
        np.allclose(found, expected, atol=1e-2 * np.abs(expected).max()),
        f"The export of {options.model} answers differently in onnxruntime. Nothing was written.",
    )
    write_file(out, content)
    height, width, channels = shape
    print(
        f"It takes `images`, float32 [n, {channels}, {height}, {width}] in [0, 1], and gives "
        f"`logits` for: {', '.join(model.classes)}.",
        f"ONNX file: {out}",
        sep="\n",
    )
