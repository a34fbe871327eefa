"""`fbua export`: one classifier, as an ONNX file."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fbua_jax import models
from fbua_jax.core.files import write_file
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import predictor
from fbua_jax.jobs.outputs import require_replaceable
from fbua_jax.models.external.onnx_export import to_onnx
from fbua_jax.models.external.onnx_file import OnnxClassifier, description
from fbua_jax.models.external.scores import probe_images


def run(folder: Path, out: Path, allow: Collection[str]) -> None:
    require(out.suffix == ".onnx", f"--out must be an .onnx file, such as model.onnx; got {out}.")
    require_replaceable(out, out.exists() and bool(description(out)))
    model = models.load(folder, allow=allow, tuned=False)
    content, crop = to_onnx(model), models.network_of(model).preprocessing.crop
    with TemporaryDirectory() as scratch:
        write_file(Path(scratch, out.name), content)
        found = OnnxClassifier(Path(scratch, out.name), crop, len(model.classes))(
            probe_images(crop)
        )
    expected = predictor(model)(probe_images(crop))
    require(
        np.allclose(found, expected, atol=1e-2 * np.abs(expected).max()),
        f"The export of {folder} answers differently in onnxruntime, so nothing was written.",
    )
    write_file(out, content)
    print(
        f"It takes `images`, float32 [n, 1, {crop}, {crop}] in [0, 1], and gives `logits` for: "
        f"{', '.join(model.classes)}.",
        f"ONNX file: {out}",
        sep="\n",
    )
