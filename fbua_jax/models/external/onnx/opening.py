"""Open an ONNX classifier: onnxruntime as its judge, and its graph in JAX for gradients."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from onnx.inliner import inline_local_functions

from fbua_jax.core.devices import on_cpu
from fbua_jax.core.files import digest
from fbua_jax.core.types import Model
from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.formats import what_is
from fbua_jax.models.external.interface import External, Feeding
from fbua_jax.models.external.onnx.agreement import disagreement
from fbua_jax.models.external.onnx.graph import Graph, opset_of, trace
from fbua_jax.models.external.onnx.module import Classifier, OnnxModule
from fbua_jax.models.external.onnx.nodes import Node, last_step, nodes_of
from fbua_jax.models.external.onnx.operators import rounding
from fbua_jax.models.external.onnx.session import Session, connect, start_runtime
from fbua_jax.models.external.onnx.tensor import UnsupportedError
from fbua_jax.models.external.onnx.weights import split_weights, with_weights
from fbua_jax.models.network import Network
from fbua_jax.settings import as_size

FILE = "model.onnx"
_COMPARED = 16  # of the user's images
_ENDINGS: dict[str, scores.Activation] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    **dict.fromkeys(["Conv", "Gemm", "LogSoftmax", "MatMul"]),
}


def open_onnx(path: Path, feeding: Feeding, classes: Sequence[str], sample: np.ndarray) -> External:
    """Open the classifier in an ONNX file.

    Args:
        path: The file. Its weights may lie in files beside it.
        feeding: How images reach it.
        classes: Their names, in the order of its scores.
        sample: Some of the user's images [n, h, w, c], on which JAX must agree with onnxruntime.
    """
    runtime = runtime_of(path)
    sample = np.asarray(sample[:: -(-len(sample) // _COMPARED)], np.float32)
    probes = scores.probe_images(feeding.preprocessing.shape, sample)
    session = connect(path, runtime, feeding, probes, len(classes))
    try:
        proto = read_graph(path)
    except Exception as error:  # such as onnxruntime's own format
        judge = _judge(session, digest(path), [], feeding, classes, sample)[0]
        return replace(judge, no_gradient=f"onnx cannot read its graph: {scores.one_line(error)}")
    return _open(session, proto, feeding, tuple(classes), sample)


def runtime_of(path: Path, threads: int | None = None) -> Any:
    """Start onnxruntime on a file, or say what the file is instead."""
    require(path.is_file(), f"The model file {path} does not exist.")
    try:
        return start_runtime(path, threads)
    except Exception as error:  # onnxruntime's exceptions share no base
        raise InputError(
            what_is(path) or f"Cannot open {path} as an ONNX model: {scores.one_line(error)}"
        ) from error


def read_graph(path: Path) -> onnx.ModelProto:
    proto = onnx.load(path, "protobuf")
    return inline_local_functions(proto) if proto.functions else proto


def _judge(
    session: Session,
    content: str,
    nodes: Sequence[Node],
    feeding: Feeding,
    classes: Sequence[str],
    sample: np.ndarray,
) -> tuple[External, scores.Reading]:
    """The model without gradients, and how its scores are read."""
    notes = session.input.channels.notes
    if any(node.operator.endswith("DynamicQuantizeLinear") for node in nodes):
        # Its ranges span the batch, so an image's scores would depend on its neighbours.
        session = replace(session, input=replace(session.input, fixed=True))
    probes = scores.probe_images(feeding.preprocessing.shape, sample)
    reading = scores.read_scores(session.label, session(probes), len(classes))
    if (last := last_step(session.output, nodes)) and last.operator in _ENDINGS:
        reading = replace(reading, activation=_ENDINGS[last.operator])

    def predict(images: np.ndarray) -> np.ndarray:
        return reading(session(images))

    fingerprint = hashlib.sha256(f"{content} {feeding}".encode()).hexdigest()
    random = scores.is_random(session, sample[:4])
    notes += reading.notes(classes)
    return External(fingerprint, predict, None, random=random, notes=notes), reading


def _open(
    session: Session,
    proto: onnx.ModelProto,
    feeding: Feeding,
    classes: tuple[str, ...],
    sample: np.ndarray,
) -> External:
    nodes, content = nodes_of(proto.graph), content_digest(proto)
    judge, reading = _judge(session, content, nodes, feeding, classes, sample)
    judge = replace(judge, export=partial(_export, proto))
    try:
        classifier, arrays = _classifier(session, nodes, opset_of(proto), reading, judge)
        size = as_size(feeding.sides, "--size")
        network = Network("onnx", OnnxModule(classifier), size, feeding.preprocessing, on_cpu())
        model: Model = network.bind({"params": jax.device_put(arrays)}, classes)
        rounded = _roundings(classifier.graph) + ["its uint8 input"] * (
            session.input.dtype.kind == "u"
        )
        half = any(weight.dtype == np.float16 for weight in classifier.weights.values())
        arithmetic = "rounded" if rounded else "float16" if half else "float32"
        reason = disagreement(
            model, judge.predict, sample, arithmetic, reading.activation, judge.random
        )
    except UnsupportedError as error:
        reason = f"its graph has {error}, which we cannot run in JAX"
    except Exception as error:  # a graph that we misread must not stop the attacks that need none
        reason = f"its graph fails in JAX: {type(error).__name__}: {scores.one_line(error)}"
    if reason:
        return replace(judge, no_gradient=reason)

    def with_variables(variables: Any) -> External:
        trained = with_weights(proto, classifier.weights, variables["params"])
        runtime = start_runtime(trained.SerializeToString())
        return _open(replace(session, runtime=runtime), trained, feeding, classes, sample)

    notes = [*judge.notes]
    if rounded:
        notes += [
            f"The model rounds values ({', '.join(rounded)}). Gradients pass straight through, as "
            "if nothing were rounded; onnxruntime scores every figure."
        ]
    quantised = any(node.operator == "DequantizeLinear" for node in nodes)
    top_level = {node.output[0] for node in proto.graph.node}
    writable = {weight.node for weight in classifier.weights.values()} <= top_level
    trains = arrays and writable and not quantised
    return replace(
        judge, model=model, notes=tuple(notes), with_variables=with_variables if trains else None
    )


def _classifier(
    session: Session, nodes: Sequence[Node], opset: int, reading: scores.Reading, judge: External
) -> tuple[Classifier, dict[str, np.ndarray]]:
    output, last, feed = session.output, last_step(session.output, nodes), session.input
    cut = last is not None and last.operator in ("Sigmoid", "Softmax")
    softmax = cut and reading.activation == "softmax"
    if last and cut:
        output, reading = last.inputs[0], replace(reading, activation=None)
    if not judge.random:  # onnxruntime may drop a Dropout that is in training mode
        nodes = [n._replace(inputs=n.inputs[:2]) if n.operator == "Dropout" else n for n in nodes]
    inputs = {feed.name: np.broadcast_to(np.zeros((), feed.dtype), feed.shape)}
    graph, weights, arrays = split_weights(trace(nodes, opset, inputs, [output]))
    return Classifier(graph, weights, feed, reading, softmax, judge.fingerprint), arrays


def _roundings(graph: Graph) -> list[str]:
    """The names of the graph's operators that round."""

    def rounds(node: Node) -> bool:
        if node.operator == "Cast":
            return rounding.named_type(node.attributes["to"]).kind in "iu"
        return node.operator not in ("CastLike", "DequantizeLinear")

    candidates = (node for node in graph.nodes if node.operator in rounding.OPERATORS)
    return sorted({node.operator for node in candidates if rounds(node)})


def content_digest(proto: onnx.ModelProto) -> str:
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()


def _export(proto: onnx.ModelProto) -> tuple[bytes, dict[str, bytes]]:
    content = proto.SerializeToString()
    return content, {FILE: content}
