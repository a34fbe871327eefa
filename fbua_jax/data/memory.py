"""Chips from what a Python program already has: arrays, tensors and PyTorch-style data sets."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fbua_jax.data import arrays
from fbua_jax.data.chips import Chips
from fbua_jax.data.dataset import Dataset, assemble_chips
from fbua_jax.data.fitting import Fit
from fbua_jax.data.folder_names import split_named
from fbua_jax.data.listing import LEFT_OUT, choose_classes, standard_splits
from fbua_jax.data.loading import Rasters, load
from fbua_jax.data.pixels import check_scale
from fbua_jax.data.raster import Raster
from fbua_jax.data.streaming import block_rows
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Filter, Preprocessing, Size, given

NAME = "arrays"
_EXPECTED = (
    'Pass (images, labels), {"train": (images, labels), "test": (images, labels)}, or in place '
    "of a pair, a data set with a length whose items are (image, label), or its DataLoader."
)


class _Source(NamedTuple):
    rasters: Rasters
    labels: Any  # a data set's fill as its images are read
    names: list[str] | None = None


def fitted(chips: Chips, preprocessing: Preprocessing, margin: int = 0) -> Chips:
    """Crop, resize or pad chips, and convert their channels, as `read` does for files."""
    fit = Fit(preprocessing, margin)
    _, height, width, channels = chips.images.shape
    spare = height - fit.size[0], width - fit.size[1]
    is_crop = min(spare) >= 0 if preprocessing.crop else spare == (0, 0) and not margin
    if is_crop and channels == preprocessing.channels:
        return chips.cropped(fit.size)
    if not len(chips):
        return replace(chips, images=np.zeros((0, *fit.size, preprocessing.channels), np.float32))
    rasters = Rasters(len(chips), lambda: map(Raster, chips.images, chips.ids, strict=True))
    return replace(chips, images=load({"": rasters}, fit, preprocessing.channels)[0][""])


def from_memory(
    source: Any,
    classes: Sequence[str] | None = None,
    *,
    crop: Size | None = None,
    resize: Size | None = None,
    pad: Size | None = None,
    filter: Filter = "bilinear",
    channels: int | None = None,
    margin: int = 0,
    scale: float | None = None,
) -> Dataset[Chips]:
    """Make a data set of arrays, tensors or PyTorch-style data sets.

    Args:
        source: `(images, labels)`, a data set of `(image, label)` items or its `DataLoader`; or a
            dictionary of those by split. Images are 8-bit, or floats in [0, 1], with their
            channels first, last or absent. A bare one is the split `all`.
        classes: The names of labels 0, 1 and so on. Where the labels have names already, from a
            data set's `classes` or as text, the classes to read, in order. By default "0", "1"...

    The other arguments are those of `read`, but with none the images are used as they are.
    """
    check_scale(scale)
    sizes: dict[str, Any] = given(crop=crop, resize=resize, pad=pad)
    wanted = given(filter=filter, channels=channels)
    checked = Preprocessing(**sizes, **wanted)
    sources = standard_splits(
        {
            split: part
            for split, value in _by_split(source).items()
            if (part := _open(value, split)).rasters.length
        }
    )
    require(sources, f"The data holds no images. {_EXPECTED}")
    rasters = {split: part.rasters for split, part in sources.items()}
    fit = Fit(checked, margin) if sizes else None
    images, remarks = load(rasters, fit, channels, scale, keep_copies=True)

    asked = None if classes is None else arrays.class_names(classes, "`classes`")
    found, labels = _number(sources, asked)
    names, label_of, notes = choose_classes(found, asked)
    splits = {}
    for split, positions in labels.items():
        ids = tuple(f"{split}/{row}" for row in range(len(positions)))
        kept = label_of[positions] != LEFT_OUT
        chips = Chips(images.pop(split), label_of[positions].clip(0), ids, names)
        chips = chips if kept.all() else chips.take(kept)
        if margin and not fit:
            _, height, width, bands = chips.images.shape
            chips = fitted(chips, Preprocessing((height, width), channels=bands), margin)
        splits[split] = chips
    return assemble_chips(NAME, standard_splits(splits), notes, remarks, margin)


def _by_split(source: Any) -> dict[str, Any]:
    if not isinstance(source, Mapping):
        return {"all": source}
    splits = {"all" if key == "all" else split_named(str(key)): source[key] for key in source}
    require(
        len(splits) == len(source)
        and "" not in splits
        and ("all" not in splits or len(splits) < 2),
        f"The keys of the data must be among train, val and test; got {list(source)}. {_EXPECTED}",
    )
    return splits


def _number(
    sources: Mapping[str, _Source], asked: list[str] | None
) -> tuple[list[str], dict[str, NDArray[np.int32]]]:
    """Find the classes, and each split's labels as positions in them."""
    labels, numbered, count = {}, [], 0
    for split, part in sources.items():
        origin = f"The {split} split"
        try:
            values = _numpy(part.labels)
        except ValueError as error:
            raise InputError(f"{origin}: each image must have one label. {_EXPECTED}") from error
        labels[split] = arrays.flat_labels(values, part.rasters.length, origin)
        if labels[split].dtype != object and not part.names:
            numbered.append(split)
            count = max(count, int(labels[split].max()) + 1, values.size // len(values))
    require(count <= arrays.MAX_CLASSES, f"Labels must be below {arrays.MAX_CLASSES:,}.")
    stated = next((part.names for part in sources.values() if part.names), None)
    default = stated or asked or list(map(str, range(count)))
    names = {split: default if split in numbered else part.names for split, part in sources.items()}
    return arrays.number_classes(labels, names, "The data")


def _open(value: Any, split: str) -> _Source:
    # A list of two items holds pairs, where a pair holds arrays or lists.
    if isinstance(value, tuple | list) and len(value) == 2 and not isinstance(value[0], tuple):
        images, labels = value
        require(hasattr(images, "__len__"), f"The {split} images have no length. {_EXPECTED}")
        return _Source(Rasters(len(images), lambda: _rasters(images, split)), labels)
    return _open_data_set(value, split)


def _rasters(images: Any, split: str) -> Iterator[Raster]:
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) < 2:  # a list, whose images may differ in size
        yield from (_raster(image, f"{split}/{row}") for row, image in enumerate(images))
        return
    axis = _channel_axis(images, shape[1:], f"The {split} images")
    for rows in block_rows(shape):
        for row, image in enumerate(_numpy(images[rows]), rows.start):
            yield _in_memory(arrays.channels_last(image, axis), f"{split}/{row}")
        _release(images)


def _release(images: Any) -> None:
    """Give back the pages of a memory-mapped array, which would all stay resident."""
    mode = None
    while isinstance(images, np.ndarray):
        mode, images = getattr(images, "mode", mode), images.base
    # A copy-on-write map would lose its owner's changes.
    if isinstance(images, mmap.mmap) and mode in ("r", "r+", "w+") and hasattr(images, "madvise"):
        images.madvise(mmap.MADV_DONTNEED)


def _open_data_set(value: Any, split: str) -> _Source:
    """Read a data set in its own order: a loader's shuffling and `drop_last` are set aside."""
    is_loader = hasattr(value, "dataset") and hasattr(value, "collate_fn")
    items = value.dataset if is_loader else value
    require(
        hasattr(items, "__len__")
        and hasattr(items, "__getitem__")
        and not isinstance(items, str | bytes | np.ndarray)
        and not hasattr(items, "detach"),
        f"Cannot use {type(items).__name__} as data. {_EXPECTED}",
    )
    rows = _sampled(value, len(items)) if is_loader else range(len(items))
    collate = value.collate_fn if is_loader and value.batch_sampler is not None else None
    if getattr(collate, "__name__", "") == "default_collate":
        collate = None  # it only stacks
    labels: list[Any] = []

    def rasters() -> Iterator[Raster]:
        labels.clear()
        for row in rows:
            origin, item = f"{split}/{row}", items[row]
            image, label = _pair(collate([item]) if collate else item, origin)
            image, label = (image[0], label[0]) if collate else (image, label)
            labels.append(_numpy(label).squeeze().tolist())
            yield _raster(image, origin)

    holder = items
    while not hasattr(holder, "classes") and hasattr(holder, "dataset"):  # through a Subset
        holder = holder.dataset
    names = getattr(holder, "classes", None)
    names = None if names is None else arrays.class_names(names, f"The {split} split")
    return _Source(Rasters(len(rows), rasters), labels, names)


def _sampled(loader: Any, length: int) -> Sequence[int]:
    """The items that a loader can draw. Its sampler may hold only a part of the data set."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    rows = (
        sampler if isinstance(sampler, Sequence | np.ndarray) else getattr(sampler, "indices", None)
    )
    return range(length) if rows is None else sorted(set(map(int, rows)))


def _pair(item: Any, origin: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        roles = {arrays.ROLES.get(key): value for key, value in item.items()}
        item = [roles[role] for role in ("images", "labels") if role in roles]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"Item {origin} is not an image and a label. {_EXPECTED}")
    return item[0], item[1]


def _raster(image: Any, origin: str) -> Raster:
    if isinstance(image, Image.Image):
        mode = "L" if image.mode in ("1", "LA") else "RGB"
        is_plain = image.mode in ("L", "F") or image.mode.startswith("I")
        return _in_memory(np.asarray(image if is_plain else image.convert(mode)), origin)
    values = _numpy(image)
    return _in_memory(
        arrays.channels_last(values, _channel_axis(image, values.shape, origin)), origin
    )


def _in_memory(values: NDArray, origin: str) -> Raster:
    return Raster(values, f"Image {origin}", white=1 if values.dtype.kind == "f" else None)


def _channel_axis(images: Any, shape: tuple[int, ...], origin: str) -> int:
    # Where the shape cannot tell, a tensor has its channels first.
    is_tied = len(shape) == 3 and shape[0] == shape[2]
    return arrays.channel_axis(shape, origin, hasattr(images, "detach") if is_tied else None)


def _numpy(value: Any) -> NDArray:
    if hasattr(value, "detach"):  # a PyTorch tensor
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    values = np.asarray(value)
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values
