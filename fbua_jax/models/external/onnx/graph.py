"""Trace an ONNX graph once, folding its shapes and constants in NumPy, and then run it in JAX."""

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jaxtyping import Array, PRNGKeyArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fbua_jax.core.types import Shape
from fbua_jax.models.external.onnx.nodes import Node, needed_for, nodes_of
from fbua_jax.models.external.onnx.operators import OPERATORS, draws
from fbua_jax.models.external.onnx.tensor import (
    Context,
    Tensor,
    UnsupportedError,
    Value,
    checked_type,
    refuse_if,
    tensor,
)

_NEWEST_OPSET = 29  # a later one might change what an operator means


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes that depend on the inputs. Their other inputs are arrays, or None."""

    nodes: Sequence[Node]
    outputs: Sequence[str | np.ndarray]
    opset: int
    shapes: Mapping[str, Shape]

    @property
    def random(self) -> bool:
        return any(node.operator in draws.OPERATORS and _draws(node) for node in self.nodes)


def opset_of(model: onnx.ModelProto) -> int:
    versions = (item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
    return max(versions, default=_NEWEST_OPSET)


def trace(
    nodes: Sequence[Node], opset: int, inputs: Mapping[str, Any], outputs: Sequence[str]
) -> Graph:
    """Find every tensor's shape, given `inputs` that have a shape and a dtype.

    Raises `UnsupportedError` if an operator, an attribute or a type is one that we lack.
    """
    refuse_if(opset > _NEWEST_OPSET, f"opset {opset}")
    values: dict[str, Any] = {}
    waiting, traced = deque(needed_for(outputs, nodes)), []

    def bound(name: str) -> Any:
        return name if isinstance(values.get(name), Tensor) else values[name] if name else None

    def walk() -> None:
        for name, x in inputs.items():
            dtype = checked_type(x.dtype)
            blank = jnp.zeros((1, *x.shape), bool if dtype.kind == "b" else np.float32)
            values[name] = Tensor.plain(blank, dtype)
        keys = jax.random.split(jax.random.key(0), 1)
        while waiting:
            named = waiting.popleft()
            node = named._replace(inputs=list(map(bound, named.inputs)))
            if node.operator == "If":
                waiting.extendleft(reversed(_branch(node)))
            elif not (_draws(node) or any(isinstance(x, str) for x in node.inputs)):
                values.update(zip(node.outputs, _fold(node, opset), strict=False))
            else:
                _check_known(node, waiting)
                results = _evaluate(node, values, Context(opset, keys=keys))
                values.update(results)
                if any(isinstance(result, Tensor) for result in results.values()):
                    traced.append(node)

    jax.eval_shape(walk)
    shapes = {name: x.shape for name, x in values.items() if isinstance(x, Tensor)}
    kept = needed_for(outputs, _with_swish(traced))
    return Graph(kept, list(map(bound, outputs)), opset, shapes)


def run(
    graph: Graph,
    values: Mapping[str, Tensor],
    tuned: bool = False,
    keys: PRNGKeyArray | None = None,
    transformed: Callable[[int, Array, int], Array | None] = lambda index, kernel, tile: None,
) -> dict[str, Value]:
    """Every tensor by name, given the inputs and weights.

    `keys` has one key for each call. `transformed` is `Context`'s, after the node's position.
    """
    known: dict[str, Value] = dict(values)
    for index, node in enumerate(graph.nodes):
        fresh = None
        if keys is not None and _draws(node):
            fresh = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
        context = Context(graph.opset, 1, tuned, fresh, partial(transformed, index))
        known |= _evaluate(node, known, context)
    return known


def _with_swish(nodes: Sequence[Node]) -> list[Node]:
    """Exporters write SiLU as x times Sigmoid(x). As one node, it keeps less for its gradient."""
    sigmoids = {node.outputs[0]: node.inputs[0] for node in nodes if node.operator == "Sigmoid"}

    def fused(node: Node) -> Node:
        if node.operator == "Mul" and all(isinstance(x, str) for x in node.inputs):
            for x, gate in node.inputs, node.inputs[::-1]:
                if sigmoids.get(gate) == x:
                    return Node("Swish", [x], node.outputs, {})
        return node

    return list(map(fused, nodes))


def _draws(node: Node) -> bool:
    if node.operator == "Dropout":
        return len(node.inputs) > 2 and bool(np.any(node.inputs[2]))
    return node.operator in draws.OPERATORS


def _check_known(node: Node, later: Sequence[Node]) -> None:
    """Name the operator if we lack it, and the later ones that we lack and that follow from it."""
    if node.operator in OPERATORS:
        return
    lacking, reached = [node.operator], set(node.outputs)
    for other in later:
        if other.operator not in ("Shape", "Size") and reached.intersection(other.inputs):
            reached.update(filter(None, other.outputs))
            lacking += [other.operator] * (other.operator not in {*OPERATORS, *lacking})
    raise UnsupportedError(f"the operator{'s' * (len(lacking) > 1)} {', '.join(lacking)}")


def _branch(node: Node) -> list[Node]:
    """The nodes that an If runs."""
    refuse_if(isinstance(node.inputs[0], str), "the operator If, on a value from the image")
    branch = node.attributes["then_branch" if node.inputs[0].all() else "else_branch"]
    pairs = zip(branch.output, node.outputs, strict=True)
    return nodes_of(branch) + [Node("Identity", [x.name], [y], {}) for x, y in pairs if y]


def _fold(node: Node, opset: int) -> list[np.ndarray]:
    """The results of a node whose inputs are constants, by ONNX's own NumPy implementation."""
    if node.operator == "Identity":
        return list(node.inputs)
    if node.operator == "Constant" and "value" in node.attributes:
        return [numpy_helper.to_array(node.attributes["value"])]
    refuse_if(not onnx.defs.has(node.operator), f"the operator {node.operator}")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(node.inputs)]
    results = [f"y{i}" for i in range(len(node.outputs))]
    proto = helper.make_node(node.operator, names, results, **node.attributes)
    graph = helper.make_graph(
        [proto], "", [], list(map(helper.make_empty_tensor_value_info, results))
    )
    # The reference has no DequantizeLinear before opset 19, which only added types to it.
    version = max(opset, 21) if node.operator.endswith("uantizeLinear") else opset
    given = {name: x for name, x in zip(names, node.inputs, strict=True) if name}
    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(graph, {"": version}).run(None, given)))


@cache
def _signature(operator: str) -> inspect.Signature:
    return inspect.signature(OPERATORS[operator])


def _evaluate(node: Node, values: Mapping[str, Value], context: Context) -> dict[str, Value]:
    signature, attributes = _signature(node.operator), dict(node.attributes)
    inputs = [values[x] if isinstance(x, str) else x for x in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    if "context" in signature.parameters:
        attributes["context"] = context._replace(outputs=len(node.outputs))
    try:
        if "attributes" not in signature.parameters:
            for name in attributes.keys() - signature.parameters.keys():
                raise UnsupportedError(f"the attribute {name}")
        try:
            signature.bind(*inputs, **attributes)
        except TypeError:
            raise UnsupportedError(f"{len(inputs)} inputs") from None
        results = OPERATORS[node.operator](*map(tensor, inputs[:1]), *inputs[1:], **attributes)
        results = results if isinstance(results, tuple) else (results,)
        refuse_if(any(node.outputs[len(results) :]), f"more outputs than {len(results)}")
    except UnsupportedError as error:
        raise UnsupportedError(f"{node.operator} with {error}") from None
    return {name: x for name, x in zip(node.outputs, results, strict=False) if name}
