"""Reading a folder or file of chips into a `Dataset`."""

import os
from collections.abc import Sequence

from fbua_jax.data.chips import Chips
from fbua_jax.data.dataset import Dataset, assemble_chips
from fbua_jax.data.files import root_of
from fbua_jax.data.fitting import Fit
from fbua_jax.data.layout import survey
from fbua_jax.data.listing import Listing
from fbua_jax.data.loading import load
from fbua_jax.data.npz import list_npz
from fbua_jax.data.pixels import check_scale
from fbua_jax.data.prepared import PREFIX, list_prepared
from fbua_jax.errors import require
from fbua_jax.settings import Condition, Filter, Preprocessing, Size, given


def read(
    path: str | os.PathLike[str],
    *,
    crop: Size | None = None,
    resize: Size | None = None,
    pad: Size | None = None,
    filter: Filter = "bilinear",
    channels: int | None = None,
    margin: int = 0,
    scale: float | None = None,
    classes: Sequence[str] | None = None,
    condition: Condition = "standard",
) -> Dataset[Chips]:
    """Read class folders, a tree of MSTAR's releases or of SAMPLE, an `.npz` file or `tfds:NAME`.

    Args:
        path: Where the chips are.
        crop: Keep the centre of each chip: a side, or a height and a width. With neither `resize`
            nor `pad`, 88. In MSTAR a chip's size depends on its class, so those would leak it.
        resize: Instead, resample each whole chip to this size, as Pillow does.
        pad: Instead, centre each chip on black of this size.
        filter: Pillow's filter, for `resize`.
        channels: 1 for grey or luminance, 3 for colour, or the number of bands that the files
            must have. By default as many as they hold; RGB copies of grey hold one.
        margin: Further pixels on every side, as room for random crops. Where a chip ends too
            soon, it is reflected.
        scale: The raw magnitude that maps to white; brighter pixels saturate. By default 65535
            for 16-bit files, 1 for floats, and for Phoenix files a level set chip by chip.
        classes: The classes to read, in order. By default all of them, sorted by name.
        condition: Which chips of MSTAR's releases are the test split.
    """
    wanted = given(crop=crop, resize=resize, pad=pad, filter=filter, channels=channels)
    fit = Fit(Preprocessing(**wanted), margin)
    check_scale(scale)
    listing = _find(path, classes, condition)
    rasters = {name: split.rasters for name, split in listing.splits.items()}
    images, remarks = load(rasters, fit, channels, scale)
    splits = {
        name: Chips(images[name], split.labels, tuple(split.ids), listing.classes)
        for name, split in listing.splits.items()
    }
    return assemble_chips(listing.name, splits, listing.notes, remarks, margin)


def _find(
    path: str | os.PathLike[str], classes: Sequence[str] | None, condition: Condition
) -> Listing:
    root, is_prepared = root_of(path), str(path).startswith(PREFIX)
    if not is_prepared and (root.is_dir() or root.suffix.lower() != ".npz"):
        return survey(root, classes, condition)
    require(condition == "standard", "--condition applies to the trees of MSTAR's releases.")
    return list_prepared(str(path), classes) if is_prepared else list_npz(root, classes)
