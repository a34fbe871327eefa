"""Settings, as frozen dataclasses. Nothing here imports JAX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from fbua_jax.errors import InputError, require, require_known

Norm = Literal["linf", "l2"]
Condition = Literal["standard", "depression30", "depression45", "version"]
DefenceName = Literal[
    "universal", "per_image", "corruptions", "smoothing", "shared", "smooth", "pgd", "noe", "none"
]
Unlabelled = Literal["empty", "skip"]
Filter = Literal["bilinear", "bicubic", "lanczos", "nearest", "box"]
Precision = Literal["float32", "bfloat16"]
Effort = Literal["quick", "standard", "thorough"]
type Size = int | tuple[int, int]  # a square's side, or height and width
FITS = "crop", "resize", "pad"
CROP = 88  # the paper's
MAX_CHANNELS = 16
MAX_SIZE = 1024
MAX_SEED = 2**31 - 1
SIGMA = 0.25  # of randomised smoothing's noise, in pixel units
CELL = 32  # pixels in a detector's coarsest cell
DETECTIONS = 100  # kept of an image, as COCO counts them; crowded scenes get more


def sides(size: Size) -> tuple[int, int]:
    """Height and width."""
    return size if isinstance(size, tuple) else (size, size)


def as_size(value: int | Sequence[int], option: str) -> Size:
    """Check one or two sides, and write a square as its one side."""
    values = [int(side) for side in value] if isinstance(value, Sequence) else [int(value)]
    require(
        len(values) in (1, 2) and all(0 < side <= MAX_SIZE for side in values),
        f"{option} takes a side, or a height and a width, of 1 to {MAX_SIZE}; "
        f"got {' '.join(map(str, values))}.",
    )
    return values[0] if values[0] == values[-1] else (values[0], values[1])


def show_size(size: Size) -> str:
    return " × ".join(map(str, sides(size))) if isinstance(size, tuple) else str(size)


@dataclass(frozen=True)
class Preprocessing:
    """How a chip becomes a model's input. It is saved with models and perturbations.

    One of `crop`, `resize` and `pad` brings a chip to the size at which perturbations are added.
    With none, it is cropped to 88 px.
    """

    crop: Size | None = None
    scale: float | None = None  # the raw magnitude that maps to white
    mean: float = 0.0  # subtracted inside the model, after any perturbation
    std: float = 1.0
    resize: Size | None = None
    pad: Size | None = None
    filter: Filter = "bilinear"  # of `resize`
    channels: int = 1

    @property
    def fit(self) -> str:
        """`crop`, `resize` or `pad`."""
        return next(fit for fit in FITS if getattr(self, fit) is not None)

    @property
    def size(self) -> Size:
        return getattr(self, self.fit)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels of an image, and so of a perturbation."""
        return *sides(self.size), self.channels

    def saved(self) -> dict[str, Any]:
        """The fields as files hold them, without the defaults of those that format 1 lacks."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in ("crop", "scale", "mean", "std")
            or getattr(self, field.name) != field.default
        }

    def __post_init__(self) -> None:
        asked = given(crop=self.crop, resize=self.resize, pad=self.pad) or {"crop": CROP}
        require(len(asked) == 1, "Pass only one of --crop, --resize and --pad.")
        for fit, size in asked.items():
            object.__setattr__(self, fit, as_size(size, f"--{fit}"))
        require_known("filter", self.filter, get_args(Filter))
        require(
            0 < self.channels <= MAX_CHANNELS,
            f"Images may have 1 to {MAX_CHANNELS} channels; got {self.channels}.",
        )
        require(
            0 <= self.mean <= 1,
            f"--mean must be in [0, 1], the pixel range; got {self.mean}.",
        )
        require(
            0 < self.std <= 1,
            f"--std must be above 0 and at most 1, the pixel range; got {self.std}.",
        )


@dataclass(frozen=True)
class Recipe:
    """How a model is trained."""

    epochs: int = 30
    batch: int = 32
    optimizer: Literal["adamw", "sgd"] = "adamw"  # one cycle, or momentum and two steps down
    rate: float = 2e-3
    decay: float = 0.05
    smoothing: float = 0.1  # of the labels
    shift: int = 4  # random crops move this many pixels either way
    brightness: bool = False  # augment with a random gain and offset
    noise: bool = False  # augment chips with Gaussian noise of a random strength
    precision: Precision = "float32"  # of the layers; weights and their updates stay float32

    def __post_init__(self) -> None:
        check_precision(self.precision)
        require(self.epochs > 0, f"--epochs must be 1 or more; got {self.epochs}.")
        require(self.batch > 1, f"--batch must be 2 or more; got {self.batch}.")
        require(0 < self.rate < math.inf, f"--rate must be above 0; got {self.rate}.")


@dataclass(frozen=True)
class SceneRecipe(Recipe):
    """How a detector is trained. An epoch draws as many windows as there are scenes."""

    batch: int = 4
    brightness: bool = True
    zoom: float = 1.4  # windows are rescaled by up to this factor either way
    window: int | None = None  # the most pixels a side; by default the shape of most scenes


@dataclass(frozen=True)
class Hardening:
    """What a model is trained to withstand."""

    defence: str = "universal"  # a `DefenceName`, or any name if `train` gets an attack
    eps: float = 16 / 255
    sigma: float = SIGMA  # of the noise of `smoothing`
    left_out: tuple[str, ...] = ()  # the kinds that `corruptions` does not train on

    def __post_init__(self) -> None:
        check_eps(self.eps)
        check_sigma(self.sigma)


@dataclass(frozen=True)
class Crafting:
    """How long a universal attack runs."""

    epochs: int = 5
    batch: int = 32
    steps: int | None = None  # overrides `epochs`, and an attack's own number
    chips: int | None = None  # use only so many, drawn at random

    def __post_init__(self) -> None:
        require(
            self.steps is None or self.steps > 0, f"--steps must be 1 or more; got {self.steps}."
        )


def check_eps(eps: float, option: str = "--eps") -> float:
    if 0 <= eps <= 1:
        return eps
    message = f"{option} must be in [0, 1], the pixel range; got {eps:g}."
    if 1 < eps <= 255:
        message += f" For {eps:g} grey levels, pass {option} {eps:g}/255."
    raise InputError(message)


def check_precision(precision: Precision) -> Precision:
    require_known("precision", precision, get_args(Precision))
    return precision


def check_sigma(sigma: float) -> None:
    require(0 < sigma <= 4, f"--sigma must be above 0 and at most 4, in pixel units; got {sigma}.")


def parse_eps(text: str, option: str = "--eps") -> float:
    """Read a budget written as `16/255` or `0.0627`."""
    try:
        top, slash, bottom = text.partition("/")
        eps = float(top) / (float(bottom) if slash else 1)
    except ValueError, ZeroDivisionError:
        raise InputError(f"{option} must be a number like 16/255 or 0.06; got '{text}'.") from None
    require(
        slash or eps != 1,
        f"{option} 1 is ambiguous: pass 1/255 for one grey level, or 255/255 for the whole range.",
    )
    return check_eps(eps, option)


def show_eps(eps: float) -> str:
    """Budgets that show alike, such as 0.0627 and 16/255, count as the same budget."""
    return f"{eps * 255:.3g}/255"


def check_scene_size(size: int) -> int:
    require(
        2 * CELL <= size <= MAX_SIZE and size % CELL == 0,
        f"--size must be a multiple of {CELL} from {2 * CELL} to {MAX_SIZE}; got {size}.",
    )
    return size


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in values.items() if value is not None}


def check_seed(seed: int) -> int:
    require(0 <= seed <= MAX_SEED, f"A seed must be 0 to {MAX_SEED}; got {seed}.")
    return seed
