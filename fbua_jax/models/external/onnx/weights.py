"""Which constants of a graph are weights, and how trained ones go back into the file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from fbua_jax.core.types import Shape
from fbua_jax.models.external.onnx.graph import Graph
from fbua_jax.models.external.onnx.nodes import Node, needed_for, nodes_of
from fbua_jax.models.external.onnx.operators.convolution import kernel_order
from fbua_jax.models.external.onnx.tensor import Axes, Tensor

_PRODUCTS = {"Conv", "Einsum", "Gemm", "MatMul"}
# Their second and third inputs are learned. Running statistics come after those.
_NORMS = {"PRelu", *(f"{x}Normalization" for x in ("Batch", "Group", "Instance", "Layer", "RMS"))}
# After the first layer, they hold biases, gains, positions and class tokens.
_JOINING = {"Add", "Concat", "Expand", "Mul", "Tile"}


class Weight(NamedTuple):
    """One use of a constant. Exporters share equal constants, so each use is trained apart."""

    node: str  # the name of the reading node's first output
    position: int  # among its inputs
    shape: Shape
    order: Axes  # of the axes of the array that is trained
    dtype: np.dtype

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def tensor(self, array: Any) -> Tensor:
        return Tensor.of(array[None], self.shape, self.order, self.dtype)


def split_weights(graph: Graph) -> tuple[Graph, dict[str, Weight], dict[str, np.ndarray]]:
    """The graph with names in place of its weights; and by those names, where and what they are."""
    nodes, weights, arrays = [], {}, {}
    learned: set[str] = set()  # tensors that come after a layer, unlike the preprocessing's
    for index, node in enumerate(graph.nodes):
        inside = any(isinstance(x, str) and x in learned for x in node.inputs)
        inputs, positions = list(node.inputs), _trained_inputs(node, inside, graph.shapes)
        for position in positions:
            name, value = f"{index}:{node.operator}:{position}", inputs[position]
            weight = Weight(
                node.outputs[0], position, value.shape, _order(node, value), value.dtype
            )
            others = [axis for axis in range(value.ndim) if axis not in weight.order]
            laid_out = value.transpose(*others, *weight.order).reshape(weight.stored_shape)
            weights[name], arrays[name] = weight, np.array(laid_out, np.float32, order="C")
            inputs[position] = name
        if inside or (positions and node.operator in _PRODUCTS):
            learned.update(node.outputs)
        nodes.append(node._replace(inputs=inputs))
    return replace(graph, nodes=nodes), weights, arrays


def _trained_inputs(node: Node, inside: bool, shapes: Mapping[str, Shape]) -> list[int]:
    floats = [
        position
        for position, x in enumerate(node.inputs)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isfinite(x).all()
    ]
    if node.operator in _PRODUCTS:
        on_images = any(isinstance(x, str) and len(shapes[x]) > 3 for x in node.inputs)
        # A matrix on the images themselves resizes them, or mixes their channels.
        return floats if inside or node.operator == "Conv" or not on_images else []
    if node.operator in _NORMS and inside:
        return [position for position in floats if position in (1, 2)]
    if node.operator in _JOINING and inside:  # a lone number is part of a formula
        return [position for position in floats if node.inputs[position].size > 1]
    return []


def _order(node: Node, value: np.ndarray) -> Axes:
    """As the layer reads it. Biases and gains become vectors, which weight decay spares."""
    if node.operator == "Conv" and value.ndim > 2:
        return kernel_order(value.ndim)
    transposed = node.attributes.get("transB") and value is node.inputs[1]
    axes = range(value.ndim)[:: -1 if transposed else 1]
    return tuple(axis for axis in axes if value.shape[axis] != 1)


def with_weights(
    model: onnx.ModelProto, weights: Mapping[str, Weight], arrays: Mapping[str, Any]
) -> onnx.ModelProto:
    """A copy of `model` that holds these weights, in the types that it had."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.ir_version = max(model.ir_version, 4)  # before, initialisers had to be inputs too
    graph, names = result.graph, {}
    by_output = {node.output[0]: node for node in graph.node}
    for key, weight in weights.items():
        inputs = by_output[weight.node].input
        names[key], inputs[weight.position] = inputs[weight.position], ""
    taken = _drop_unread(graph)
    for key, weight in weights.items():
        name = names[key]
        while name in taken:
            name += "_"
        taken.add(name)
        by_output[weight.node].input[weight.position] = name
        value = weight.tensor(np.asarray(arrays[key])).laid_out()[0].astype(weight.dtype)
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return result


def _drop_unread(graph: onnx.GraphProto) -> set[str]:
    """Remove the nodes and initialisers that no output needs. Returns the names that remain."""
    nodes = nodes_of(graph)
    needed = {x for node in needed_for((x.name for x in graph.output), nodes) for x in node.outputs}
    unread = {
        x for node in nodes if needed.isdisjoint(filter(None, node.outputs)) for x in node.outputs
    }

    def remove(items: Any, names: Sequence[str]) -> None:
        for index in reversed(range(len(items))):
            if names[index] in unread:
                del items[index]

    remove(graph.node, [next(filter(None, node.output)) for node in graph.node])
    for items in graph.initializer, graph.input, graph.value_info:
        remove(items, [item.name for item in items])
    return {x for node in nodes for x in node.outputs} - unread | {x.name for x in graph.input}
