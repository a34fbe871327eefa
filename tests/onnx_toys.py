"""Small ONNX files, written node by node."""

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from fbua_jax.core.devices import tuned_jit
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.onnx import open_onnx
from fbua_jax.settings import Preprocessing


def write(file, text, arrays, shape, kind="float", opset=17, **saving):
    """`text` has the nodes from x to y, in ONNX's own syntax."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} toy ({kind}[] x) => (float[] y) {{ {text} }}")
    graph = model.graph
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("x", graph.input[0].type.tensor_type.elem_type, shape)
    )
    if kind == "float16":
        graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for name, array in arrays.items():
        array = np.asarray(array)
        array = (
            array.astype("f2" if kind == "float16" else "f4") if array.dtype.kind == "f" else array
        )
        graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, file, **saving)
    return file


def opened(file, images, classes="abc", **feeding):
    pixels = Preprocessing(crop=images.shape[1:3], channels=images.shape[3])
    return open_onnx(file, Feeding(pixels, **feeding), tuple(classes), images)


def logits_and_gradient(model, images, cotangent):
    def both(model, images):
        logits, pull_back = jax.vjp(lambda x: model(x).logits, images)
        return logits, *pull_back(np.float32(cotangent))

    return tuple(map(np.asarray, tuned_jit(both)(model, images)))


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
