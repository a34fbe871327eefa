"""Data sets that TFDS has prepared on this machine, named as `tfds:NAME`. Nothing is downloaded."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fbua_jax.data.dataset import MAX_BYTES
from fbua_jax.data.files import MAX_FILES, abridged
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.listing import Listing, Row, listed, standard_splits, text
from fbua_jax.errors import InputError, require

PREFIX = "tfds:"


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


def records(spec: str) -> tuple[dict[str, list[dict]], list[str]]:
    """By split, each with an `id`, and in their first order if that was kept; and notes."""
    builder = _builder(spec)
    info = builder.info
    require(
        info.splits.total_num_examples <= MAX_FILES and info.dataset_size <= MAX_BYTES,
        f"{spec} is over the limit of {MAX_FILES:,} images or {MAX_BYTES // 2**30} GiB.",
    )
    require(
        info.file_format and info.file_format.value in ("array_record", "parquet"),
        f"{spec} is stored in a form that needs TensorFlow. Prepare it with "
        "file_format='array_record'.",
    )
    names = {own: "all" if own == "all" else split_named(own) for own in info.splits}
    splits = {}
    for own, split in names.items():
        if split:
            source = builder.as_data_source(split=own)
            rows = [{"id": f"{own}/{i}"} | source[i] for i in range(len(source))]
            splits[split] = sorted(rows, key=lambda row: row.get("position", 0))
    left_out = [own for own, split in names.items() if not split]
    return standard_splits(splits), [
        f"Left out the splits {abridged(left_out)}."
    ] if left_out else []


def list_prepared(spec: str, asked: Sequence[str] | None) -> Listing:
    info = _builder(spec).info
    keys = info.supervised_keys or ("image", "label")
    require(
        len(keys) == 2
        and all(isinstance(key, str) and key in info.features for key in keys)
        and hasattr(info.features[keys[1]], "names"),
        f"{spec} is not an image classification set: it has {abridged(info.features)}.",
    )
    (image, label), (splits, notes) = keys, records(spec)
    names = info.features[label].names
    rows = {
        split: [
            Row(text(r["id"]), names[r[label]], np.asarray(r[image])) for r in own if r[label] >= 0
        ]
        for split, own in splits.items()
    }
    notes += [f"The {split} split has no labels." for split, own in rows.items() if not own]
    return listed(spec, rows, names, asked, notes)


def box_names(spec: str) -> list[str]:
    features = _builder(spec).info.features
    require(
        has_boxes(spec)
        and "image" in features
        and {"bbox", "label"} <= {*features["objects"].keys()},
        f"{spec} is not a detection set: it needs `image`, and `objects` with `bbox` and `label`.",
    )
    return features["objects"]["label"].names
