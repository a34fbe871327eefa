"""The one path from stored images to an array of chips: scale, channels, size."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import NamedTuple

from fbua_jax.data.fitting import Fit
from fbua_jax.data.pixels import Pixels, count_channels, scaled, show_channels, with_channels
from fbua_jax.data.raster import Raster
from fbua_jax.data.streaming import ImageArray, collect
from fbua_jax.errors import InputError

MAX_MEASURED = 20_000  # further chips whose sizes a refusal waits for


class Rasters(NamedTuple):
    """Images that are decoded one at a time, as often as `open` is called."""

    length: int
    open: Callable[[], Iterator[Raster]]


class _ColourFound(Exception):
    """A colour image follows grey ones."""


def load(
    splits: Mapping[str, Rasters],
    fit: Fit | None,
    channels: int | None,
    scale: float | None = None,
    keep_copies: bool = False,
) -> tuple[dict[str, ImageArray], Counter[str]]:
    """Load each split's images, and count the remarks on how they were converted.

    Args:
        splits: At least one image each.
        fit: How to bring them to one size. With none, they must have one already.
        channels: How many they are to have. By default as many as they hold, where one colour
            image makes all of them colour.
        scale: The raw magnitude that maps to white.
        keep_copies: Count an RGB copy of grey as three channels, not one.
    """
    rasters = chain.from_iterable(split.open() for split in splits.values())
    remarks: Counter[str] = Counter()

    def convert() -> Iterator[Pixels]:
        wanted, first = channels, None
        shapes: list[tuple[int, ...]] = []
        known: dict[tuple[int, ...], tuple[int, ...]] = {}  # so that equal shapes share memory
        for raster in rasters:
            pixels, scaling = scaled(raster, scale)
            first = first or raster.origin
            shapes.append(known.setdefault(pixels.shape[:2], pixels.shape[:2]))
            if fit and not fit.accepts(pixels.shape):
                shapes += [later.values.shape[:2] for later in islice(rasters, MAX_MEASURED)]
                raise fit.refusal(raster.origin, shapes, more=next(rasters, None) is not None)
            if not fit and len(known) > 1:
                raise _mixed_sizes(first, shapes[0], raster.origin, shapes[-1])
            if channels is None:
                found = count_channels(pixels, raster)
                found = pixels.shape[2] if keep_copies or pixels.shape[2] == wanted else found
                wanted = wanted or found
                if (wanted, found) == (1, 3):
                    raise _ColourFound
                if found != wanted and (wanted, found) != (3, 1):
                    raise InputError(
                        f"{raster.origin} has {show_channels(found)}, but {first} has {wanted}. "
                        "Save all the images with the same bands."
                    )
            assert wanted
            pixels, conversion = with_channels(pixels, wanted, raster)
            for remark in filter(None, (raster.remark, scaling, conversion)):
                remarks[remark] += 1
            yield fit(pixels) if fit else pixels

    images = convert()
    try:
        return {name: collect(islice(images, n), n) for name, (n, _) in splits.items()}, remarks
    except _ColourFound:
        pass  # start again outside the handler, whose traceback holds what was loaded
    return load(splits, fit, 3, scale)


def _mixed_sizes(
    first: object, shape: tuple[int, ...], other: object, other_shape: tuple[int, ...]
) -> InputError:
    return InputError(
        f"{first} is {shape[0]} × {shape[1]} px, but {other} is {other_shape[0]} × "
        f"{other_shape[1]}. Pass resize, pad or crop to bring the images to one size."
    )
