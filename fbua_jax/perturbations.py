"""Perturbation files: an `.npz` of `delta`, float32 [h, w, 1], and `meta`, a JSON string."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbua_jax.core.files import npz, read_npz, write_file
from fbua_jax.errors import InputError, require, require_readable_format
from fbua_jax.settings import MAX_SIZE

FORMAT = 1
_MAX_BYTES = 16 * MAX_SIZE**2


class Perturbation(NamedTuple):
    delta: np.ndarray
    meta: dict[str, Any]


def encode(perturbation: Perturbation) -> bytes:
    meta = json.dumps({"format": FORMAT, **perturbation.meta})
    return npz(delta=np.asarray(perturbation.delta, np.float32), meta=meta)


def save(perturbation: Perturbation, path: str | os.PathLike[str]) -> None:
    write_file(Path(path), encode(perturbation))


def load(path: str | os.PathLike[str]) -> Perturbation:
    """Open a perturbation. A bare `delta` made elsewhere has an empty `meta`."""
    delta, meta = _read(Path(path))
    require_readable_format(meta.get("format", FORMAT), FORMAT, path)
    square = np.squeeze(delta)
    require(
        square.ndim == 2 and square.shape[0] == square.shape[1] and delta.dtype.kind == "f",
        f"{path}: delta must be floats of shape [side, side, 1]; "
        f"got {delta.dtype} of shape {list(delta.shape)}.",
    )
    require(
        np.abs(square).max() <= 1,
        f"{path}: delta must be free of NaN and within ±1, in pixel units of [0, 1]; "
        f"it reaches {np.abs(square).max():g}. Divide grey levels by 255.",
    )
    return Perturbation(square[..., None].astype(np.float32), meta)


def _read(path: Path) -> tuple[np.ndarray, dict]:
    require(path.is_file(), f"The perturbation file {path} does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_SIZE} × {MAX_SIZE} pixels need")
        arrays = read_npz(path)
        return arrays["delta"], dict(json.loads(arrays["meta"].item()) if "meta" in arrays else {})
    except (ValueError, KeyError, TypeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz with an array named delta and no pickles ({error})."
        ) from error
