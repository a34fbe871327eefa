"""Each operator that we take, against the onnx package's own node tests."""

import importlib
import pkgutil
import re
from collections import defaultdict

import jax
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_tests

from fbua_jax.models.external.onnx.graph import opset_of, run, trace
from fbua_jax.models.external.onnx.nodes import LOWERED, Node, nodes_of
from fbua_jax.models.external.onnx.operators import OPERATORS
from fbua_jax.models.external.onnx.session import start_runtime
from fbua_jax.models.external.onnx.tensor import Tensor, UnsupportedError, tensor

TAKEN = {*OPERATORS, *(name for name in LOWERED if "." not in name)}
# Inputs from this position on fix shapes, so they are constants, as in any classifier.
FIXED_FROM = dict.fromkeys(
    ["Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"], 1
) | {"Dropout": 2, **{name: 1 for name in TAKEN if name.startswith("Reduce")}}
# Their expected values are NumPy's draws.
DRAWN = r"test_bernoulli|test_training_dropout(?!_zero)"
# Its input differs from −1 only in float64, and we compute in float32.
TOO_FINE = "test_log1p_near_negative_one_float64"
# It counts a window's overhang as padding. onnxruntime does not, and we expect its answer.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# All that may be refused.
REFUSALS = "the type |Attention with|MaxPool with more|training_mode=1|tf_crop_and|negative pads"


def collect():
    """Importing a module makes its cases; the whole package would take far longer."""
    wanted = {name.lower() for name in TAKEN}
    for module in pkgutil.iter_modules(node_tests.__path__):
        if module.name.replace("_", "") in wanted:
            with np.errstate(all="ignore"):
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    cases = defaultdict(list)
    for case in node_tests._NodeTestCases:
        operator = case.model.graph.node[0].op_type
        plain = all(x.type.HasField("tensor_type") for x in case.model.graph.input)
        if (
            plain
            and operator in TAKEN
            and not re.search(f"_expanded|{DRAWN}|{TOO_FINE}", case.name)
        ):
            cases[operator].append(case)
    return cases


def array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def expected_of(case):
    inputs, outputs = case.data_sets[0]
    if case.name == DISPUTED:
        return start_runtime(case.model.SerializeToString()).run(None, {"x": inputs[0]})
    return map(array, outputs)


def prepare(case):
    """The traced graph, and its inputs as two calls, with their axes reversed in memory."""
    proto = case.model.graph
    given = [(x.name, array(y)) for x, y in zip(proto.input, case.data_sets[0][0], strict=True)]
    first = FIXED_FROM.get(proto.node[0].op_type, len(given))
    fixed = [
        Node("Constant", (), [n], {"value": numpy_helper.from_array(x)}) for n, x in given[first:]
    ]
    inputs, outputs = dict(given[:first]), [x.name for x in proto.output]
    graph = trace(fixed + nodes_of(proto), opset_of(case.model), inputs, outputs)

    def compute(arrays):
        values = {
            name: Tensor.of(arrays[name], x.shape, reversed(range(x.ndim)), x.dtype)
            for name, x in inputs.items()
        }
        known = run(graph, values, True, jax.random.split(jax.random.key(0)))
        results = [tensor(known[x] if isinstance(x, str) else x) for x in graph.outputs]
        types[:] = [x.dtype for x in results]
        return [x.laid_out() for x in results]

    types = []
    twice = {name: np.stack([tensor(x.T).laid_out()[0]] * 2) for name, x in inputs.items()}
    return compute, twice, types


def test_each_operator_passes_its_node_tests():
    cases, ready, refused, wrong = collect(), [], {}, []
    assert TAKEN - set(cases) == {"Bernoulli", *(name for name in TAKEN if "Random" in name)}
    for operator, group in cases.items():
        for case in group:
            try:
                ready.append((case, *prepare(case)))
            except UnsupportedError as error:
                refused[case.name] = str(error)
        assert any(case.name not in refused for case in group), operator
    assert not {name: why for name, why in refused.items() if not re.search(REFUSALS, why)}
    # One program, unoptimised: compiling is all the work.
    quickly = {"xla_backend_optimization_level": 0}
    together = jax.jit(
        lambda given: [x[1](y) for x, y in zip(ready, given, strict=True)], compiler_options=quickly
    )
    for (case, _, _, types), results in zip(ready, together([x[2] for x in ready]), strict=True):
        for got, dtype, expected in zip(results, types, expected_of(case), strict=True):
            # We compute in float32, whatever the type.
            rtol, atol = (4e-3, 1e-3) if dtype == np.float16 else (case.rtol, max(case.atol, 1e-6))
            same = got.shape[1:] == expected.shape and dtype == expected.dtype
            if not (same and np.allclose(got, expected, rtol, atol, equal_nan=True)):
                wrong.append(case.name)
    print(f"{len(ready)} cases of {len(cases)} operators ran, and {len(refused)} were refused.")
    assert not wrong
