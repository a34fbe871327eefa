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
from fbua_jax.core.plugins import fingerprint, is_plugin
from fbua_jax.core.types import Model
from fbua_jax.errors import require
from fbua_jax.jobs.arguments import require_distinct
from fbua_jax.jobs.datasets import Data, is_named, named_for, open_chips
from fbua_jax.jobs.models import OpenModel, code_of, defence_of, require_kind
from fbua_jax.jobs.options import ChipOptions, InputOptions
from fbua_jax.jobs.store import Job, Store, saving
from fbua_jax.models import Network
from fbua_jax.models.external.function import open_function
from fbua_jax.models.external.interface import External, Feeding
from fbua_jax.models.external.plugin import Plugin, is_torch, make_plugin
from fbua_jax.models.network import Unnamed
from fbua_jax.models.saved import weights_digest
from fbua_jax.settings import FITS, Preprocessing, show_size

# Opens the data, given the preprocessing and classes that the model states, if it does.
type DataFor = Callable[[Preprocessing | None, tuple[str, ...]], Data]
type Train = Callable[[str, Data], OpenModel]  # makes a model of an untrained architecture

_SAMPLE = 16  # of the user's images, with which a model from elsewhere is tried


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
    require(not detector, f"This needs a detector from `fbua train`; {spec or 'this'} is not one.")
    if isinstance(source, bytes) or type(source).__name__ == "ModelProto":
        with TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            file.write_bytes(source if isinstance(source, bytes) else source.SerializeToString())
            return _onnx(file, data_for, options)
    return (
        _onnx(Path(spec), data_for, options)
        if is_named(source)
        else _code(source, data_for, options)
    )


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
    named, value = (source.name, source.value) if isinstance(source, Plugin) else (None, source)
    require(is_torch(value) or callable(value), f"A {type(value).__name__} is not a model.")
    data, name = data_for(None, ()), named or getattr(value, "__name__", type(value).__name__)
    feeding = _feeding(data, options)
    if not is_torch(value):
        external = open_function(value, feeding, data.classes, _sample(data), named)
        return _from_elsewhere(name, "function", external, data, data.classes, feeding)
    from fbua_jax.models.external.torch_open import open_torch

    external = open_torch(source, feeding, data.classes, _sample(data), options.weights)
    return _from_elsewhere(name, "torch", external, data, data.classes, feeding)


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
