"""Open an ONNX detector: onnxruntime as its judge, and its graph in JAX for gradients."""

import ast
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from fbua_jax.core.boxes import SUPPRESS_ABOVE
from fbua_jax.core.candidates import as_output
from fbua_jax.core.canvas import extents
from fbua_jax.core.devices import on_cpu, true_float32, tuned_jit
from fbua_jax.core.files import digest
from fbua_jax.core.types import Images, Model, Output
from fbua_jax.errors import require
from fbua_jax.models.external import scores
from fbua_jax.models.external.detectors import decoding
from fbua_jax.models.external.detectors.interface import Detector, Request
from fbua_jax.models.external.detectors.letterbox import USUAL_SIZE, Letterbox
from fbua_jax.models.external.formats import file_format
from fbua_jax.models.external.interface import Feeding
from fbua_jax.models.external.onnx.graph import opset_of, trace
from fbua_jax.models.external.onnx.metadata import description
from fbua_jax.models.external.onnx.module import Classifier, OnnxModule
from fbua_jax.models.external.onnx.nodes import Node, names_read, needed_for, nodes_of
from fbua_jax.models.external.onnx.opening import content_digest, read_graph, runtime_of
from fbua_jax.models.external.onnx.session import Session, first_session, fixed_sides
from fbua_jax.models.external.onnx.tensor import UnsupportedError
from fbua_jax.models.external.onnx.weights import split_weights
from fbua_jax.models.freezing import freeze
from fbua_jax.models.network import Network
from fbua_jax.settings import Preprocessing, show_size, sides

_CHOOSING = {"NonMaxSuppression", "NonZero", "TopK"}  # operators that pick among candidates
_TRIED = 3  # of the last tensors before those
_SCORE_ERROR, _BOX_ERROR = 0.05, 0.05  # between JAX and onnxruntime; the second is of the input


def open_onnx(path: Path, request: Request) -> Detector:
    """Open an export of YOLOv5, YOLOv8 or YOLO11, with or without suppression in its graph."""
    require(
        file_format(path) != "checkpoint",
        f"{path} is a PyTorch checkpoint, and opening one can run code in it. Export it to ONNX; "
        "or, if you trust it, return the model, such as ultralytics.YOLO(FILE), from a function, "
        "and name that as --model package.module:build.",
    )
    runtime = runtime_of(path, threads=1)
    stated = _stated(runtime)
    require(
        stated.get("task", "detect") == "detect",
        f"{path} was exported for the task '{stated.get('task')}', and gives arrays of shape "
        f"{' and '.join(str(x.shape) for x in runtime.get_outputs())}. We read upright boxes: "
        "give a detection model, or a function that returns boxes.",
    )
    names = stated.get("names", ())
    names = [names[key] for key in sorted(names)] if isinstance(names, dict) else names
    ours = description(path)
    classes = request.classes_of(path, ours.get("classes") or list(map(str, names)))
    letterbox = Letterbox(_sides(path, runtime, stated, request), ours=bool(ours))
    feeding = Feeding(Preprocessing(crop=letterbox.sides), None, request.mean, request.std)
    probes = np.stack([letterbox(picture) for picture in request.sample])[..., None]
    session = first_session(path, runtime, feeding, probes)
    judge = _Judge(session, letterbox, len(classes))
    judge = replace(judge, layout=judge.recognised(probes[:1]))
    judge(request.sample)
    try:
        proto, reason = read_graph(path), ""
    except Exception as error:  # such as onnxruntime's own format
        proto, reason = None, f"onnx cannot read its graph: {scores.one_line(error)}"
    content = content_digest(proto) if proto else digest(path)
    detector = Detector(
        hashlib.sha256(f"{content} {feeding}".encode()).hexdigest(),
        judge,
        classes,
        min(letterbox.sides),
        letterbox.phrase,
        no_gradient=reason,
        notes=session.input.channels.notes + _SUPPRESSES * (judge.layout is None),
    )
    return _with_gradients(detector, judge, proto, probes) if proto else detector


_SUPPRESSES = (
    "The model suppresses boxes itself. Those below its own threshold of confidence are never "
    "seen, which lowers AP; for the full figure, export it with conf=0.001.",
)


def _stated(runtime: Any) -> dict[str, Any]:
    """The metadata that YOLO's exporters write, as Python's literals."""
    stated = dict(runtime.get_modelmeta().custom_metadata_map)
    for key in stated.keys() & {"names", "imgsz"}:
        text = stated.pop(key)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            stated[key] = ast.literal_eval(text)
    return stated


def _sides(path: Path, runtime: Any, stated: Mapping, request: Request) -> tuple[int, int]:
    if fixed := fixed_sides(runtime):
        require(
            sides(request.size or fixed) == fixed,
            f"{path} takes only images of {show_size(fixed)} px: drop --size.",
        )
        return fixed
    size = request.size or stated.get("imgsz", USUAL_SIZE)
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


@dataclass(frozen=True, eq=False)
class _Judge:
    """Finds ships with onnxruntime."""

    session: Session
    letterbox: Letterbox
    classes: int
    layout: decoding.Dense | None = None  # None if the graph suppresses

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        # A whole call on each core is faster than all cores on each call.
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            calls = pool.map(self._find, batched(pictures, self.session.input.batch, strict=False))
            return [rows for found in calls for rows in found]

    def _find(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        found, inputs = [], np.stack(list(map(self.letterbox, pictures)))[..., None]
        for picture, rows in zip(pictures, self.on_inputs(inputs), strict=False):
            shift, gain = self.letterbox.undoing(np.array(picture.shape))
            rows = np.c_[(rows[:, :4] - shift) * gain, rows[:, 4:]]
            found.append(decoding.checked(self.session.label, rows, picture.shape, self.classes))
        return found

    def recognised(self, inputs: np.ndarray) -> decoding.Dense | None:
        first = next(iter(self._outputs(inputs).values()))
        layout = (
            None if decoding.is_suppressed(first) else decoding.dense_layout(first, self.classes)
        )
        is_ours = layout and self.letterbox.ours
        return replace(layout, suppress_above=SUPPRESS_ABOVE) if layout and is_ours else layout

    def on_inputs(self, inputs: np.ndarray) -> list[np.ndarray]:
        """The detections of one call, in the input's pixels."""
        outputs, label = self._outputs(inputs), self.session.label
        first, count = next(iter(outputs.values())), self.session.input.batch
        if self.layout:
            return self.layout.detections(first)
        if decoding.is_suppressed(first):
            return [decoding.as_rows(label, rows) for rows in first]
        if first.ndim == 2 and first.shape[1] == 7:  # the image, corners, class and score
            return [first[first[:, 0] == image, 1:] for image in range(count)]
        named = decoding.by_name(outputs)
        if "scores" in named and named.get("boxes", first).shape == (*named["scores"].shape, 4):
            named = {key: x if first.ndim > 2 or count > 1 else x[None] for key, x in named.items()}
            each = ({key: x[image] for key, x in named.items()} for image in range(count))
            return [decoding.as_rows(label, arrays) for arrays in each]
        raise decoding.unreadable(label, outputs, self.classes)

    def _outputs(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [output.name for output in self.session.runtime.get_outputs()]
        arrays = (np.asarray(x, np.float32) for x in self.session.outputs(inputs))
        return dict(zip(names, arrays, strict=True))


@dataclass(frozen=True)
class _Candidates:
    """The static half of the differentiable model: letterbox, graph and decoding."""

    network: Network
    shape: tuple[int, ...]  # of the graph's output for one image
    layout: decoding.Dense
    letterbox: Letterbox
    classes: int

    def __call__(self, variables: Any, images: Images) -> Output:
        flat = self.network(variables, self.letterbox.of_canvases(images)).logits
        rows = self.layout.rows(flat.reshape(-1, *self.shape), jnp)
        shift, gain = jax.vmap(self.letterbox.undoing)(extents(images))
        corners = (rows[..., :4] - shift[:, None]) * gain[:, None]
        return as_output(jnp.concatenate([corners, rows[..., 4:]], -1), self.classes)


def _with_gradients(
    detector: Detector, judge: _Judge, proto: onnx.ModelProto, probes: np.ndarray
) -> Detector:
    nodes, output = nodes_of(proto.graph), proto.graph.output[0].name
    reason = "no tensor before its suppression holds a YOLO's candidates"
    for name in [output] if judge.layout else _before_suppression(proto, nodes):
        try:
            model = _differentiable(detector, judge, nodes, opset_of(proto), name, probes)
        except UnsupportedError as error:
            reason = f"its graph has {error}, which we cannot run in JAX"
        except Exception as error:  # a graph that we misread must not stop the other attacks
            reason = f"its graph fails in JAX: {type(error).__name__}: {scores.one_line(error)}"
        else:
            if model:
                return replace(detector, model=model)
            reason = "in JAX its graph does not give onnxruntime's boxes"
    return replace(detector, no_gradient=reason)


def _before_suppression(proto: onnx.ModelProto, nodes: Sequence[Node]) -> list[str]:
    """The last joined tensors that are made before any candidate is picked, latest first."""
    chosen: set[str] = set()
    from_image, joined = {x.name for x in proto.graph.input}, list[str]()
    for node in needed_for([x.name for x in proto.graph.output], nodes):
        read = set(names_read(node))
        if node.operator in _CHOOSING or read & chosen:
            chosen.update(node.outputs)
        elif read & from_image and node.operator != "Shape":
            from_image.update(node.outputs)
            joined += node.outputs if node.operator == "Concat" else ()
    return joined[::-1][:_TRIED]


def _differentiable(
    detector: Detector, judge: _Judge, nodes: Sequence[Node], opset: int, name: str, probes: Any
) -> Model | None:
    """The graph up to the tensor `name`, if that holds the boxes which onnxruntime finds."""
    feed, letterbox = judge.session.input, judge.letterbox
    inputs = {feed.name: np.broadcast_to(np.zeros((), feed.dtype), feed.shape)}
    graph, weights, arrays = split_weights(trace(nodes, opset, inputs, [name]))
    shape = graph.shapes[name][1:]
    if len(shape) != 2 or min(shape) - judge.classes not in (4, 5):
        return None
    module = OnnxModule(
        Classifier(graph, weights, feed, scores.Reading(), False, detector.fingerprint)
    )
    network = Network("onnx", module, letterbox.sides, Preprocessing(letterbox.sides), on_cpu())
    inner = freeze(network.bind({"params": jax.device_put(arrays)}, detector.classes))
    with true_float32():
        flat = tuned_jit(lambda model, images: model(images).logits)(inner, probes[:1])
    output = np.asarray(flat).reshape(1, *shape)
    layout = decoding.dense_layout(output, judge.classes)
    if not layout or not _agree(layout.rows(output)[0], judge.on_inputs(probes[:1])[0], letterbox):
        return None
    assert isinstance(inner.apply, Network)
    apply = _Candidates(inner.apply, shape, layout, letterbox, judge.classes)
    return replace(inner, apply=apply, origin=None)


def _agree(candidates: np.ndarray, detections: np.ndarray, letterbox: Letterbox) -> bool:
    """Whether each of the best detections is among the candidates."""
    best = detections[np.argsort(-detections[:, 5])[:10]]
    errors = np.abs(best[best[:, 5] > 0, None] - candidates[None])
    near = errors[..., :4].max(-1) <= _BOX_ERROR * max(letterbox.sides)
    return bool((near & (errors[..., 5] <= _SCORE_ERROR)).any(1).all())
