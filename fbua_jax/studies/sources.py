"""What `DATA` names: a folder, the simulator, or the user's own function."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Generic

import numpy as np

from fbua_jax import data, simulate
from fbua_jax.core.plugins import is_plugin, resolve
from fbua_jax.data import Chips, Dataset
from fbua_jax.data.dataset import Images
from fbua_jax.data.prepared import PREFIX
from fbua_jax.errors import require
from fbua_jax.jobs.store import Job, Store, saving
from fbua_jax.presets import MARGIN
from fbua_jax.settings import Condition, Preprocessing, check_seed

_SIMULATED_SIDE = 128
_SIMULATED_CHIPS = 2160


@dataclass(frozen=True)
class Split(Generic[Images]):
    """Images that jobs can depend on. Simulated chips are not made until a job needs them."""

    load: Callable[[], Images]
    size: int
    digest: str | int  # with `needs`, it fixes the content: a hash, or the side of simulated chips
    needs: tuple[Job, ...] = ()


@dataclass(frozen=True)
class Source(Generic[Images]):
    name: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: Split[Images]  # chips have a margin around the crop, for random crops
    test: Split[Images]
    simulated: bool = False
    notes: tuple[str, ...] = ()

    def overlaps(self: "Source[Chips]", other: "Source[Chips]") -> bool:
        """Whether a chip of this source is among the other's training chips."""
        if self.simulated or other.simulated:
            return self.name == other.name
        crop = self.preprocessing.crop
        theirs, *ours = (
            {hash(image.tobytes()) for image in split.load().cropped(crop).images}
            for split in (other.train, self.train, self.test)
        )
        return any(theirs & own for own in ours)


def simulated_world(spec: str) -> int | None:
    """`sim` is world 0, and `sim:N` world N."""
    match = re.fullmatch(r"sim(?::(\d+))?", spec)
    return check_seed(int(match[1] or 0)) if match else None


def is_users_function(spec: str) -> bool:
    return is_plugin(spec) and not spec.startswith(PREFIX) and not Path(spec).exists()


def simulated_chips(world: int, split: str) -> Chips:
    return _chips(*_simulate(world, split))


def open_source(
    spec: str,
    preprocessing: Preprocessing,
    store: Store,
    classes: Sequence[str] | None = None,
    validation: bool = False,
    condition: Condition = "standard",
    training: bool = True,
) -> Source[Chips]:
    """With `validation`, the test split is left alone and validation chips take its place.

    Without `training`, a lone split is scored whole.
    """
    require(spec, "The data's path is empty. Is a shell variable unset?")
    crop, world = preprocessing.crop, simulated_world(spec)
    if world is not None:
        require(not classes, "--classes applies to folders; the simulator has its own ten.")
        require(condition == "standard", "--condition applies to the trees of MSTAR's releases.")
        require(not validation, "--validation applies to folders; for sim, use another world.")
        require(crop <= _SIMULATED_SIDE, f"Simulated chips are 128 px; got --crop {crop}.")
        train = _simulated(world, "train", crop, MARGIN, store)
        test = _simulated(world, "test", crop, 0, store)
        return Source(f"sim:{world}", simulate.CLASSES, preprocessing, train, test, simulated=True)
    if is_users_function(spec):
        dataset = _from_plugin(spec, crop, classes)
    else:
        scale = preprocessing.scale
        dataset = data.read(
            spec,
            crop=crop,
            margin=MARGIN,
            scale=scale,
            classes=classes or None,
            condition=condition,
        )
    if not training and len(dataset.splits) == 1:
        (lone,) = dataset.splits.values()
        dataset = replace(dataset, splits={"train": lone, "test": lone})
    trained_on, held, notes = two_splits(dataset, validation, data.hold_out)
    train, test = in_memory(trained_on), in_memory(held.cropped(crop))
    return Source(dataset.name, dataset.classes, preprocessing, train, test, notes=notes)


def in_memory(images: Images) -> Split[Images]:
    return Split(lambda: images, len(images), images.digest)


def two_splits(
    dataset: Dataset[Images], validation: bool, hold_out: Callable[[Images], tuple[Images, Images]]
) -> tuple[Images, Images, tuple[str, ...]]:
    """What to train on, what to score on, and notes."""
    training = dataset.splits["all"] if "all" in dataset.splits else dataset.split("train")
    held, notes = dataset.splits.get("test"), dataset.notes
    if held is None:
        training, held = hold_out(training)
        notes += (f"'{dataset.name}' has no test split, so {len(held):,} images stand in for one.",)
    if validation:
        has_own = "val" in dataset.splits
        training, held = (training, dataset.splits["val"]) if has_own else hold_out(training)
        notes += (f"Scores on '{dataset.name}' are on validation images, not on its test split.",)
    require(
        len(held) and len(training),
        f"'{dataset.name}' has too few images to hold any out. Add a test/ folder.",
    )
    return training, held, notes


def plugin_dataset(spec: str, kind: type[Images]) -> Dataset[Images]:
    dataset = resolve("data set", spec, {})()
    require(
        isinstance(dataset, Dataset) and all(isinstance(s, kind) for s in dataset.splits.values()),
        f"{spec}() must return a fbua_jax.data.Dataset of {kind.__name__}.",
    )
    return dataset


def _from_plugin(spec: str, crop: int, classes: Sequence[str] | None) -> Dataset:
    dataset = plugin_dataset(spec, Chips)
    names = tuple(classes or dataset.classes)
    splits = {
        name: _with_margin(chips.relabelled(names), crop, MARGIN)
        for name, chips in dataset.splits.items()
    }
    return replace(dataset, classes=names, splits=splits)


def _simulated(world: int, split: str, crop: int, margin: int, store: Store) -> Split:
    make = saving(lambda progress: _simulate(world, split)._asdict())
    settings = {
        "world": world,
        "depression": simulate.DEPRESSIONS[split],
        "version": simulate.VERSION,
    }
    job = Job("simulate", f"world {world}, {split} chips", settings, make)

    @cache
    def load() -> Chips:
        return _with_margin(_chips(**store.arrays(job)), crop, margin)

    return Split(load, _SIMULATED_CHIPS, crop + 2 * margin, (job,))


def _simulate(world: int, split: str) -> simulate.SimulatedChips:
    return simulate.simulate(world, simulate.DEPRESSIONS[split], size=_SIMULATED_SIDE)


def _chips(images: np.ndarray, labels: np.ndarray, ids: Any) -> Chips:
    pixels = images[..., None] / np.float32(255)
    return Chips(pixels, labels, tuple(map(str, ids)), simulate.CLASSES)


def _with_margin(chips: Chips, crop: int, margin: int) -> Chips:
    return data.fitted(chips, Preprocessing(crop), margin)
