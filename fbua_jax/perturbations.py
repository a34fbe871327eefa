"""Perturbation files: an `.npz` of `delta`, float32 [h, w, c], and `meta`, a JSON string."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbua_jax.core.files import fits_format_1, npz, read_npz, write_file
from fbua_jax.errors import InputError, require, require_readable_format
from fbua_jax.settings import MAX_CHANNELS, MAX_SIZE

FORMAT = 2  # the newest; a square grey δ for cropped chips is saved in format 1
_MAX_BYTES = 8 * (MAX_CHANNELS + 1) * MAX_SIZE**2  # float64, and room for `meta`


class Perturbation(NamedTuple):
    delta: np.ndarray
    meta: dict[str, Any]


def encode(perturbation: Perturbation) -> bytes:
    """The bytes of the file, in the oldest format that can hold it."""
    delta, meta = _image(np.asarray(perturbation.delta, np.float32), "δ"), perturbation.meta
    plain = delta.shape[1:] == (len(delta), 1) and fits_format_1(meta.get("preprocessing") or {})
    return npz(delta=delta, meta=json.dumps(meta | {"format": 1 if plain else 2}))


def save(perturbation: Perturbation, path: str | os.PathLike[str]) -> None:
    write_file(Path(path), encode(perturbation))


def load(path: str | os.PathLike[str]) -> Perturbation:
    """Open a perturbation. A bare `delta` made elsewhere has an empty `meta`."""
    delta, meta = _read(Path(path))
    require_readable_format(meta.get("format", FORMAT), FORMAT, path)
    delta = _image(delta, path)
    require(
        np.abs(delta).max() <= 1,
        f"{path}: delta must be free of NaN and within ±1, in pixel units of [0, 1]; "
        f"it reaches {np.abs(delta).max():g}. Divide grey levels by 255.",
    )
    return Perturbation(np.ascontiguousarray(delta, np.float32), meta)


def _image(delta: np.ndarray, origin: object) -> np.ndarray:
    """As [h, w, c], from that, [h, w] or [c, h, w], or a batch of one of them."""
    image = delta[0] if delta.ndim == 4 and len(delta) == 1 else delta
    image = image[..., None] if image.ndim == 2 else image
    readings = []
    if image.ndim == 3 and image.size and delta.dtype.kind == "f":
        orders = image, np.moveaxis(image, 0, -1)
        readings = [x for x in orders if x.shape[2] <= MAX_CHANNELS and max(x.shape) <= MAX_SIZE]
    require(
        readings,
        f"{origin}: delta must be floats of shape [height, width, channels], no larger than "
        f"[{MAX_SIZE}, {MAX_SIZE}, {MAX_CHANNELS}]; got {delta.dtype} {list(delta.shape)}.",
    )
    if len(readings) == 1:
        return readings[0]
    if delta.ndim < 4:  # our own order, but for one square plane
        return readings[image.shape == (1, image.shape[2], image.shape[2])]
    require(
        1 in (image.shape[0], image.shape[2]),
        f"{origin}: delta of shape {list(delta.shape)} may have its channels first or last. "
        "Save it as [height, width, channels].",
    )
    return min(readings, key=lambda x: x.shape[2])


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
