"""Open a PyTorch detector: Ultralytics', YOLOv5's or torchvision's. This file needs PyTorch."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fbua_jax.core.candidates import as_output
from fbua_jax.core.canvas import extents
from fbua_jax.core.types import Images, Model, Output
from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores
from fbua_jax.models.external.detectors import decoding
from fbua_jax.models.external.detectors.interface import Detector, Request
from fbua_jax.models.external.detectors.letterbox import GREY, USUAL_SIZE, Letterbox
from fbua_jax.models.external.plugin import Plugin
from fbua_jax.models.external.torch_bridge import bridged
from fbua_jax.models.external.torch_files import load_weights
from fbua_jax.models.external.torch_host import ONE_AT_A_TIME, TorchHost
from fbua_jax.models.external.torch_module import (
    code_digest,
    owned_module,
    private_copy,
    unwrapped,
)
from fbua_jax.settings import sides

_CANDIDATES = 1024  # of a picture, the best, which attacks see
_BATCH_PIXELS = 4 * 320**2
_WRAPPERS = {"AutoBackend", "AutoShape", "DetectMultiBackend"}
# With these, a torchvision detector returns all its candidates, and their scores have gradients.
_UNSUPPRESSED = {"score_thresh": 0.0, "nms_thresh": 1.0, "detections_per_img": _CANDIDATES}

type Rows = Callable[[Sequence[Tensor]], list[Tensor]]  # like `Find`, on tensors


def open_torch(source: Any, request: Request, weights: Path | None = None) -> Detector:
    """Open a module, or the `Plugin` that holds one. The caller's module stays as it was."""
    given = source.value if isinstance(source, Plugin) else source
    name = source.name if isinstance(source, Plugin) else type(given).__name__
    with ONE_AT_A_TIME, torch.inference_mode(False):
        inner = _network_in(given)
        is_named = isinstance(source, Plugin)
        module = (
            owned_module(replace(source, value=inner)) if is_named else private_copy(name, inner)
        )
        notes = load_weights(name, module, weights) if weights else ()
        module = unwrapped(module).float().requires_grad_(False)
        for layer in module.modules():
            layer.training = (
                False  # not by `train`, which in Ultralytics' wrapper starts a training
            )
        content = _digest(module) + repr(replace(request, sample=())).encode()
        kind = _torchvision if _torchvision_in(module) else _yolo
        detector, candidates = kind(name, module, request)
        detector.find(request.sample)
    host = _Host(name, module, candidates)
    batch = min(max(_BATCH_PIXELS // detector.side**2, 1), 4) if kind is _yolo else 1
    return replace(
        detector,
        fingerprint=hashlib.sha256(content + detector.feeding.encode()).hexdigest(),
        model=Model({}, _Bridge(host, len(detector.classes)), detector.classes, batch),
        notes=notes + detector.notes,
    )


def _network_in(module: Any) -> Any:
    """The network in a YOLO maker's wrapper, such as `ultralytics.YOLO`, which letterboxes."""
    while any(
        kind.__name__ in _WRAPPERS or kind.__module__ == "ultralytics.engine.model"
        for kind in type(module).__mro__
    ):
        require(
            isinstance(getattr(module, "model", None), nn.Module),
            f"This {type(module).__name__} holds no PyTorch network. If it runs an ONNX file, give "
            "that file.",
        )
        module = module.model
    return module


def _torchvision_in(module: nn.Module) -> Any:
    """The part that is a torchvision detector, known by its own resizing; None if there is none."""
    parts = (x for x in module.modules() if hasattr(getattr(x, "transform", None), "min_size"))
    return next(parts, None)


def _digest(module: nn.Module) -> bytes:
    digest = hashlib.sha256(code_digest(module))
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.digest()


def _tensors(pictures: Sequence[np.ndarray], module: nn.Module) -> list[Tensor]:
    device = next(module.parameters(), torch.empty(0)).device
    return [torch.tensor(picture, device=device) for picture in pictures]


def _run(name: str, module: nn.Module, images: Any) -> Any:
    try:
        return module(images)
    except Exception as error:  # the user's code
        raise InputError(
            f"{name} fails on images of shape {[len(images), *images[0].shape]}: "
            f"{type(error).__name__}: {scores.one_line(error)}"
        ) from error


def _torchvision(name: str, module: nn.Module, request: Request) -> tuple[Detector, Rows]:
    """It resizes and normalises its images itself, and suppresses its boxes."""
    require(
        not (request.size or request.mean or request.std),
        f"{name} holds its own normalisation and size: drop --mean, --std and --size.",
    )
    inner, classes = _torchvision_in(module), request.classes_of(name, ())
    transform, head = inner.transform, getattr(inner, "roi_heads", inner)
    first = _first_label(name, inner, len(classes))
    head.mask_predictor = head.keypoint_predictor = None  # only the boxes are scored

    def rows(pictures: Sequence[Tensor]) -> list[Tensor]:
        # One at a time, as the padding of a batch would make a scene's boxes depend on the others.
        return [_rows_of(picture.expand(len(transform.image_mean), -1, -1)) for picture in pictures]

    def _rows_of(image: Tensor) -> Tensor:
        answer = _run(name, module, [image])
        if not (isinstance(answer, list) and {"boxes", "labels", "scores"} <= set(answer[0])):
            raise decoding.unreadable(name, answer)
        found = answer[0]
        named = torch.column_stack([found["boxes"], found["labels"] - first, found["scores"]])
        return named[found["labels"] >= first]

    def find(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        with ONE_AT_A_TIME, torch.no_grad():
            found = rows(_tensors(pictures, module))
        pairs = zip(found, pictures, strict=True)
        return [
            decoding.checked(name, x.numpy(force=True), p.shape, len(classes)) for x, p in pairs
        ]

    def candidates(pictures: Sequence[Tensor]) -> list[Tensor]:
        usual = {key: getattr(head, key) for key in _UNSUPPRESSED}
        vars(head).update(_UNSUPPRESSED)
        try:
            return rows(pictures)
        finally:
            vars(head).update(usual)

    side = min(transform.fixed_size or (transform.min_size[-1], transform.max_size))
    return Detector(
        "", find, classes, side, "each scene as it is, and resizes it itself"
    ), candidates


def _first_label(name: str, detector: Any, classes: int) -> int:
    """torchvision keeps label 0 for the background, but RetinaNet and FCOS can do without one."""
    if hasattr(detector, "roi_heads"):
        last = getattr(detector.roi_heads.box_predictor, "cls_score", None)
        count, allowed = getattr(last, "out_features", classes + 1), [classes + 1]
    else:
        head = detector.head.classification_head
        count = getattr(head, "num_classes", getattr(head, "num_columns", classes + 1))
        allowed = [classes + 1, classes] if hasattr(head, "num_classes") else [classes + 1]
    require(
        count in allowed,
        f"{name} has {count} labels, but the data needs {classes + 1}, with the background. Give "
        "data with the same classes, or a function that returns boxes.",
    )
    return count - classes


def _yolo(name: str, module: Any, request: Request) -> tuple[Detector, Rows]:
    """It takes a letterboxed batch, and returns its candidates."""
    names, settings = getattr(module, "names", ()), getattr(module, "args", {})
    names = [names[key] for key in sorted(names)] if isinstance(names, Mapping) else names
    classes = request.classes_of(name, list(map(str, names)))
    settings = settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", {})
    size = request.size or settings.get("imgsz") or USUAL_SIZE
    stride = int(torch.as_tensor(getattr(module, "stride", 0)).max())
    letterbox = Letterbox(sides(tuple(size) if isinstance(size, list) else size), stride)
    stem = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = scores.Channels(1, stem.in_channels if stem else 3, request.mean, request.std)
    channels = channels if channels.taken in (1, 3) else replace(channels, taken=3)
    _fold_batch_norms(module)
    module.to(memory_format=torch.channels_last)

    def outputs(pictures: Sequence[Tensor]) -> list[Tensor]:
        return _by_shape(partial(_first_output, name, module, channels), letterbox, pictures)

    with torch.no_grad():
        output = outputs(_tensors(request.sample[:1], module))[0][None].numpy(force=True)
    layout = decoding.dense_layout(output, len(classes))
    layout = None if decoding.is_suppressed(output) else layout
    if not (layout or decoding.is_suppressed(output)):
        raise decoding.unreadable(name, output, len(classes))

    def candidates(pictures: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for picture, output in zip(pictures, outputs(pictures), strict=True):
            rows = layout.rows(output, torch) if layout else output[:, [0, 1, 2, 3, 5, 4]]
            shift, gain = map(rows.new_tensor, letterbox.undoing(np.array(picture.shape)))
            found.append(torch.cat([(rows[:, :4] - shift) * gain, rows[:, 4:]], 1))
        return found

    def find(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        with ONE_AT_A_TIME, torch.no_grad():
            found = [rows.numpy(force=True) for rows in candidates(_tensors(pictures, module))]
        found = [decoding.suppressed(x, layout.suppress_above) if layout else x for x in found]
        pairs = zip(found, pictures, strict=True)
        return [decoding.checked(name, rows, p.shape, len(classes)) for rows, p in pairs]

    side = min(letterbox.sides)
    return Detector("", find, classes, side, letterbox.phrase, notes=channels.notes), candidates


def _fold_batch_norms(module: Any) -> None:
    """As YOLO's makers do before they predict."""
    if hasattr(module, "is_fused"):
        module.fuse(verbose=False)
        module.requires_grad_(False)


def _by_shape(
    run: Callable[[Tensor], Tensor], letterbox: Letterbox, pictures: Sequence[Tensor]
) -> list[Tensor]:
    """Letterbox the pictures, and run those of one shape together."""
    alike: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
    for row, picture in enumerate(pictures):
        resized, (top, left), whole = letterbox.placement(np.array(picture.shape))
        x = nn.functional.interpolate(picture[None, None], resized.tolist(), mode="bilinear")
        bottom, right = whole - resized - (top, left)
        x = nn.functional.pad(x, (left, right, top, bottom), value=GREY)
        alike[x.shape][row] = x
    found: dict[int, Tensor] = {}
    for shape, inputs in alike.items():
        parts = torch.cat(list(inputs.values())).split(max(_BATCH_PIXELS // shape.numel(), 1))
        found.update(zip(inputs, torch.cat(list(map(run, parts))), strict=True))
    return [found[row] for row in range(len(pictures))]


def _first_output(name: str, module: nn.Module, channels: scores.Channels, grey: Tensor) -> Tensor:
    mean, std = (
        grey.new_tensor(x).view(1, -1, 1, 1) for x in (channels.mean or 0, channels.std or 1)
    )
    images = (grey.expand(-1, channels.taken, -1, -1) - mean) / std
    answer = _run(name, module, images.contiguous(memory_format=torch.channels_last))
    first = answer[0] if isinstance(answer, tuple | list) and answer else answer
    if not isinstance(first, Tensor) or first.ndim != 3:
        raise decoding.unreadable(name, answer)
    return first


class _Host(TorchHost):
    """Gives the best candidates of the pictures on their canvases. Its weights never change."""

    def __init__(self, name: str, module: nn.Module, candidates: Rows) -> None:
        super().__init__(name, module, 6 * _CANDIDATES)
        self._candidates = candidates

    def load(self, variables: Any) -> None:
        pass

    def _logits(self, images: Tensor, seed: int, training: bool) -> Tensor:
        sizes = extents(images.numpy(force=True))
        found = self._candidates([x[:h, :w, 0] for x, (h, w) in zip(images, sizes, strict=True)])
        best = [rows[rows[:, 5].argsort(descending=True)[:_CANDIDATES]] for rows in found]
        filled = [nn.functional.pad(rows, (0, 0, 0, _CANDIDATES - len(rows))) for rows in best]
        return torch.stack(filled).flatten(1)


@dataclass(frozen=True, eq=False)
class _Bridge:
    host: _Host
    classes: int

    def __call__(self, variables: Any, images: Images) -> Output:
        flat, _ = bridged(self.host, {}, {}, images, None)
        return as_output(flat.reshape(len(images), -1, 6), self.classes)
