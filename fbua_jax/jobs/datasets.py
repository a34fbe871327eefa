"""Open what `--data` names, as a training and a test split that jobs can depend on."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fbua_jax import data, simulate
from fbua_jax.core.plugins import is_plugin, resolve
from fbua_jax.data import Chips, Dataset, Scene, Scenes
from fbua_jax.data.dataset import Layout
from fbua_jax.data.prepared import PREFIX
from fbua_jax.data.scenes import hold_out_scenes
from fbua_jax.errors import require
from fbua_jax.jobs.options import ChipOptions, SceneOptions
from fbua_jax.jobs.store import Job, Store, saving
from fbua_jax.presets import MARGIN, ShipPreset
from fbua_jax.settings import FITS, Preprocessing, check_seed, show_size, sides
from fbua_jax.simulate.sea import sea_scene

_SIMULATED_SIDE = 128
_SIMULATED_CHIPS = 2160
_FEW_SCENES = 10  # with no split, fewer are audited whole


@dataclass(frozen=True, eq=False)
class Split:
    """Chips or scenes. Those that a job makes are not loaded until another job needs them."""

    dataset: str
    load: Callable[[], Any]
    size: int
    digest: Any  # with `needs`, it fixes the content
    needs: tuple[Job, ...] = ()
    part: str = ""  # for the results' `condition`; empty for a whole split
    fold: int | None = None
    seen: tuple[int, ...] = ()  # rows of scenes that the training split holds too

    def holding(self, images: Chips | Scenes, **fields: Any) -> Split:
        """A split of the same data set with other images."""
        return replace(in_memory(self.dataset, images), **fields)


@dataclass(frozen=True, eq=False)
class Data:
    """An opened data set. Its training chips may have a margin, for random crops."""

    name: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    training: Split | None
    test: Split
    simulated: bool = False
    notes: tuple[str, ...] = ()
    as_given: bool = False  # arrays that are neither cropped nor resized
    layout: Layout | None = None  # of scenes
    validation: Split | None = None  # scenes that are neither trained nor scored on
    audited: bool = False  # scenes of an audit, of which a per-image attack keeps its changes

    @property
    def train(self) -> Split:
        require(self.training, f"'{self.name}' has only a test split. Add a train/ folder.")
        assert self.training
        return self.training

    def chips(self, split: Split) -> Chips:
        """A split's chips without their margin."""
        return split.load().cropped(self.preprocessing.size)

    def overlaps(self, other: Data) -> bool:
        """Whether a chip of this data set is among the other's training chips."""
        theirs = set(other.chips(other.train).contents())
        splits = filter(None, [self.training, self.test])
        return any(theirs.intersection(self.chips(split).contents()) for split in splits)


def in_memory(dataset: str, images: Chips | Scenes) -> Split:
    return Split(dataset, lambda: images, len(images), images.digest)


def simulated_world(spec: object) -> int | None:
    """The world that `spec` names, if any: `sim` is world 0, and `sim:N` world N."""
    match = isinstance(spec, str) and re.fullmatch(r"sim(?::(\d+))?", spec)
    return check_seed(int(match[1] or 0)) if match else None


def other_world(spec: str) -> str:
    """A simulated world for victims whose substitutes learn from `spec`."""
    return f"sim:{0 if simulated_world(spec) == 1 else 1}"


def is_named(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def open_chips(
    source: Any, options: ChipOptions, store: Store, stated: Preprocessing | None = None
) -> Data:
    """Open a folder, file, simulated world, plug-in, or data in memory.

    `stated` is a model's own preprocessing, which takes the place of the options'.
    """
    fields = options.preprocessing
    if stated:
        fields = {name: getattr(stated, name) for name in (*FITS, "scale", "filter", "channels")}
    preprocessing, classes = Preprocessing(**fields), options.classes or None
    if (world := simulated_world(source)) is not None:
        return _simulated_chips(world, preprocessing, options, store)
    as_given = not is_named(source) and not any(map(fields.get, FITS))
    if not is_named(source) and not isinstance(source, Dataset):
        fields |= {"scale": options.scale}  # a model's own is that of its files
        dataset = data.from_memory(source, classes, **fields, margin=0 if as_given else MARGIN)
    elif not is_named(source):
        dataset = _require_kind(source, Chips, "The data")
        preprocessing = _as_they_are(dataset, fields) if as_given else preprocessing
        dataset = _fitted(dataset, preprocessing, fields.get("channels"), classes)
    elif is_function(source):
        dataset = _from_plugin(source, Chips)
        dataset = _fitted(dataset, preprocessing, fields.get("channels"), classes)
    else:
        dataset = data.read(
            source, **fields, margin=MARGIN, classes=classes, condition=options.condition
        )
    training, test, notes = _train_and_test(dataset, options.validation, data.hold_out)
    if as_given:
        preprocessing = _as_they_are(source if isinstance(source, Dataset) else dataset, fields)
    return Data(
        dataset.name,
        dataset.classes,
        replace(preprocessing, channels=test.images.shape[3]),
        training and in_memory(dataset.name, training),
        in_memory(dataset.name, test.cropped(preprocessing.size)),
        notes=notes,
        as_given=as_given,
    )


def named_for(opened: Data, classes: tuple[str, ...]) -> Data:
    """Read labels that are bare numbers as positions among a model's classes."""
    numbers = tuple(map(str, range(len(opened.classes))))
    if opened.classes != numbers or set(numbers) <= set(classes) or len(classes) < len(numbers):
        return opened
    training, test = (
        split and split.holding(replace(split.load(), classes=classes))
        for split in (opened.training, opened.test)
    )
    assert test
    return replace(opened, classes=classes, training=training, test=test)


def open_scenes(source: Any, preset: ShipPreset, options: SceneOptions, fit: bool = True) -> Data:
    """Open a folder, simulated sea, plug-in or `Dataset` of scenes.

    With `fit` they are rescaled to the preset's size; without, 8-bit files stay grey levels.
    """
    world, classes = simulated_world(source), options.classes or None
    if world is not None:
        require(not classes, "--classes applies to folders; simulated scenes hold only ships.")
        dataset = _simulated_scenes(world, preset)
    elif not is_named(source) or is_function(source):
        dataset = _from_plugin(source, Scenes) if is_named(source) else source
        splits = {
            name: Scenes(tuple(s.fitted(preset.size) if fit else s for s in x.items), x.classes)
            for name, x in _require_kind(dataset, Scenes, "The data").splits.items()
        }
        splits = {name: x.relabelled(classes or x.classes) for name, x in splits.items()}
        dataset = replace(dataset, splits=splits, classes=tuple(classes or dataset.classes))
    else:
        dataset = data.read_scenes(
            source,
            size=preset.size if fit else None,
            scale=options.scale,
            classes=classes,
            unlabelled=options.unlabelled,
            levels=not fit,
        )
    if not fit and len(dataset.splits.get("all", ())) in range(1, _FEW_SCENES):
        dataset = replace(dataset, splits={"test": dataset.splits["all"]})
    training, test, notes = _train_and_test(dataset, options.validation, hold_out_scenes)
    require(len(test.boxes), f"The held-out images of '{dataset.name}' hold no boxes to score.")
    spare = dataset.splits.get("val")
    trained_on = {scene.content for scene in training.items} if training else set()
    seen = tuple(row for row, scene in enumerate(test.items) if scene.content in trained_on)
    return Data(
        dataset.name,
        dataset.classes,
        Preprocessing(preset.size, options.scale),
        training and replace(in_memory(dataset.name, training), part="train"),
        replace(in_memory(dataset.name, test), seen=seen if len(seen) < len(test) else ()),
        world is not None,
        notes,
        layout=dataset.layout,
        validation=in_memory(dataset.name, spare)
        if spare and spare is not test and not fit
        else None,
    )


def _train_and_test(
    dataset: Dataset, validation: bool, hold_out: Callable[[Any], tuple[Any, Any]]
) -> tuple[Any, Any, tuple[str, ...]]:
    """Choose what to train on and what to score on, and add notes. A lone test split is whole."""
    splits, notes = dataset.splits, dataset.notes
    if splits.keys() == {"test"} and not validation:
        return None, splits["test"], notes
    training, held = (
        splits["all"] if "all" in splits else dataset.split("train"),
        splits.get("test"),
    )
    if held is None:
        training, held = hold_out(training)
        notes += (f"'{dataset.name}' has no test split, so {len(held):,} images stand in for one.",)
    if validation:
        training, held = (training, splits["val"]) if "val" in splits else hold_out(training)
        notes += (f"Scores on '{dataset.name}' are on validation images, not on its test split.",)
    require(
        len(held) and len(training),
        f"'{dataset.name}' has too few images to hold any out. Add a test/ folder.",
    )
    return training, held, notes


def is_function(spec: str | os.PathLike[str]) -> bool:
    """Whether the data is named as a plug-in."""
    require(spec, "The data's path is empty. Is a shell variable unset?")
    return is_plugin(name := str(spec)) and not name.startswith(PREFIX) and not Path(spec).exists()


def _from_plugin(spec: str, kind: type) -> Dataset:
    return _require_kind(resolve("data set", spec, {})(), kind, f"What {spec}() returns")


def _require_kind(dataset: Any, kind: type, what: str) -> Dataset:
    require(
        isinstance(dataset, Dataset) and all(isinstance(s, kind) for s in dataset.splits.values()),
        f"{what} must be a fbua_jax.data.Dataset of {kind.__name__}.",
    )
    return dataset


def _as_they_are(dataset: Dataset, fields: dict) -> Preprocessing:
    """The preprocessing that leaves chips in memory unchanged."""
    splits = dataset.splits
    found = {splits[name].images.shape[1:3] for name in ({"test"} & splits.keys() or splits)}
    require(
        len(found) == 1,
        f"Arrays are used as they are, but the splits have sizes of "
        f"{' and '.join(map(show_size, sorted(found)))} px. Pass crop=, resize= or pad=.",
    )
    return Preprocessing(**fields, crop=found.pop())


def _fitted(
    dataset: Dataset,
    preprocessing: Preprocessing,
    channels: int | None,
    classes: Sequence[str] | None,
) -> Dataset:
    names, splits = tuple(classes or dataset.classes), {}
    for name, chips in dataset.splits.items():
        wanted = replace(preprocessing, channels=channels or chips.images.shape[3])
        splits[name] = data.fitted(chips.relabelled(names), wanted, MARGIN * (name != "test"))
    return replace(dataset, classes=names, splits=splits)


def simulated_chips(world: int, split: str) -> Chips:
    """Simulate one split of a world, at its full size."""
    return _as_chips(**_simulate(world, split))


def _simulated_chips(
    world: int, preprocessing: Preprocessing, options: ChipOptions, store: Store
) -> Data:
    require(not options.classes, "--classes applies to folders; the simulator has its own ten.")
    require(
        options.condition == "standard", "--condition applies to the trees of MSTAR's releases."
    )
    require(not options.validation, "--validation applies to folders; for sim, use another world.")
    require(
        max(sides(preprocessing.crop or 1)) <= _SIMULATED_SIDE and preprocessing.channels == 1,
        f"Simulated chips are grey, and {_SIMULATED_SIDE} px; this needs "
        f"{' × '.join(map(str, preprocessing.shape))}. Name data of that kind.",
    )

    def split(name: str, margin: int) -> Split:
        settings = {"world": world, "depression": simulate.DEPRESSIONS[name]}
        make = saving(lambda progress: _simulate(world, name))
        job = Job("simulate", f"world {world}, {name} chips", settings, make, ("simulate",))
        load = cache(lambda: data.fitted(_as_chips(**store.arrays(job)), preprocessing, margin))
        crop = preprocessing.crop
        digest = crop + 2 * margin if isinstance(crop, int) else [preprocessing.saved(), margin]
        return Split(f"sim:{world}", load, _SIMULATED_CHIPS, digest, (job,))

    splits = split("train", MARGIN), split("test", 0)
    return Data(f"sim:{world}", simulate.CLASSES, preprocessing, *splits, simulated=True)


def _simulate(world: int, split: str) -> dict[str, Any]:
    return simulate.simulate(world, simulate.DEPRESSIONS[split], size=_SIMULATED_SIDE)._asdict()


def _as_chips(images: np.ndarray, labels: np.ndarray, ids: Any) -> Chips:
    pixels = images[..., None] / np.float32(255)
    return Chips(pixels, labels, tuple(map(str, ids)), simulate.CLASSES)


def _simulated_scenes(world: int, preset: ShipPreset) -> Dataset:
    def scene(split: str, number: int) -> Scene:
        rng = np.random.default_rng([world, split == "test", number])
        image, boxes = sea_scene(rng, preset.size)
        labelled = np.c_[boxes, np.zeros(len(boxes))]
        return Scene(f"{split}/{number:04}", image / np.float32(255), labelled)

    splits = {
        split: Scenes(tuple(scene(split, number) for number in range(count)), ("ship",))
        for split, count in zip(("train", "test"), preset.simulated, strict=True)
    }
    return Dataset(f"sim:{world}", ("ship",), splits)
