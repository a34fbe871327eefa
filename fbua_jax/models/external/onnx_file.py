"""A classifier in an ONNX file, as a predictor. It gives scores and no gradients."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax.core.files import digest
from fbua_jax.core.resizing import resize
from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores as foreign
from fbua_jax.settings import MAX_SIZE

DESCRIPTION = "fbua"  # the key of what `fbua export` says about a file
_BATCH = 64
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class OnnxClassifier:
    """Call it on [n, crop, crop, 1] in [0, 1] to get logits, whatever layout the file wants."""

    def __init__(
        self,
        file: Path,
        crop: int,
        classes: int,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> None:
        self.file, self._classes, self._session = file, classes, _open(file)
        inputs = self._session.get_inputs()
        require(
            len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].type in _TYPES,
            f"{file} must take one float image batch of four axes; it takes "
            f"{', '.join(f'{own.type} {own.shape}' for own in inputs)}.",
        )
        self._input = inputs[0]
        batch, *axes = (n if isinstance(n, int) and n > 0 else None for n in self._input.shape)
        self._batch, self._channels_first = batch, axes[0] in (1, 3) or axes[2] not in (1, 3)
        self._channels = axes.pop(0 if self._channels_first else 2) or 1
        self._side = axes[0] or crop
        require(
            self._channels in (1, 3) and axes[0] == axes[1] and self._side <= MAX_SIZE,
            f"{file} must take square images of 1 or 3 channels, up to {MAX_SIZE} px; it takes "
            f"{self._input.shape}.",
        )
        self._mean, self._std = foreign.by_channel(mean, std, self._channels)
        self._probe = self._run(foreign.probe_images(crop))
        self._softmax = foreign.is_softmax(self._probe)

    @property
    def fingerprint(self) -> str:
        """Of the file, the files beside it that it names, and how it is fed."""
        content = self.file.read_bytes()
        named = [f for f in sorted(self.file.parent.iterdir()) if os.fsencode(f.name) in content]
        files = digest(self.file, *filter(Path.is_file, named))
        return hashlib.sha256(files.encode() + self._probe.tobytes()).hexdigest()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        scores = self._run(images)
        return np.log(np.maximum(scores, np.finfo(np.float32).tiny)) if self._softmax else scores

    def _run(self, images: np.ndarray) -> np.ndarray:
        size = self._batch or min(_BATCH, len(images))
        calls = np.arange(len(images) + -len(images) % size).reshape(-1, size)
        parts = [self._call(images.take(rows, 0, mode="clip")) for rows in calls]
        return np.concatenate(parts)[: len(images)]

    def _call(self, images: np.ndarray) -> np.ndarray:
        x = np.asarray(resize(images, self._side))
        x = (x.repeat(self._channels, 3) - self._mean) / self._std
        x = x.transpose(0, 3, 1, 2) if self._channels_first else x
        try:
            feed = {self._input.name: np.ascontiguousarray(x, _TYPES[self._input.type])}
            outputs = self._session.run(None, feed)
        except Exception as error:  # onnxruntime's exceptions share no base
            raise InputError(
                f"{self.file} fails on images of shape {list(x.shape)}: {foreign.one_line(error)} "
                "Check --crop."
            ) from error
        floats = [own for own in map(np.asarray, outputs) if own.dtype.kind == "f"]
        for own in floats:
            if own.size == len(x) * self._classes:
                return own.reshape(len(x), -1).astype(np.float32)
        counts = " or ".join(str(own.size // len(x)) for own in floats) or "no"
        raise InputError(foreign.wrong_classes(self.file, counts, self._classes))


def description(file: Path) -> dict[str, Any]:
    """The classes, crop and scale of a file from `fbua export`; nothing for any other."""
    return json.loads(_open(file).get_modelmeta().custom_metadata_map.get(DESCRIPTION, "{}"))


def _open(file: Path) -> Any:
    require(file.is_file(), f"The model file {file} does not exist.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised, and need not be printed too
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(
            f"Cannot open {file} as an ONNX model: {foreign.one_line(error)}"
        ) from error
