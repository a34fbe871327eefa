"""The models of a study, and the jobs that train and test them."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fbua_jax import evaluate, models, train
from fbua_jax.core.files import digest, files_under, write_file
from fbua_jax.core.plugins import is_plugin
from fbua_jax.core.types import Model, Progress
from fbua_jax.data.names import find_class
from fbua_jax.errors import require
from fbua_jax.evaluate import metrics
from fbua_jax.jobs.store import SCRATCH, Arrays, Job, Store, saving
from fbua_jax.models import Network
from fbua_jax.models.saved import CARD, weights_digest
from fbua_jax.settings import Preprocessing, Recipe, SceneRecipe
from fbua_jax.studies.sources import Source

LIKELY_CAUSES = (
    "Likely causes: class order, scaling (--scale, --mean, --std), --crop, or too few epochs."
)
_TRAINING_PASSES = 5  # a training step costs about so many forward passes of a frozen model


@dataclass(frozen=True, eq=False)
class Subject:
    """A model that `job` puts in the store."""

    name: str
    network: Network
    classes: tuple[str, ...]
    job: Job
    store: Store
    trained_on: str
    defence: str = ""

    @cached_property
    def model(self) -> Model:
        return models.freeze(self.unfrozen())

    def unfrozen(self) -> Model:
        folder = self.store.run(self.job)
        return models.load(folder, frozen=False, allow=[self.network.architecture])

    @cached_property
    def predictor(self) -> evaluate.Predictor:
        return evaluate.predictor(self.model)

    def labels_in(self, classes: tuple[str, ...]) -> np.ndarray:
        """For each of the model's classes, its place in `classes`, or −1."""
        if classes == self.classes:
            return np.arange(len(classes))
        places = np.full(len(self.classes), -1)
        places[[find_class(name, self.classes) for name in classes]] = range(len(classes))
        return places


def trained(
    name: str, source: Source, recipe: Recipe, size: int, seed: int, store: Store, **options: Any
) -> Subject:
    preprocessing = source.preprocessing
    network = models.build(name, len(source.classes), size, preprocessing, **options)
    require_kind(network, detector=isinstance(recipe, SceneRecipe))

    def make(folder: Path, progress: Progress) -> None:
        images, shape = source.train.load(), (len(source.classes), size)
        key = jax.random.key(seed)
        model = models.create(name, key, *shape, preprocessing=preprocessing, **options)
        if "anchors" in model.variables:
            require(len(images.boxes), f"The training images of {source.name} hold no boxes.")
            model = models.with_anchors(model, images.boxes[:, 2:4] - images.boxes[:, :2])
        model = train.train(model, images, recipe, seed, folder / SCRATCH, progress)
        models.save(model, folder, {"data": source.name, "seed": seed, **asdict(recipe)})

    settings = {
        "architecture": name,
        "code": _code(network),
        "version": train.VERSION,
        "size": size,
        "preprocessing": preprocessing,
        "data": [source.name, source.train.digest],
        "recipe": recipe,
        "seed": seed,
        **options,
    }
    passes = training_passes(network, recipe, source.train.size)
    label, needs = f"{name} on {source.name}", source.train.needs
    job = Job("train", label, settings, make, needs, passes, solitary=True)
    defence = _defence(network, asdict(recipe))
    return Subject(name, network, source.classes, job, store, source.name, defence)


def training_passes(network: Network, recipe: Recipe, images: int) -> dict[Network, float]:
    return {network: _TRAINING_PASSES * recipe.epochs * images}


def is_folder(name: str) -> bool:
    """Whether a model is named by its folder, not its architecture."""
    return name not in models.BUILT_IN and not is_plugin(name) and Path(name).exists()


def require_kind(network: Network, detector: bool) -> None:
    found, needed = ("classifier", "detector") if detector else ("detector", "classifier")
    require(
        network.detects == detector, f"{network.architecture} is a {found}; this needs a {needed}."
    )


def saved(folder: str, allow: Collection[str], store: Store, detector: bool = False) -> Subject:
    """A model of the user's. The store takes a copy, so later edits to the folder are noticed."""
    card = models.read_card(folder)
    network, root = card.network(allow), Path(folder)
    require_kind(network, detector)
    require((root / card.weights).is_dir(), f"{folder} lacks its weights, {card.weights}/.")
    files = [root / CARD, *files_under(root / card.weights)]

    def make(copy: Path, progress: Progress) -> None:
        models.load(folder, allow=allow)  # so that a damaged model is named by its own folder
        for file in files:
            write_file(copy / file.relative_to(root), file.read_bytes())
        write_file(copy / "code", settings["code"])  # new code on old weights is a new model

    settings = {"content": digest(*files), "code": _code(network)}
    name = root.resolve().name
    job = Job("copy", name, settings, make)
    trained_on = str(card.training.get("data", "unknown data"))
    defence = _defence(network, card.training)
    return Subject(name, network, card.classes, job, store, trained_on, defence)


def from_torch(network: Network, weights: Path | None, source: Source, store: Store) -> Subject:
    """A user's PyTorch module, with its own weights or those of a state dict."""
    variables = network.torch.read(weights) if weights else network.torch.initial
    model = network.bind({kind: own for kind, own in variables.items() if own}, source.classes)
    code = _code(network)
    settings = {
        "content": weights_digest(model),
        "code": code,
        "card": [network.architecture, network.size, network.preprocessing, network.options],
        "classes": source.classes,
    }
    name = network.architecture

    def make(folder: Path, progress: Progress) -> None:
        models.save(model, folder)
        write_file(folder / "code", code)

    job = Job("copy", name, settings, make)
    return Subject(name, network, source.classes, job, store, "unknown data")


def require_same_pixels(subject: Subject, preprocessing: Preprocessing) -> None:
    for option, flag in ("crop", "size" if subject.network.detects else "crop"), ("scale", "scale"):
        own, asked = (getattr(p, option) for p in (subject.network.preprocessing, preprocessing))
        require(
            own == asked,
            f"{subject.name} was trained with --{flag} {own}, but this run uses {asked}.",
        )


def clean_job(subject: Subject, source: Source) -> Job:
    """Predict every held-out chip, in the labels of `source`."""
    places = subject.labels_in(source.classes)

    def predict(progress: Progress) -> Arrays:
        (logits,) = evaluate.scores([subject.predictor], source.test.load().images, None, progress)
        return {"predictions": places[logits.argmax(-1)]}

    settings = {"data": source.test.digest, "version": evaluate.VERSION}
    needs, passes = (subject.job, *source.test.needs), {subject.network: source.test.size}
    return Job("test", f"{subject.name} on {source.name}", settings, saving(predict), needs, passes)


def accuracy(predictions: np.ndarray, source: Source) -> metrics.Rate:
    right = predictions == source.test.load().labels
    return metrics.wilson(float(right.mean()), len(right))


def accuracy_warning(name: str, accuracy: float, classes: int) -> str | None:
    chance = 1 / classes
    if accuracy > chance + 0.1 * (1 - chance):
        return None
    return f"{name} is near chance: {accuracy:.1%} on clean chips. {LIKELY_CAUSES}"


def _code(network: Network) -> str:
    return "" if network.architecture in models.BUILT_IN else network.fingerprint()


def _defence(network: Network, training: dict) -> str:
    """A detector's usual recipe has a random gain, so there it is no defence."""
    brightness = "brightness" if training.get("brightness") and not network.detects else ""
    return str(training.get("defence", brightness))
