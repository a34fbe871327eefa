"""An ONNX graph's nodes as plain Python values, with quantised operators written out in floats."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MICROSOFT = "com.microsoft."  # the domain of onnxruntime's own operators
# As the standard ones of these names.
_ALIASES = {_MICROSOFT + name for name in ("DequantizeLinear", "Gelu", "QuantizeLinear")}
# Operators whose inputs are (values, scale, zero point) for each operand, then the result's two.
_QUANTISED = {"QLinearConv": ("Conv", 2), "QLinearMatMul": ("MatMul", 2)} | {
    f"{_MICROSOFT}QLinear{name}": (name, 2 if name in ("Add", "Mul") else 1)
    for name in (
        "Add",
        "AveragePool",
        "GlobalAveragePool",
        "LeakyRelu",
        "Mul",
        "Sigmoid",
        "Softmax",
    )
}
_INTEGER = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
LOWERED = {*_QUANTISED, *_INTEGER, f"{_MICROSOFT}QGemm", f"{_MICROSOFT}QLinearConcat"}
# They change the form of scores, and not their meaning.
_NEUTRAL = {
    "Cast",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "QuantizeLinear",
    "DequantizeLinear",
}


class Node(NamedTuple):
    operator: str
    inputs: Sequence[Any]  # names, with "" for one that is left out; once traced, constants too
    outputs: Sequence[str]
    attributes: dict[str, Any]


def operator_of(node: onnx.NodeProto) -> str:
    name = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    return node.op_type if name in _ALIASES else name


def nodes_of(graph: onnx.GraphProto) -> list[Node]:
    """In order. Each initialiser becomes a Constant."""
    nodes = [Node("Constant", (), (x.name,), {"value": x}) for x in graph.initializer]
    for proto in graph.node:
        values = {item.name: helper.get_attribute_value(item) for item in proto.attribute}
        values = {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}
        node = Node(operator_of(proto), tuple(proto.input), tuple(proto.output), values)
        nodes += _lowered(node) if node.operator in LOWERED else [node]
    return nodes


def names_read(node: Node) -> Iterator[str]:
    """Its inputs, and what its branches read."""
    yield from (name for name in node.inputs if isinstance(name, str) and name)
    for branch in node.attributes.values():
        if isinstance(branch, onnx.GraphProto):
            yield from (output.name for output in branch.output)
            for inner in nodes_of(branch):
                yield from names_read(inner)


def needed_for(outputs: Iterable[str], nodes: Sequence[Node]) -> list[Node]:
    """The nodes on which `outputs` depend, with their unread outputs unnamed."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            kept.append(node._replace(outputs=[x if x in wanted else "" for x in node.outputs]))
            wanted.update(names_read(node))
    return kept[::-1]


def last_step(output: str, nodes: Sequence[Node]) -> Node | None:
    """The node that makes `output`, but for changes of its shape and type."""
    for node in reversed(nodes):
        if output in node.outputs:
            if node.operator not in _NEUTRAL:
                return node
            output = node.inputs[0]
    return None


def _lowered(node: Node) -> list[Node]:
    """A quantised operator as its float form, between DequantizeLinear and QuantizeLinear."""
    inputs = [*node.inputs, *[""] * 9]
    nodes: list[Node] = []
    attributes = {name: x for name, x in node.attributes.items() if name != "opset"}
    if not attributes.get("channels_last"):
        attributes.pop("channels_last", None)

    def add(operator: str, *names: str, **attributes: Any) -> str:
        nodes.append(Node(operator, names, (f"{node.outputs[0]}\0{len(nodes)}",), attributes))
        return nodes[-1].outputs[0]

    def number(x: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(x, np.float32)))

    def floats(first: int, axis: int = 1) -> str:
        return add("DequantizeLinear", *inputs[first : first + 3], axis=axis)

    def bias(name: str) -> str:  # in steps of the product of the operands' scales
        if not name:
            return ""
        step = add("Mul", inputs[1], inputs[4])
        step = add("Mul", step, number(attributes.get("alpha", 1)))
        return add("Mul", add("Cast", name, to=onnx.TensorProto.FLOAT), step)

    result: Sequence[str] = ()
    if node.operator in _INTEGER:
        operator, one = _INTEGER[node.operator], number(1)
        axes = (1, 0) if operator == "Conv" else (-2, -1)
        operands = [
            add("DequantizeLinear", inputs[i], one, inputs[i + 2], axis=axes[i]) for i in (0, 1)
        ]
        add("Cast", add(operator, *operands, **attributes), to=onnx.TensorProto.INT32)
    elif node.operator.endswith("QGemm"):
        operands = [floats(0), floats(3, 0 if attributes.get("transB") else 1), bias(inputs[6])]
        add("Gemm", *operands, **attributes)
        result = inputs[7:9]
    elif node.operator.endswith("QLinearConcat"):
        add("Concat", *map(floats, range(2, len(node.inputs), 3)), **attributes)
        result = inputs[:2]
    else:
        operator, count = _QUANTISED[node.operator]
        axes = (1, 0) if operator == "Conv" else (-2, -1)
        operands = [floats(3 * i, axes[i]) for i in range(count)]
        add(operator, *operands, *[bias(inputs[8])] * (operator == "Conv"), **attributes)
        result = inputs[3 * count : 3 * count + 2]
    if any(result):
        add("QuantizeLinear", nodes[-1].outputs[0], *result)
    return [*nodes[:-1], nodes[-1]._replace(outputs=node.outputs)]
