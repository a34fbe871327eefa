"""The model under audit: a saved one of ours, or an ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fbua_jax.data import Chips
from fbua_jax.errors import require
from fbua_jax.evaluate import Predictor
from fbua_jax.models.onnx_file import OnnxClassifier
from fbua_jax.options import AuditOptions
from fbua_jax.settings import Preprocessing, given
from fbua_jax.store import Job, Store, saving
from fbua_jax.studies import subjects
from fbua_jax.studies.crafting import has_labels_for
from fbua_jax.studies.sources import Source, open_source
from fbua_jax.types import Model


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    classes: tuple[str, ...]  # in the order of its scores
    source: Source[Chips]
    job: Job  # what it leaves in the store changes when the model does
    predict: Predictor
    model: Callable[[], Model] | None = None  # where there are gradients
    defence: str = ""

    def chips(self, split: str) -> Chips:
        """Cropped, and in the model's own labels."""
        chips = getattr(self.source, split).load()
        return chips.cropped(self.source.preprocessing.crop).relabelled(self.classes)


def open_target(options: AuditOptions, store: Store, training: bool) -> Target:
    """`training` says whether any rung needs training chips."""
    asked = given(crop=options.crop, scale=options.scale)

    def source_with(preprocessing: Preprocessing) -> Source[Chips]:
        how = options.classes, options.validation, options.condition, training
        return open_source(options.data, preprocessing, store, *how)

    path = Path(options.model)
    if path.suffix.lower() == ".onnx" or path.is_file():
        source = source_with(Preprocessing(**asked))
        shape = source.preprocessing.crop, len(source.classes)
        classifier = OnnxClassifier(path, *shape, options.mean or (0,), options.std or (1,))
        marks = {"content": classifier.fingerprint}
        job = Job("copy", path.name, marks, saving(lambda progress: marks))
        return Target(path.stem, source.classes, source, job, classifier)
    subject = subjects.saved(options.model, options.allow, store)
    own = subject.network.preprocessing
    subjects.require_same_pixels(subject, replace(own, **asked))
    require(not options.mean + options.std, f"{path} carries its own --mean and --std; drop them.")
    source = source_with(own)
    require(has_labels_for(subject, source), f"{path} has other classes than the simulated chips.")
    return Target(
        subject.name,
        subject.classes,
        source,
        subject.job,
        lambda images: subject.predictor(images),
        lambda: subject.model,
        subject.defence,
    )
