"""How data is read and models are opened. The docstrings are the help. Nothing here imports JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fbua_jax.settings import Condition, Filter, Precision, Size, Unlabelled, as_size, given


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    classes: tuple[str, ...] = ()
    """Classes to read; for ONNX or PyTorch, in the order of the scores. By default all of them,
    sorted by name."""
    scale: float | None = None
    """Raw magnitude that maps to white, for 16-bit, float and raw MSTAR files."""
    mean: tuple[float, ...] = ()
    """Subtracted from pixels in [0, 1], after any perturbation. For ONNX or PyTorch, one value or
    one for each channel."""
    std: tuple[float, ...] = ()
    """Then divides them. If a model takes 0 to 255, pass 0.00392157."""
    size: tuple[int, ...] = ()
    """H [W]: enlarge chips to this after the perturbation is added. For a detector, rescale scenes
    so that their longer side is this multiple of 32."""
    weights: Path | None = None
    """For PyTorch: a state dict to load into the module, as .safetensors or from torch.save."""
    validation: bool = False
    """Score on validation images and leave the test split alone, to choose settings fairly."""
    allow: tuple[str, ...] = ()
    """Plug-in architectures, package.module:name, that saved models may load."""
    precision: Precision | None = None
    """Of training and of gradient attacks; figures are always scored in float32. By default
    bfloat16, but float32 on a CPU that lacks it."""

    @property
    def enlarged(self) -> Size | None:
        return as_size(self.size, "--size") if self.size else None


@dataclass(frozen=True, kw_only=True)
class ChipOptions(InputOptions):
    crop: tuple[int, ...] = ()
    """H [W]: take the centre of each chip. By default as a saved model says, or else 88."""
    resize: tuple[int, ...] = ()
    """H [W]: resample each whole chip to this size, in place of a crop."""
    pad: tuple[int, ...] = ()
    """H [W]: centre each whole chip on black, in place of a crop."""
    filter: Filter | None = None
    """Pillow's filter for --resize. By default bilinear, as in torchvision."""
    channels: int | None = None
    """1 reads colour as luminance. By default the files' bands are kept."""
    condition: Condition = "standard"
    """Which chips of MSTAR's releases are the test split: those at 15°, at 30° or 45°, or of other
    serial numbers."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the user set."""
        sizes = {"crop": self.crop, "resize": self.resize, "pad": self.pad}
        fits = {fit: as_size(size, f"--{fit}") for fit, size in sizes.items() if size}
        return fits | given(scale=self.scale, filter=self.filter, channels=self.channels)


@dataclass(frozen=True, kw_only=True)
class Care:
    """What careful people add to a classifier's training. In a study, it is for the victims."""

    brightness: bool = False
    """Train with a random gain and offset."""
    noise: bool = False
    """Train with Gaussian noise, of a random deviation up to 0.05."""
    standardise: bool = False
    """Have the model bring each chip to mean 0 and deviation 1, after any perturbation."""

    @property
    def is_careful(self) -> bool:
        return self.brightness or self.noise or self.standardise


NO_CARE = Care()


@dataclass(frozen=True, kw_only=True)
class SceneOptions(InputOptions):
    width: float | None = None
    """For a detector trained here: its layers' width, as a share of the published one."""
    backbone: str | None = None
    """What resnet_fpn starts from: a ResNet18 as a .safetensors file or its folder, or none for
    random weights. By default timm/resnet18.a1_in1k, downloaded once from Hugging Face."""
    unlabelled: Unlabelled | None = None
    """Where most scenes have no label file: whether those are empty sea, or are to be skipped."""


@dataclass(frozen=True, kw_only=True)
class AnyOptions(ChipOptions):
    """For a command that takes classifiers and detectors alike."""

    unlabelled: Unlabelled | None = None
    """Where most scenes have no label file: whether those are empty sea, or are to be skipped."""
    tile: int | None = None
    """For a detector: search any longer scene in overlapping tiles of this side; 0 for none. By
    default a scene over 1024 px and twice the detector's size is tiled at that size."""
    threshold: float | None = None
    """For a detector: the score from which a box is a find or a false alarm. By default 0.4."""
