"""What models from other frameworks share: how they are fed, and what their scores mean.

`Channels` and `Reading` work on NumPy and JAX arrays alike, and JAX can differentiate them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fbua_jax.core.resizing import resize
from fbua_jax.core.types import Shape
from fbua_jax.errors import InputError, require
from fbua_jax.models.external.interface import Feeding
from fbua_jax.settings import Preprocessing, Size, show_size, sides

type Activation = Literal["softmax", "sigmoid"] | None

GRADIENT_DRAWS = 8  # over which a random model's input gradient is averaged
_LUMINANCE = 0.299, 0.587, 0.114  # ITU-R 601, as Pillow and torchvision have it
_BATCH, _BATCH_PIXELS = 32, 8 * 224**2  # bound the memory of a call
_SAMPLE = 8  # of the user's images among the probes
_REPEATS = 6  # calls that must agree for a model to count as deterministic
_TINY = 1e-37  # just above the smallest normal float32
_ROUNDING = 1e-2  # of a sum of probabilities in half precision


@dataclass(frozen=True)
class Channels:
    """Turns images [..., given] into the normalised [..., taken] that a model wants."""

    given: int
    taken: int
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require(
            self.taken in channel_choices(self.given),
            f"The model takes images of {self.taken} channels, but the data's have {self.given}. "
            "Only grey and colour can stand in for each other.",
        )
        require(
            {len(self.mean), len(self.std)} <= {0, 1, self.taken},
            f"--mean and --std take one value, or one for each of {self.taken} channels; "
            f"got {len(self.mean)} and {len(self.std)}.",
        )
        for mean in self.mean:
            Preprocessing(mean=mean)  # checks the range
        for std in self.std:
            Preprocessing(std=std)

    def __call__(self, images: Any) -> Any:
        if self.taken < self.given:
            images = sum(weight * images[..., i : i + 1] for i, weight in enumerate(_LUMINANCE))
        mean = np.resize(np.array(self.mean or 0, np.float32), self.taken)
        std = np.resize(np.array(self.std or 1, np.float32), self.taken)
        shape = *[1] * (images.ndim - 1), self.taken  # broadcasting repeats grey
        return (images - mean.reshape(shape)) / std.reshape(shape)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.taken < self.given:
            return ("The model takes one channel, so it gets the luminance of the three.",)
        if self.taken > self.given:
            return ("The model takes three channels, so it gets the grey image in each.",)
        return ()


def channel_choices(given: int) -> tuple[int, ...]:
    """The numbers of channels that such images can be fed as, best first."""
    return {1: (1, 3), 3: (3, 1)}.get(given, (given,))


def channels_for(feeding: Feeding, taken: int) -> Channels:
    return Channels(feeding.preprocessing.channels, taken, tuple(feeding.mean), tuple(feeding.std))


def feed(images: np.ndarray, size: Size, channels: Channels) -> np.ndarray:
    """A new array [n, *size, channels taken]: the images enlarged, and then normalised."""
    images = np.asarray(images, np.float32)
    if images.shape[1:3] != sides(size):
        images = np.asarray(resize(images, size))
    return channels(images)


def in_batches(function: Callable[[Any], np.ndarray], images: Any, size: int) -> np.ndarray:
    """Apply `function` to at most `size` images at a time."""
    return np.concatenate([function(images[i : i + size]) for i in range(0, len(images), size)])


def batch_size(size: Size) -> int:
    """How many images of this size a model gets at once."""
    return min(max(_BATCH_PIXELS // math.prod(sides(size)), 1), _BATCH)


def size_choices(taken: tuple[int, int] | None = None) -> str:
    """The ways to bring images to a model's size, which is `taken` if that is known."""
    size = " ".join(map(str, dict.fromkeys(taken))) if taken else "H [W]"
    return (
        f"Say how it was fed in training: --crop {size} cuts that much from the centre of each "
        f"image; --resize {size} resamples the whole image; --pad {size} surrounds it with black; "
        f"--size {size} enlarges the crop, after the perturbation is added."
    )


def require_size(model: object, feeding: Feeding, taken: tuple[int | None, int | None]) -> None:
    """Refuse a model whose fixed height or width is not what it is fed. None means any."""
    height, width = (want or fed for want, fed in zip(taken, feeding.sides, strict=True))
    require(
        (height, width) == feeding.sides,
        f"{model} takes images of {show_size((height, width))} px, but would get "
        f"{show_size(feeding.sides)}. {size_choices((height, width))}",
    )


@dataclass(frozen=True)
class Reading:
    """Turns a model's scores [n, outputs] into logits [n, classes]."""

    activation: Activation = None  # log-probabilities are logits already
    single: bool = False  # one output, for the second of two classes

    def __call__(self, scores: Any, xp: Any = None) -> Any:
        """For a PyTorch tensor, pass `torch` as `xp`."""
        xp, logits = xp or scores.__array_namespace__(), scores
        if self.activation:
            require(
                not (self.single and xp is np and ((scores < 0) | (scores > 1 + _ROUNDING)).any()),
                "The model's one output looked like a probability, but has left [0, 1]. Make it "
                "return two scores, or end it in a sigmoid.",
            )
            # Beyond [0, 1] the scores keep their order, so a wrong guess changes no prediction.
            logits = xp.log(xp.clip(scores, _TINY, None)) + xp.where(scores < 0, scores, 0)
        if self.activation == "sigmoid":
            logits = logits - xp.log(xp.clip(1 - scores, 2**-25, None))
        return xp.concatenate([xp.zeros_like(logits), logits], 1) if self.single else logits

    def notes(self, classes: Sequence[str]) -> tuple[str, ...]:
        if self.single:
            kind, threshold = ("probability", 0.5) if self.activation else ("logit", 0)
            return (
                f"The model has one output, read as the {kind} of '{classes[1]}': above "
                f"{threshold} it says '{classes[1]}', and otherwise '{classes[0]}'.",
            )
        if self.activation == "sigmoid":
            return ("The scores are read as one sigmoid for each class; the highest wins.",)
        return ()


def read_scores(model: object, scores: np.ndarray, classes: int) -> Reading:
    """Work out what a model's `scores` for `probe_images` mean, or refuse them."""
    require_classes(classes)
    require_scores(model, scores.shape, classes)
    require(
        not np.isnan(scores).any(),
        f"{model} gives NaN as a score. Check its weights, --mean and --std.",
    )
    scores = scores.reshape(len(scores), -1).astype(np.float32)
    single = scores.shape[1] == 1
    if scores.min() < 0 or scores.max() > 1 + _ROUNDING:
        return Reading(None, single)
    normalised = not single and np.allclose(scores.sum(1), 1, rtol=0, atol=_ROUNDING)
    return Reading("softmax" if normalised else "sigmoid", single)


def require_classes(classes: int) -> None:
    require(
        classes > 1,
        f"A classifier needs 2 classes or more; got {classes}. For a model with one output, name "
        "both, the one that a high output means last: --classes NEGATIVE POSITIVE.",
    )


def pick_scores(model: object, answer: Any, classes: int) -> Any:
    """The scores among the outputs that a model returns in a tuple or a dictionary."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, Mapping) and any("box" in str(key) for key in first):
        raise InputError(not_a_classifier(model, ", ".join(map(str, first))))
    if getattr(answer, "logits", None) is not None:
        return answer.logits
    if isinstance(answer, Mapping):
        answer = (answer["logits"],) if "logits" in answer else tuple(answer.values())
    # A list of rows is the scores themselves; a list of batches is several outputs.
    elif isinstance(answer, list) and len(getattr(first, "shape", ())) > 1:
        answer = tuple(answer)
    if not isinstance(answer, tuple) or not answer:
        return answer
    arrays = [output for output in answer if hasattr(output, "shape")]
    fitting = [output for output in arrays if holds_scores(output.shape, classes)]
    # A label may come before the scores, and looks like one output for two classes.
    fitting.sort(key=lambda output: math.prod(output.shape[1:]) != classes)
    return (fitting or answer)[0]


def as_rows(model: object, scores: Any, images: int, classes: int) -> Any:
    """A NumPy or PyTorch output as [images, outputs], if it is these images' scores."""
    if images == 1 and scores.ndim < 2:  # the batch was squeezed away
        scores = scores.reshape(1, -1)
    require(
        scores.shape[:1] == (images,),
        f"{model} must give a row of scores for each image; for {images} images it gave an array "
        f"of shape {list(scores.shape)}.",
    )
    require_scores(model, tuple(scores.shape), classes)
    return scores.reshape(images, -1)


def holds_scores(shape: Shape, classes: int) -> bool:
    """Whether an output [n, ...] has a score for each class, or one for two classes."""
    count = math.prod(shape[1:])
    return count == max(shape[1:], default=1) and (count == classes or (count, classes) == (1, 2))


def require_scores(model: object, shape: Shape, classes: int) -> None:
    """Refuse an output [n, ...] that is not this many classes' scores, and say what it is."""
    if holds_scores(shape, classes):
        return
    count = math.prod(shape[1:])
    if count != max(shape[1:], default=1):
        raise InputError(not_a_classifier(model, f"an array {list(shape[1:])} for each image"))
    raise InputError(wrong_classes(model, count, classes))


def wrong_classes(model: object, scores: object, classes: int) -> str:
    if scores == 1:
        return (
            f"{model} gives one number for each image, but the data has {classes} classes. It "
            "must give a score for each class, not a label; or, if it tells two classes apart, "
            "name them with --classes NEGATIVE POSITIVE."
        )
    return (
        f"{model} gives {scores} scores, but the data has {classes} classes. List the model's, "
        "in its order, with --classes."
    )


def not_a_classifier(model: object, gives: str) -> str:
    return (
        f"{model} looks like a detector or a segmenter, not a classifier: it gives {gives}, and "
        "not one score for each class. Give a classifier for these images. To audit a detector, "
        "give --data scenes with boxes."
    )


def probe_images(shape: Shape, sample: np.ndarray | None = None) -> np.ndarray:
    """Images [n, *shape] that show what scores mean: the user's first, then noise and flat ones.

    Noise alone will not do, as it often saturates a model.
    """
    levels = np.array([0.03, 0.1, 0.3, 1], np.float32)[:, None, None, None]
    noise = levels * np.random.default_rng(0).random((len(levels), *shape), np.float32)
    probes: list[np.ndarray] = [noise, np.zeros((1, *shape)), np.ones((1, *shape))]
    if sample is not None and len(sample):
        spread = np.linspace(0, len(sample) - 1, min(_SAMPLE, len(sample))).astype(int)
        probes.insert(0, np.asarray(sample)[spread])
    return np.concatenate(probes, dtype=np.float32)


def is_random(predict: Callable[[np.ndarray], np.ndarray], images: np.ndarray) -> bool:
    """Whether calls on the same images differ, by more than the order of a sum explains."""
    first = np.array(predict(images))
    tolerance = 1e-5 * abs(first[np.isfinite(first)]).max(initial=0)
    return not all(
        np.allclose(predict(images), first, rtol=1e-4, atol=tolerance, equal_nan=True)
        for _ in range(_REPEATS - 1)
    )


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]
