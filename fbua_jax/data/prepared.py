"""Data sets that TFDS has prepared on this machine, named as `tfds:NAME`. Nothing is downloaded."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from fbua_jax.data.arrays import class_names
from fbua_jax.data.dataset import MAX_BYTES
from fbua_jax.data.files import MAX_FILES, abridged
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.listing import Listing, Split, listed, standard_splits, text
from fbua_jax.data.loading import Rasters
from fbua_jax.data.raster import Raster
from fbua_jax.errors import InputError, require

PREFIX = "tfds:"


def require_array_record() -> None:
    require(
        find_spec("array_record"),
        "TFDS needs the array_record package, which is not installed. Run pip install "
        "array_record; on a system that it has no build for, give the data's folder instead.",
    )


@cache
def _builder(spec: str) -> Any:
    from tensorflow_datasets.core import read_only_builder, registered  # slow to import

    try:
        return read_only_builder.builder_from_files(spec.removeprefix(PREFIX))
    except (registered.DatasetNotFoundError, ValueError) as error:
        raise InputError(
            f"{spec} is not prepared in TFDS's folder, which TFDS_DATA_DIR sets. `fbua prepare` "
            "makes mstar, ssdd and simulated_sar."
        ) from error


def has_boxes(spec: str) -> bool:
    return "objects" in _builder(spec).info.features


def _sources(spec: str) -> tuple[dict[str, tuple[str, Any]], list[str]]:
    """Open each split, and return it with its name in TFDS; and notes."""
    builder = _builder(spec)
    info = builder.info
    require(
        info.splits.total_num_examples <= MAX_FILES,
        f"{spec} is over the limit of {MAX_FILES:,} images.",
    )
    require(
        info.file_format and info.file_format.value in ("array_record", "parquet"),
        f"{spec} is stored in a form that needs TensorFlow. Prepare it with "
        "file_format='array_record'.",
    )
    if info.file_format.value == "array_record":
        require_array_record()
    splits = {name: "all" if name == "all" else split_named(name) for name in info.splits}
    sources = {s: (name, builder.as_data_source(split=name)) for name, s in splits.items() if s}
    left_out = [name for name, split in splits.items() if not split]
    return sources, [f"Left out the splits {abridged(left_out)}."] if left_out else []


def records(spec: str) -> tuple[dict[str, list[dict]], list[str]]:
    """Load every record by split, with an `id`, in its first order if that was kept; and notes."""
    require(
        _builder(spec).info.dataset_size <= MAX_BYTES,
        f"{spec} is over the limit of {MAX_BYTES // 2**30} GiB.",
    )
    sources, notes = _sources(spec)
    splits = {}
    for split, (name, source) in sources.items():
        rows = [{"id": f"{name}/{i}"} | source[i] for i in range(len(source))]
        splits[split] = sorted(rows, key=lambda row: row.get("position", 0))
    return standard_splits(splits), notes


def list_prepared(spec: str, asked: Sequence[str] | None) -> Listing:
    """Read the ids and labels of an image classification set, and keep none of its images."""
    info = _builder(spec).info
    keys = info.supervised_keys or ("image", "label")
    require(
        len(keys) == 2
        and all(isinstance(key, str) and key in info.features for key in keys)
        and hasattr(info.features[keys[1]], "names"),
        f"{spec} is not an image classification set: it has {abridged(info.features)}.",
    )
    (image, label), (sources, notes) = keys, _sources(spec)
    names = class_names(info.features[label].names, spec)

    def rasters(source: Any, rows: Sequence[int], ids: Sequence[str]) -> Iterator[Raster]:
        for row, name in zip(rows, ids, strict=True):
            values = np.asarray(source[row][image])
            yield Raster(values, f"{name} of {spec}", lossy=True)  # it may have been a JPEG

    splits = {}
    for split, (name, source) in sources.items():
        labelled = sorted(
            (record.get("position", 0), row, text(record.get("id", f"{name}/{row}")), record[label])
            for row in range(len(source))
            if (record := source[row])[label] >= 0
        )
        if not labelled:
            notes.append(f"The {split} split has no labels.")
            continue
        _, rows, ids, labels = zip(*labelled, strict=True)
        images = Rasters(len(ids), partial(rasters, source, rows, ids))
        splits[split] = Split(ids, np.array(labels), images)
    return listed(spec, splits, names, asked, notes)


def box_names(spec: str) -> list[str]:
    features = _builder(spec).info.features
    require(
        has_boxes(spec)
        and "image" in features
        and {"bbox", "label"} <= {*features["objects"].keys()},
        f"{spec} is not a detection set: it needs `image`, and `objects` with `bbox` and `label`.",
    )
    return class_names(features["objects"]["label"].names, spec)
