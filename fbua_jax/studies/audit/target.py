"""The model under audit: a saved one of ours, a PyTorch module, or an ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fbua_jax import models
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.types import Model
from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Predictor
from fbua_jax.jobs.store import Job, Store, saving
from fbua_jax.models.external.onnx_file import OnnxClassifier, description
from fbua_jax.options import Auditing
from fbua_jax.presets import PRESETS
from fbua_jax.settings import Preprocessing, given
from fbua_jax.studies import subjects
from fbua_jax.studies.crafting import has_labels_for
from fbua_jax.studies.sources import Source, open_source
from fbua_jax.studies.subjects import Subject


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    classes: tuple[str, ...]  # in the order of its scores
    source: Source[Chips]
    job: Job  # what it leaves in the store changes when the model does
    predict: Predictor
    model: Callable[[], Model] | None = None  # where there are gradients
    defence: str = ""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.defence})" if self.defence else self.name

    @cached_property
    def train(self) -> Chips:
        return self._own(self.source.train.load())

    @cached_property
    def test(self) -> Chips:
        return self._own(self.source.test.load())

    def _own(self, chips: Chips) -> Chips:
        return chips.cropped(self.source.preprocessing.crop).relabelled(self.classes)


def target_of(subject: Subject, source: Source[Chips]) -> Target:
    return Target(
        subject.name,
        subject.classes,
        source,
        subject.job,
        lambda images: subject.predictor(images),
        lambda: subject.model,
        subject.defence,
    )


def open_target(options: Auditing, store: Store, training: bool) -> Target:
    """`training` says whether any rung needs training chips."""
    path = Path(options.model)
    if path.suffix.lower() != ".onnx" and not path.is_file():
        return target_of(*open_subject(options, store, training=training))
    _require_no_torch_options(options)
    stated = description(path)
    if stated:
        _require_no_normalisation(options)
    pixels = _pixels(options) | {name: stated[name] for name in ("crop", "scale") if stated}
    for name, asked in _pixels(options).items():
        require(asked == pixels[name], f"{path} was trained with --{name} {pixels[name]}.")
    source = _source(options, Preprocessing(**pixels), store, training)
    classes = tuple(stated.get("classes", source.classes))
    shape = source.preprocessing.crop, len(classes)
    classifier = OnnxClassifier(path, *shape, options.mean, options.std)
    marks = {"content": classifier.fingerprint}
    job = Job("copy", path.name, marks, saving(lambda progress: marks))
    return Target(path.stem, classes, source, job, classifier)


def open_subject(
    options: Auditing, store: Store, training: bool = True, may_train: bool = False
) -> tuple[Subject, Source[Chips]]:
    """With `may_train`, an architecture is accepted too, and trained as `fbua train` would."""
    name = options.model
    if subjects.is_folder(name) or not (is_plugin(name) or may_train):
        return _saved(options, store, training)
    source = _source(options, Preprocessing(**_pixels(options)), store, training)
    size = options.size or source.preprocessing.crop
    normalisation: dict = {"torch_mean": options.mean, "torch_std": options.std}
    network = models.build(name, len(source.classes), size, source.preprocessing, **normalisation)
    if network.torch:
        return subjects.from_torch(network, options.weights, source, store), source
    require(may_train, f"{name} is an untrained Linen module. `fbua train` makes a model of it.")
    _require_no_torch_options(options)
    require(
        not options.mean + options.std,
        f"To give {name} a --mean or --std, `fbua train` it with them, and harden its folder.",
    )
    recipe = PRESETS["cpu"].recipe_of(name, source.simulated)
    return subjects.trained(name, source, recipe, size, options.seed, store), source


def _saved(options: Auditing, store: Store, training: bool) -> tuple[Subject, Source[Chips]]:
    subject, path = subjects.saved(options.model, options.allow, store), options.model
    own = subject.network.preprocessing
    subjects.require_same_pixels(subject, replace(own, **_pixels(options)))
    _require_no_normalisation(options)
    _require_no_torch_options(options)
    source = _source(options, own, store, training)
    require(has_labels_for(subject, source), f"{path} has other classes than the simulated chips.")
    return subject, source


def _pixels(options: Auditing) -> dict:
    return given(crop=options.crop, scale=options.scale)


def _source(options: Auditing, pixels: Preprocessing, store: Store, training: bool) -> Source:
    how = options.classes, options.validation, options.condition, training
    return open_source(options.data, pixels, store, *how)


def _require_no_normalisation(options: Auditing) -> None:
    given_here = options.mean + options.std
    require(not given_here, f"{options.model} carries its own --mean and --std; drop them.")


def _require_no_torch_options(options: Auditing) -> None:
    require(
        options.weights is options.size is None,
        "--weights and --size apply to a PyTorch module, --model package.module:build.",
    )
