"""What a user can ask of each command. The docstrings are the help. Nothing here imports JAX."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import FlagCreatePairsOff, arg

from fbua_jax.errors import require
from fbua_jax.presets import PresetName
from fbua_jax.settings import Condition, DefenceName, Hardening, Norm, Preprocessing

StudyName = Literal[
    "models", "transfer", "gallery", "budgets", "interference", "classes", "features", "targeted"
]
ShipStudyName = Literal["attacks", "budgets", "defence", "generalisation"]
Rung = Literal["controls", "transfer", "query", "white_box", "per_image"]
Flag = FlagCreatePairsOff[bool]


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
class Shared:
    classes: tuple[str, ...] = ()
    """Classes to read, in order. By default all of them, sorted by name."""
    hosts: Annotated[Hosts, arg(name="")] = field(default_factory=Hosts)


@dataclass(frozen=True, kw_only=True)
class Learning(Shared):
    preprocessing: Annotated[Preprocessing, arg(name="")] = field(default_factory=Preprocessing)
    epochs: int | None = None
    """Train for so many epochs, in place of the preset's."""
    validation: Flag = False
    """Score on validation images and leave the test split alone, to choose settings fairly."""


@dataclass(frozen=True, kw_only=True)
class Conditioned:
    condition: Condition = "standard"
    """Which chips of MSTAR's releases are the test split: those at 15°, at 30° or 45°, or of other
    serial numbers."""


@dataclass(frozen=True, kw_only=True)
class Classifying(Learning, Conditioned):
    brightness: Flag = False
    """Train classifiers with brightness augmentation (in a study, the victims)."""


@dataclass(frozen=True, kw_only=True)
class Detecting(Learning):
    size: int | None = None
    """For a detector: rescale scenes so that their longer side is this. A multiple of 32."""
    width: float | None = None
    """For YOLOv3: its layers' width, as a share of the published one."""


@dataclass(frozen=True, kw_only=True)
class Attacking(Shared):
    steps: int | None = None
    """Craft for so many steps, in place of the attack's own number."""
    allow: tuple[str, ...] = ()
    """Plug-in architectures, package.module:name, that saved models may load."""


@dataclass(frozen=True, kw_only=True)
class Budgeted(Attacking):
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""


@dataclass(frozen=True, kw_only=True)
class Studying(Learning, Attacking):
    preset: PresetName = "quick"
    """quick takes minutes, cpu hours, and paper needs GPUs."""
    attack: tuple[str, ...] = ()
    """Built-in names replace the preset's attacks; package.module:name joins them."""
    perturbation: tuple[Path, ...] = ()
    """Further .npz files to score."""
    substitute_data: str = "sim"
    """The substitutes' data: a folder, sim, sim:N, tfds:NAME, or package.module:name."""
    substitutes: tuple[str, ...] = ()
    """Architectures, plug-ins or folders of saved models, in place of the preset's."""
    victims: tuple[str, ...] = ()
    """The same, for the victims."""
    budgets: tuple[str, ...] = ()
    """Budgets of the sweeps, in place of the preset's."""
    seeds: tuple[int, ...] = ()
    """A list of seeds, such as 0 1 2 3 4, in place of the preset's."""
    store: Path | None = None
    """Where finished jobs are kept. By default OUT/store."""
    dry_run: Flag = False
    """List the jobs, which are done, and the estimated time."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Classifying, Detecting):
    data: str
    """A folder of chips or of labelled scenes, sim, sim:N, tfds:NAME, or package.module:name."""
    model: str
    """alexnet, vgg11, resnet50, densenet121, mobilenet_v2, aconvnet, shufflenet_v2, squeezenet,
    yolov3, or package.module:name."""
    out: Path
    """The folder that becomes the model."""
    preset: PresetName = "cpu"
    """Whose recipe and input size to use."""
    seed: int = 0
    batch: int | None = None
    """Images a step, over all devices."""
    rate: float | None = None
    """The peak learning rate."""


@dataclass(frozen=True, kw_only=True)
class CraftOptions(Budgeted):
    out: Path
    """The .npz file to write."""
    model: tuple[str, ...] = ()
    """Folders of saved models. By default AConvNets are trained: one on the data, or on three
    simulated worlds."""
    data: str = "sim"
    """A folder of chips, sim, sim:N, tfds:NAME, or package.module:name.
    Its training split is used."""
    attack: str | None = None
    """smooth_uap (the default), deepfool_uap, df_uap, cosine_uap, fff, gd_uap, gd_uap_range,
    gd_uap_data, or package.module:name."""
    eps: str = "16/255"
    """The budget, in pixel units of [0, 1]."""
    seed: int = 0
    target: str | None = None
    """Send chips to this class."""
    move: tuple[str, ...] = ()
    """Fool only these classes, and keep the others right."""
    crop: int | None = None
    """Side of the centre crop. By default the model's, or 88."""
    scale: float | None = None
    """Raw magnitude that maps to white. By default the model's."""
    store: Path | None = None
    """Where finished jobs are kept. By default the user's cache folder."""


@dataclass(frozen=True, kw_only=True)
class TransferOptions(Studying, Classifying, Budgeted):
    mstar: str | None = None
    """The victims' chips. Without them, victims are trained on a second simulated world."""
    out: Path = Path("runs/transfer")
    """The folder for report.html, results.csv, figures, tables and perturbations."""
    study: tuple[StudyName, ...] = ()
    """Run only these studies."""
    eps: tuple[str, ...] = ("16/255",)
    """Budgets of the transfer table, in pixel units of [0, 1]. The other studies use the first."""
    subset: Path | None = None
    """A file of chip ids, one a line, to score in place of those that all victims get right."""


@dataclass(frozen=True, kw_only=True)
class ShipOptions(Studying, Detecting):
    ssdd: str | None = None
    """Scenes with YOLO, Pascal VOC or COCO labels. Without them, simulated ones are used."""
    out: Path = Path("runs/ships")
    """The folder for report.html, results.csv, figures, tables and perturbations."""
    study: tuple[ShipStudyName, ...] = ()
    """Run only these studies."""
    eps: tuple[str, ...] = ("8/255",)
    """Root-mean-square budgets of the attack table. The other studies use the first."""
    folds: int | None = None
    """How many 40/20/40 splits the generalisation study uses, 1 to 5."""
    rounds: int | None = None
    """NOE's rounds, J."""
    candidates: int | None = None
    """NOE's candidates a round, K."""


@dataclass(frozen=True, kw_only=True)
class Auditing(Conditioned):
    model: str
    """The folder of a saved classifier, an ONNX file, or package.module:build for a function that
    returns a PyTorch module."""
    data: str
    """A folder of chips, sim, sim:N, tfds:NAME, or package.module:name."""
    out: Path
    """The folder for report.html, results.csv and the perturbations found."""
    eps: str = "16/255"
    """The budget, in pixel units of [0, 1]."""
    only: tuple[Rung, ...] = ()
    """Test only these rungs. By default all but per_image."""
    per_image: Flag = False
    """Also attack each chip by itself."""
    perturbation: tuple[Path, ...] = ()
    """Further .npz files to score."""
    queries: int = 200_000
    """The most images that the query search may ask about."""
    fail_above: float | None = None
    """Exit with 1 if a universal perturbation fools more than this fraction."""
    seed: int = 0
    classes: tuple[str, ...] = ()
    """Classes to read; for ONNX or PyTorch, in the order of the scores. By default by name."""
    crop: int | None = None
    """Side of the centre crop. By default the model's, or 88."""
    scale: float | None = None
    """Raw magnitude that maps to white. By default the model's."""
    mean: tuple[float, ...] = ()
    """For ONNX or PyTorch: subtracted from pixels in [0, 1]. One value, or one a channel."""
    std: tuple[float, ...] = ()
    """For ONNX or PyTorch: then divides them. If the model takes 0 to 255, pass 0.00392157."""
    weights: Path | None = None
    """For PyTorch: a state dict to load into the module, as .safetensors or from torch.save."""
    size: int | None = None
    """For PyTorch: enlarge the crop to this side, after the perturbation is added."""
    validation: Flag = False
    """Score on validation chips and leave the test split alone."""
    allow: tuple[str, ...] = ()
    """Plug-in architectures, package.module:name, that a saved model may load."""
    store: Path | None = None
    """Where finished jobs are kept. By default OUT/store."""


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Auditing):
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""


@dataclass(frozen=True, kw_only=True)
class HardenOptions(Auditing):
    model: str
    """An architecture to train first, the folder of a saved classifier, or package.module:build
    for a function that returns a PyTorch module."""
    out: Path
    """The folder that becomes the hardened model, with report.html and results.csv."""
    defence: DefenceName = Hardening.defence
    """What to train on: running universal δ, a δ shared by a few chips, random smooth fields, PGD,
    NOE, or as a control the clean chips."""
    epochs: int | None = None
    """Epochs under the defence. By default so many that every defence takes about as long."""
    batch: int | None = None
    """Images a step, over all devices."""
    rate: float | None = None
    """The peak learning rate."""
