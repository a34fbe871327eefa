"""What a user can ask of each command. The docstrings are the help. Nothing here imports JAX."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, Suppress, arg

from fbua_jax.auditing.options import AuditOptions, HardenOptions
from fbua_jax.errors import require
from fbua_jax.jobs.options import Care, ChipOptions, SceneOptions
from fbua_jax.presets import PresetName
from fbua_jax.settings import Condition, Filter, Norm, Unlabelled
from fbua_jax.studies.options import ShipOptions, TransferOptions

Sides = Annotated[tuple[int, ...] | None, arg(metavar="H [W]")]


@dataclass(frozen=True)
class Hosts:
    """For one run on several hosts, which share a file system. Start it on each of them."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: int = 1
    """How many processes take part."""
    process: int = 0
    """Which one this is, from 0."""

    def __post_init__(self) -> None:
        require(
            0 <= self.process < self.processes and bool(self.coordinator) == (self.processes > 1),
            "Several hosts need --coordinator HOST:PORT, --processes N above 1, and --process 0 "
            "to N-1.",
        )


@dataclass(frozen=True, kw_only=True)
class OnHosts:
    hosts: Annotated[Hosts, arg(name="")] = field(default_factory=Hosts)


@dataclass(frozen=True, kw_only=True)
class Transfer(OnHosts, TransferOptions):
    """Craft universal perturbations on simulated chips, and score them on victims."""


@dataclass(frozen=True, kw_only=True)
class Ships(OnHosts, ShipOptions):
    """Attack a ship detector with NOE and its rivals, and train it against them."""


@dataclass(frozen=True, kw_only=True)
class Train(OnHosts, Care, ChipOptions, SceneOptions):
    """Train a classifier or a detector. Run it again to resume."""

    data: str
    """A folder of chips or of labelled scenes, an .npz file, sim, sim:N, tfds:NAME, or
    package.module:name."""
    model: str | None = None
    """For chips: alexnet, vgg11, resnet50, densenet121, mobilenet_v2, aconvnet, shufflenet_v2 or
    squeezenet. For scenes: resnet_fpn (the default) or yolov3. Or package.module:name."""
    out: Path
    """The folder that becomes the model."""
    preset: PresetName = "cpu"
    """Whose recipe and input size to use."""
    epochs: int | None = None
    """Train for so many epochs, in place of the preset's."""
    batch: int | None = None
    """Images a step, over all devices."""
    rate: float | None = None
    """The peak learning rate."""
    seed: int = 0
    weights: Suppress[Path | None] = None
    allow: Suppress[tuple[str, ...]] = ()


@dataclass(frozen=True, kw_only=True)
class Craft(OnHosts, ChipOptions):
    """Craft one universal perturbation."""

    out: Path
    """The .npz file to write."""
    model: tuple[str, ...] = ()
    """Models as `fbua audit` takes them. By default AConvNets are trained: one on the data, or on
    three simulated worlds."""
    data: str = "sim"
    """A folder of chips, an .npz file, sim, sim:N, tfds:NAME, or package.module:name.
    Its training split is used."""
    attack: str | None = None
    """smooth_uap (the default), deepfool_uap, df_uap, cosine_uap, fff, gd_uap, gd_uap_range,
    gd_uap_data, query, white_box, or package.module:name."""
    eps: str = "16/255"
    """The budget, in pixel units of [0, 1]."""
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""
    steps: int | None = None
    """Craft for so many steps, in place of the attack's own number."""
    target: str | None = None
    """Send chips to this class."""
    move: tuple[str, ...] = ()
    """Fool only these classes, and keep the others right."""
    seed: int = 0
    store: Path | None = None
    """Where finished jobs are kept. By default the user's cache folder."""


@dataclass(frozen=True, kw_only=True)
class Audit(AuditOptions):
    """Find how easily your classifiers or detectors are fooled, and what access that takes."""

    model: tuple[str, ...]
    """One or more: the folder of a saved model, an ONNX file, or package.module:name for a function
    that returns a PyTorch module, or that gives the scores or boxes of NumPy images."""
    data: str
    """A folder of chips or of labelled scenes, an .npz file, sim, sim:N, tfds:NAME, or
    package.module:name."""
    out: Path
    """The folder for report.html, results.csv, summary.json and the perturbations found."""


@dataclass(frozen=True, kw_only=True)
class Harden(HardenOptions):
    """Train a model to withstand perturbations, and audit it before and after. For a detector from
    elsewhere, write an attacked training set."""

    model: str
    """A classifier's architecture to train first, the folder of a saved model, an ONNX file, or
    package.module:build for a function that returns a PyTorch module."""
    data: str
    """A folder of chips or of labelled scenes, an .npz file, sim, sim:N, tfds:NAME, or
    package.module:name."""
    out: Path
    """The folder for the hardened model, report.html, results.csv and summary.json."""


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a saved classifier or detector as an ONNX file."""

    model: Path
    """The folder of a saved model."""
    out: Path
    """The .onnx file to write."""
    allow: tuple[str, ...] = ()
    """Plug-in architectures, package.module:name, that the model may load."""


@dataclass(frozen=True)
class Simulate:
    """Write simulated chips as train/ and test/ class folders, with a contact sheet."""

    out: Path
    """The folder to write."""
    seed: int = 0
    """Which world: its vehicles, terrain and brightness."""


@dataclass(frozen=True)
class Prepare:
    """Build a TFDS data set, for use as tfds:NAME. TFDS_DATA_DIR sets where it goes."""

    name: Positional[Literal["mstar", "ssdd", "simulated_sar"]]
    data: Path | None = None
    """Your copy of MSTAR or SSDD."""


@dataclass(frozen=True)
class Data:
    """Show what a folder of images holds: counts, brightness, files left out and duplicates."""

    path: Positional[str]
    """Class folders, a release of MSTAR, an .npz file, labelled scenes, or tfds:NAME."""
    json: bool = False
    """Print JSON instead of a table."""
    crop: Sides = None
    """Keep the centre of each chip: a side, or a height and a width. By default 88."""
    resize: Sides = None
    """Instead, resample each whole chip to this size."""
    pad: Sides = None
    """Instead, centre each chip on black of this size."""
    filter: Filter = "bilinear"
    """Pillow's filter, for --resize."""
    channels: int | None = None
    """1 for grey or luminance, 3 for colour. By default as many as the files hold."""
    scale: float | None = None
    """Raw magnitude that maps to white. By default 65535 for 16-bit files, 1 for floats, and a
    level set chip by chip for raw MSTAR files."""
    classes: tuple[str, ...] = ()
    """Classes to read, in order. By default all of them, sorted by name."""
    condition: Condition = "standard"
    """Which chips of MSTAR's releases are the test split."""
    unlabelled: Unlabelled | None = None
    """Whether a scene with no label file is empty sea, or is skipped. By default it is empty, but
    if most scenes of a folder have none, you must choose."""
    sheet: Path | None = None
    """Write a contact sheet of the first split to this .png file."""
