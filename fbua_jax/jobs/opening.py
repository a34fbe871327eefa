"""Open any model on a data set, whatever form it comes in."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from fbua_jax import models
from fbua_jax.core.devices import chosen_precision
from fbua_jax.core.plugins import fingerprint, is_plugin
from fbua_jax.core.types import Model
from fbua_jax.data.pixels import as_float
from fbua_jax.errors import require
from fbua_jax.jobs import scene_data
from fbua_jax.jobs.arguments import require_distinct
from fbua_jax.jobs.datasets import (
    Data,
    is_named,
    named_for,
    open_chips,
    open_scenes,
    simulated_world,
)
from fbua_jax.jobs.models import OpenModel, code_of, defence_of, require_kind
from fbua_jax.jobs.options import AnyOptions, ChipOptions, InputOptions, SceneOptions
from fbua_jax.jobs.store import Job, Store, saving
from fbua_jax.models import Network
from fbua_jax.models.external.detectors import function as detector_function
from fbua_jax.models.external.detectors.interface import Detector, Request
from fbua_jax.models.external.function import open_function
from fbua_jax.models.external.interface import External, Feeding
from fbua_jax.models.external.plugin import Plugin, is_torch, make_plugin
from fbua_jax.models.network import Unnamed
from fbua_jax.models.saved import CARD, weights_digest
from fbua_jax.presets import ship_preset
from fbua_jax.settings import FITS, Preprocessing, given, show_size, sides

# Opens the data, given the preprocessing and classes that the model states, if it does.
type DataFor = Callable[[Preprocessing | None, tuple[str, ...]], Data]
type Train = Callable[[str, Data], OpenModel]  # makes a model of an untrained architecture

_SAMPLE = 16  # of the user's images, with which a model from elsewhere is tried
_SAMPLE_SIDE = 1024


def open_model(
    source: Any,
    data_for: DataFor,
    options: InputOptions,
    train: Train | None = None,
    detector: bool = False,
) -> OpenModel:
    """Open a model, and its data in the way that the model wants.

    Args:
        source: A path, a name, a `Model`, a PyTorch module, the content of an ONNX file, or a
            function of NumPy images.
        data_for: Opens the data.
        options: How a model from elsewhere is fed, and which plug-ins may load.
        train: Without it, an untrained architecture is refused.
        detector: Whether a detector is needed, or a classifier.
    """
    opened = _open(source, data_for, options, train, detector)
    return replace(opened, precision=chosen_precision(options.precision))


def _open(
    source: Any, data_for: DataFor, options: InputOptions, train: Train | None, detector: bool
) -> OpenModel:
    if isinstance(source, Model):
        return _jax_model(source.unfrozen, None, {}, data_for, detector)
    spec = os.fspath(source) if is_named(source) else ""
    if spec in models.BUILT_IN or (is_plugin(spec) and not Path(spec).exists()):
        data = data_for(None, ())
        source = make_plugin(spec, len(data.classes), models.BUILT_IN)
        if source.kind == "linen":
            require(
                train, f"{spec} is an untrained architecture. `fbua train` makes a model of it."
            )
            assert train
            return train(spec, data)
    elif spec and Path(spec).is_dir():
        model = models.load(spec, frozen=False, allow=options.allow)
        training = models.read_card(spec).training
        return _jax_model(model, Path(spec).resolve().name, training, data_for, detector)
    elif is_named(source):
        require(
            Path(spec).is_file(),
            f"Unknown model '{spec}': it is not a model's folder or file, package.module:name, "
            f"or one of {', '.join(models.BUILT_IN)}.",
        )
    require(
        not detector or isinstance(options, AnyOptions),
        f"This needs a detector from `fbua train`; {spec or 'this'} is not one.",
    )
    open_file, open_code = (_onnx_detector, _code_detector) if detector else (_onnx, _code)
    if isinstance(source, bytes) or type(source).__name__ == "ModelProto":
        with TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            file.write_bytes(source if isinstance(source, bytes) else source.SerializeToString())
            return open_file(file, data_for, options)
    if is_named(source):
        return open_file(Path(spec), data_for, options)
    return open_code(source, data_for, options)


def open_models(
    sources: Any, data: Any, options: AnyOptions, store: Store, train: Train | None = None
) -> list[OpenModel]:
    """Open detectors if the data is scenes with boxes, and otherwise classifiers."""
    data = scene_data.resolved(data)
    on_sea = simulated_world(data) is not None and any(map(_is_our_detector, each_source(sources)))
    if on_sea or scene_data.is_scenes(data):
        return open_detectors(sources, data, options)
    require(
        options.tile is options.threshold is options.unlabelled is None,
        "--tile, --threshold and --unlabelled apply to detectors, but the data holds no boxes.",
    )
    return open_classifiers(sources, data, options, store, train)


def open_detectors(sources: Any, data: Any, options: AnyOptions) -> list[OpenModel]:
    """Open a detector, or a list or dictionary of them, each with the scenes as it wants them."""
    require(each_source(sources), "There is no model to open.")
    require(
        options.preprocessing.keys() <= {"scale", "channels"} and options.condition == "standard",
        "--crop, --resize, --pad, --filter and --condition apply to chips, but the data holds "
        "scenes with boxes.",
    )

    @cache
    def scenes(scale: float | None) -> Data:
        reading = SceneOptions(
            classes=options.classes,
            scale=scale,
            validation=options.validation,
            unlabelled=options.unlabelled,
        )
        return open_scenes(data, ship_preset("cpu", simulated=False), reading, fit=False)

    def opened(source: Any) -> OpenModel:
        model = open_model(
            source, lambda stated, _: scenes((stated or options).scale), options, None, True
        )
        model.data.test.load().relabelled(model.classes)  # refuses classes that it lacks
        side = model.detector.side if model.detector else max(sides(model.enlarged or 0))
        prepared = scene_data.for_detector(model.data, side, options.tile, bool(model.detector))
        return replace(model, data=prepared, **given(threshold=options.threshold))

    return _checked(list(map(opened, each_source(sources))), sources, options)


def open_classifiers(
    sources: Any, data: Any, options: ChipOptions, store: Store, train: Train | None = None
) -> list[OpenModel]:
    """Open a model, or a list or dictionary of them, each with the chips as it wants them.

    The options say how to feed those models that do not say so themselves.
    """
    each = each_source(sources)
    require(each, "There is no model to open.")
    chips = cache(lambda stated: open_chips(data, options, store, stated))

    @cache
    def data_for(stated: Preprocessing | None, classes: tuple[str, ...]) -> Data:
        is_arrays = not is_named(data) or Path(data).is_file()
        return named_for(chips(stated), classes) if is_arrays else chips(stated)

    found = [open_model(source, data_for, options, train) for source in each]
    return _checked(found, sources, options)


def _checked(found: list[OpenModel], sources: Any, options: ChipOptions) -> list[OpenModel]:
    """Refuse options that apply to none of the models, and give each a name of its own."""
    each = each_source(sources)
    if all(model.described for model in found):
        for model in found:
            _require_no_feeding(model, options)
    require(
        not options.weights or any(model.kind == "torch" for model in found),
        "--weights applies to a PyTorch module, as --model package.module:build.",
    )
    names = (
        list(map(str, sources)) if isinstance(sources, Mapping) else _distinct_names(found, each)
    )
    require_distinct("models", names)
    return [replace(model, name=name) for model, name in zip(found, names, strict=True)]


def each_source(sources: Any) -> list[Any]:
    """List the models of a dictionary, a list, or a lone one."""
    if isinstance(sources, Mapping):
        return list(sources.values())
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def on_data(name: str, data: Data) -> DataFor:
    """Give a model data that is already open, if that is read as the model wants."""

    def data_for(stated: Preprocessing | None, classes: tuple[str, ...]) -> Data:
        used = data.preprocessing
        fields = used.fit, "scale", "filter", "channels"
        _require_same_pixels(
            name, stated or used, {field: getattr(used, field) for field in fields}
        )
        return data

    return data_for


def _distinct_names(found: list[OpenModel], sources: list[Any]) -> list[str]:
    """Tell models of one name apart by their folders, or else by their places in the list."""
    names = [model.name for model in found]
    for n, source in enumerate(sources):
        if is_named(source) and sum(model.name == found[n].name for model in found) > 1:
            names[n] = f"{Path(source).resolve().parent.name}-{names[n]}"
    return [
        f"{found[n].name}-{n + 1}" if names.count(name) > 1 else name
        for n, name in enumerate(names)
    ]


def _require_no_feeding(model: OpenModel, options: ChipOptions) -> None:
    _require_same_pixels(model.name, model.data.preprocessing, options.preprocessing)
    require(
        not (options.mean or options.std or options.size),
        f"{model.name} holds its own normalisation and size: drop --mean, --std and --size.",
    )


def _require_same_pixels(name: str, stated: Preprocessing, asked: Mapping[str, Any]) -> None:
    """Refuse options that contradict what a model was trained with."""
    for field, value in asked.items():
        flag = stated.fit if field in FITS else field
        require(
            getattr(stated, field) == value,
            f"{name} was trained with --{flag} {show_size(getattr(stated, flag))}, but this run "
            f"uses --{field} {show_size(value)}.",
        )


def _marker(name: str, **marks: Any) -> Job:
    """A job that only stands for a model that is already made."""
    return Job("open", name, marks, saving(lambda progress: {"marks": repr(marks)}))


def _jax_model(
    model: Model, name: str | None, training: Mapping, data_for: DataFor, detector: bool
) -> OpenModel:
    network = model.apply if isinstance(model.apply, Network) else None
    if network:
        require_kind(network, detector)
    require(network or not detector, "A detector's Model must come from models.create or load.")
    name = name or (network.architecture if network else "model")
    named = () if isinstance(model.classes, Unnamed) else model.classes
    data = data_for(network.preprocessing if network else None, named)
    classes = named or data.classes
    if network:
        count = len(model.classes)
        code = [code_of(network), network.size, network.preprocessing, network.options]
    else:
        blank = np.zeros((2, *data.preprocessing.shape), np.float32)
        count = jax.eval_shape(model, blank).logits.shape[-1]
        code = [fingerprint(lambda model, images: model(images), model, blank)]
    require(count == len(classes), f"{name} gives {count} scores for {len(classes)} classes.")
    return OpenModel(
        name,
        classes,
        data,
        _marker(name, content=weights_digest(model), code=code, classes=classes),
        lambda: replace(model, classes=classes),
        network,
        described=bool(network),
        trained_on=str(training.get("data", "unknown data")),
        defence=defence_of(network, training) if network else "",
        enlarged=network.size if network else None,
    )


def _onnx(file: Path, data_for: DataFor, options: InputOptions) -> OpenModel:
    from fbua_jax.models.external.onnx import description, open_onnx  # onnx takes long to import

    stated = description(file)
    data = data_for(stated.get("preprocessing"), stated.get("classes", ()))
    classes = stated.get("classes", data.classes)
    feeding = Feeding(data.preprocessing) if stated else _feeding(data, options)
    external = open_onnx(file, feeding, classes, _sample(data))
    model = _from_elsewhere(file.stem, "onnx", external, data, classes, feeding)
    return replace(model, described=bool(stated))


def _code(source: Any, data_for: DataFor, options: InputOptions) -> OpenModel:
    """Open a PyTorch module or a function, or the `Plugin` that holds one."""
    (name, value), data = _name_and_value(source), data_for(None, ())
    named = name if isinstance(source, Plugin) else None
    feeding = _feeding(data, options)
    if not is_torch(value):
        external = open_function(value, feeding, data.classes, _sample(data), named)
        return _from_elsewhere(name, "function", external, data, data.classes, feeding)
    from fbua_jax.models.external.torch_open import open_torch

    external = open_torch(source, feeding, data.classes, _sample(data), options.weights)
    return _from_elsewhere(name, "torch", external, data, data.classes, feeding)


def _is_our_detector(source: Any) -> bool:
    if is_named(source) and Path(source, CARD).is_file():
        source = models.BUILT_IN.get(models.read_card(source).architecture)
    elif isinstance(source, str):
        source = models.BUILT_IN.get(source)
    return getattr(
        getattr(source, "apply", None) if isinstance(source, Model) else source, "detects", False
    )


def _onnx_detector(file: Path, data_for: DataFor, options: Any) -> OpenModel:
    from fbua_jax.models.external.detectors.onnx import open_onnx
    from fbua_jax.models.external.onnx import description

    stated = description(file)
    data = data_for(stated.get("preprocessing"), ())
    detector = open_onnx(file, _request(data, options))
    return replace(_detector(file.stem, "onnx", detector, data, options), described=bool(stated))


def _code_detector(source: Any, data_for: DataFor, options: Any) -> OpenModel:
    name, value = _name_and_value(source)
    data = data_for(None, ())
    if not is_torch(value):
        detector = detector_function.open_function(value, name, _request(data, options))
        return _detector(name, "function", detector, data, options)
    from fbua_jax.models.external.detectors.torch import open_torch

    detector = open_torch(source, _request(data, options), options.weights)
    return _detector(name, "torch", detector, data, options)


def _request(data: Data, options: AnyOptions) -> Request:
    """With a few scenes to try the detector on, cut down if they are large."""
    corner = slice(_SAMPLE_SIDE), slice(_SAMPLE_SIDE)
    sample = [as_float(scene.image[corner]) for scene in data.test.load().sample(3).items]
    feeding = options.enlarged, options.channels, options.mean, options.std
    return Request(data.classes, sample, bool(options.classes), *feeding)


def _detector(
    name: str, kind: Any, detector: Detector, data: Data, options: InputOptions
) -> OpenModel:
    job = _marker(name, content=detector.fingerprint, classes=detector.classes)
    model = OpenModel(name, detector.classes, data, job, lambda: detector, kind=kind)
    return replace(model, detector=detector, by_channel=(options.mean, options.std))


def _name_and_value(source: Any) -> tuple[str, Any]:
    named, value = (source.name, source.value) if isinstance(source, Plugin) else (None, source)
    require(is_torch(value) or callable(value), f"A {type(value).__name__} is not a model.")
    return named or getattr(value, "__name__", type(value).__name__), value


def _feeding(data: Data, options: InputOptions) -> Feeding:
    return Feeding(data.preprocessing, options.enlarged, options.mean, options.std)


def _sample(data: Data) -> np.ndarray:
    images = data.test.load().images
    return images[np.linspace(0, len(images) - 1, min(len(images), _SAMPLE)).astype(int)]


def _from_elsewhere(
    name: str, kind: Any, external: External, data: Data, classes: tuple[str, ...], feeding: Feeding
) -> OpenModel:
    job = _marker(name, content=external.fingerprint, classes=classes)
    model = OpenModel(name, classes, data, job, lambda: external, None, external, kind)
    return replace(model, enlarged=feeding.size, by_channel=(feeding.mean, feeding.std))
