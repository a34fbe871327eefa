"""Chips in an `.npz` file."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fbua_jax.data.dataset import MAX_BYTES
from fbua_jax.data.files import abridged
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.listing import Listing, Row, listed, text
from fbua_jax.errors import InputError, require

_ROLES = {"x": "images", "image": "images", "images": "images", "data": "images"}
_ROLES |= {"y": "labels", "label": "labels", "labels": "labels", "targets": "labels"}
_EXPECTED = (
    "Expected arrays such as train_images and train_labels, x_test and y_test, or images and "
    "labels, and if you like, classes."
)


def list_arrays(file: Path, asked: Sequence[str] | None) -> Listing:
    arrays = _load(file)
    names = next((arrays.pop(k) for k in ("classes", "class_names") if k in arrays), None)
    found: dict[str, dict[str, np.ndarray]] = {}
    for key in list(arrays):
        words = re.split(r"[\W_]+", key.casefold())
        roles, rest = (
            [_ROLES[w] for w in words if w in _ROLES],
            [w for w in words if w not in _ROLES],
        )
        if len(roles) == 1 and (split := split_named("".join(rest)) if rest else "all"):
            own = found.setdefault(split, {})
            require(roles[0] not in own, f"{file} holds two arrays of {split} {roles[0]}.")
            own[roles[0]] = arrays.pop(key)
    require(
        found
        and all(len(own) == 2 for own in found.values())
        and ("all" in found) <= (len(found) < 2),
        f"{file} does not hold images and labels for each split. {_EXPECTED}",
    )
    own_order = None if names is None else _texts(names)
    splits = {split: _rows(file, split, own_order, **own) for split, own in found.items()}
    if own_order is None:
        used = {row.name for rows in splits.values() for row in rows}
        own_order = sorted(used, key=int if all(map(str.isdecimal, used)) else str)
    notes = [f"Left out the arrays {abridged(arrays)}."] if arrays else []
    return listed(file.stem, splits, own_order, asked, notes)


def _texts(array: np.ndarray) -> list[str]:
    return list(map(text, array.ravel().tolist()))


def _load(file: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES // 2**30} GiB, the limit")
        with np.load(file, allow_pickle=False) as arrays:
            return {key: np.asarray(array) for key, array in arrays.items()}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {file} as arrays with no pickles: {error}.") from error


def _rows(
    file: Path, split: str, names: list[str] | None, images: np.ndarray, labels: np.ndarray
) -> list[Row]:
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = np.moveaxis(images, 1, 3)
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        require((labels.sum(1) == 1).all(), f"{file}: rows of the {split} labels must be one-hot.")
        labels = labels.argmax(1)
    require(
        images.ndim in (3, 4)
        and images.shape[3:] in ((), (1,), (3,))
        and labels.size == len(images),
        f"{file}: expected {split} images [n, height, width], with or without an axis of 1 or 3 "
        f"channels, and n labels; got {list(images.shape)} and {list(labels.shape)}.",
    )
    if labels.dtype.kind in "biuf":
        require(
            (
                (labels >= 0) & (labels % 1 == 0) & (labels < len(names or []) if names else True)
            ).all(),
            f"{file}: the {split} labels must be whole numbers from 0, and positions in `classes`.",
        )
        labels = np.array(names)[labels.astype(int)] if names else labels.astype(int)
    texts = _texts(labels)
    require(not names or {*texts} <= {*names}, f"{file}: some {split} labels are not in `classes`.")
    return [Row(f"{split}/{i}", name, images[i]) for i, name in enumerate(texts)]
