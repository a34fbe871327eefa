"""A model that is open on a data set, whatever kind it is."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fbua_jax import evaluate, models
from fbua_jax.attacks import Method
from fbua_jax.core.types import Model
from fbua_jax.data.names import find_class
from fbua_jax.errors import require
from fbua_jax.evaluate.classify import Predictor
from fbua_jax.evaluate.detect import Finder, finder
from fbua_jax.evaluate.detection_metrics import THRESHOLD
from fbua_jax.jobs.datasets import Data
from fbua_jax.jobs.store import Job, environment
from fbua_jax.models import Network
from fbua_jax.models.external.detectors.interface import Detector
from fbua_jax.models.external.interface import External
from fbua_jax.settings import Precision, Size, given, show_size

LIKELY_CAUSES = (
    "Likely causes: class order (--classes), scaling (--scale, --mean, --std), how chips are "
    "fitted (--crop, --resize, --size), their orientation, or too few epochs."
)


@dataclass(frozen=True, eq=False)
class OpenModel:
    """A model and the data that it works on. `load` may be called once `job` is done."""

    name: str
    classes: tuple[str, ...]  # in the order of its scores
    data: Data
    job: Job  # what it leaves in the store changes when the model does
    load: Callable[[], Model | External | Detector]
    network: Network | None = None  # of a model of ours
    external: External | None = None  # a model from elsewhere, as it was given
    kind: Literal["jax", "onnx", "torch", "function"] = "jax"
    described: bool = False  # it says itself how it is fed
    trained_on: str = "unknown data"
    defence: str = ""
    enlarged: Size | None = None  # what images are enlarged to inside it
    by_channel: tuple[tuple[float, ...], ...] = (), ()  # --mean and --std of a model from elsewhere
    attacked_enlarged: bool = False  # δ is added after enlarging, as in the FBUA paper
    detector: Detector | None = None  # a detector from elsewhere
    threshold: float = THRESHOLD  # the score from which a detection counts
    precision: Precision = "float32"  # of its training, and of the attacks that follow its gradient

    @cached_property
    def loaded(self) -> Model | External | Detector:
        return self.load()

    @property
    def unfrozen(self) -> Model:
        """The model to differentiate or train."""
        model = self.loaded if isinstance(self.loaded, Model) else self.loaded.model
        require(model, f"{self.name} has no gradients: {self.no_gradient}.")
        assert model
        return model

    @cached_property
    def model(self) -> Model:
        """The fast form, in float32."""
        return self._frozen("float32")

    @cached_property
    def searched(self) -> Model:
        """The fast form, for attacks that follow its gradient."""
        return self.model if self.precision == "float32" else self._frozen(self.precision)

    def _frozen(self, precision: Precision) -> Model:
        model = self.unfrozen
        return models.freeze(model, precision) if isinstance(model.apply, Network) else model

    @cached_property
    def predictor(self) -> Predictor:
        """The judge of every figure."""
        if isinstance(self.loaded, External):
            return self.loaded.predict
        return evaluate.predictor(self.model)

    @cached_property
    def training_logits(self) -> np.ndarray:
        """Its logits on its clean training chips, as attacks see them."""
        images = self.data.chips(self.data.train).images
        return evaluate.scores([evaluate.predictor(self.model)], images)[0]

    def finder(self, limit: int) -> Finder:
        """A detector's judge. One of ours keeps `limit` boxes of a scene."""
        if detector := self.detector:
            return lambda scenes: detector.find([scene.pixels for scene in scenes.items])
        return finder(self.model, limit)

    def attacked_by(self, method: Method) -> Model:
        """What an attack is given. A detector's boxes serve one that needs no gradient."""
        if method.needs == "gradients":
            return self.searched
        return self.detector.black_box if self.detector else self.model

    @property
    def calls_back(self) -> bool:
        """Whether it is run by the user's Python code, which may not bear two callers at once."""
        return self.kind in ("torch", "function") or bool(self.network and self.network.torch)

    @property
    def computing(self) -> str:
        """Say what computes its figures."""
        scope = ", except on ONNX files and PyTorch modules" * (self.precision != "float32")
        return (
            f"Figures are scored in float32, on the {environment()['backend'].upper()}. Training "
            f"and gradient attacks use {self.precision}{scope}."
        )

    @property
    def no_gradient(self) -> str:
        opened = self.external or self.detector
        return opened.no_gradient if opened else ""

    @property
    def detects(self) -> bool:
        return bool(self.detector or (self.network and self.network.detects))

    @property
    def title(self) -> str:
        return f"{self.name} ({self.defence})" if self.defence else self.name

    @property
    def preprocessing(self) -> dict[str, Any]:
        """All that is done to a chip on its way in, for a record."""
        mean, std = self.by_channel
        if self.detector:
            used = {"size": self.detector.side, "scale": self.data.preprocessing.scale}
            return used | given(mean=mean or None, std=std or None)
        fields = asdict((self.network or self.data).preprocessing) | {"size": self.enlarged}
        return fields | given(mean=mean or None, std=std or None)

    @property
    def feeding(self) -> str:
        """Say how images reach it."""
        used = self.data.preprocessing
        if self.detects:
            ours = f"each scene rescaled so that its longer side is {used.size} px"
            return f"{self.name} is fed {self.detector.feeding if self.detector else ours}."
        fitted = {
            "crop": "the central {} px of each chip",
            "resize": f"each whole chip, resized to {{}} px ({used.filter})",
            "pad": "each whole chip, padded to {} px",
            "": "the {} px images as they are",
        }["" if self.data.as_given else used.fit].format(show_size(used.size))
        bands = f", in {used.channels} channels" * (used.channels > 1)
        stretched = self.enlarged not in (None, used.size)
        then = f", then stretched to {show_size(self.enlarged or 0)} px" * stretched
        return f"{self.name} is fed {fitted}{bands}{then}."

    @property
    def notes(self) -> tuple[str, ...]:
        opened = self.external or self.detector
        return opened.notes if opened else ()

    @property
    def random_warning(self) -> str:
        is_random = bool(self.external and self.external.random)
        return is_random * (
            f"{self.name} is random at inference. Each answer is a fresh draw, so some chips count "
            "as fooled by chance, and gradients are averaged over draws."
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a perturbation for it."""
        if self.detector:
            side = max(self.data.test.load().canvas)
            return side, side, 1
        if self.attacked_enlarged and self.network:
            return self.network.shape
        return self.data.preprocessing.shape

    @property
    def knows_labels(self) -> bool:
        """A simulated chip has no true label for a model of other classes."""
        return not self.data.simulated or set(self.classes) == set(self.data.classes)

    def passes(self, count: float) -> dict[Network, float]:
        """So many forward passes, as a job's cost. Only our own networks can be timed ahead."""
        return {self.network: count} if self.network else {}

    def labels_in(self, classes: tuple[str, ...]) -> np.ndarray:
        """For each of the model's classes, its position in `classes`, or −1."""
        if classes == self.classes:
            return np.arange(len(classes))
        labels = np.full(len(self.classes), -1)
        labels[[find_class(name, self.classes) for name in classes]] = range(len(classes))
        return labels


def require_kind(network: Network, detector: bool) -> None:
    found, needed = ("classifier", "detector") if detector else ("detector", "classifier")
    require(
        network.detects == detector, f"{network.architecture} is a {found}; this needs a {needed}."
    )


def defence_of(network: Network, training: Mapping[str, Any]) -> str:
    """Name a training's defence. A detector's usual recipe has a random gain, so that is none."""
    care = [name for name in ("brightness", "noise") if training.get(name) and not network.detects]
    return str(training.get("defence", "+".join(care + ["standardised"] * network.standardises)))


def code_of(network: Network) -> str:
    """Hash a plug-in architecture's code."""
    return "" if network.architecture in models.BUILT_IN else network.fingerprint()


def accuracy_warning(name: str, accuracy: float, classes: int) -> str | None:
    if not is_near_chance(accuracy, 1 / classes):
        return None
    return f"{name} is near chance: {accuracy:.1%} on clean chips. {LIKELY_CAUSES}"


def is_near_chance(accuracy: float, chance: float) -> bool:
    return accuracy <= chance + 0.1 * (1 - chance)
