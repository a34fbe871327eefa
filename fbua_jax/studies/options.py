"""What a user can ask of the two studies. The docstrings are the help. Nothing here imports JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fbua_jax.jobs.options import Care, ChipOptions, InputOptions, SceneOptions
from fbua_jax.presets import PresetName
from fbua_jax.settings import Norm

StudyName = Literal[
    "models", "transfer", "gallery", "budgets", "interference", "classes", "features", "targeted"
]
ShipStudyName = Literal["attacks", "budgets", "defence", "generalisation"]


@dataclass(frozen=True, kw_only=True)
class StudyOptions(InputOptions):
    preset: PresetName = "quick"
    """quick takes minutes and cpu hours; gpu is for one GPU, and paper for several."""
    attack: tuple[str, ...] = ()
    """Built-in names replace the preset's attacks; package.module:name joins them."""
    perturbation: tuple[Path, ...] = ()
    """Further .npz files to score."""
    substitute_data: str = "sim"
    """The substitutes' data: a folder, sim, sim:N, tfds:NAME, or package.module:name."""
    substitutes: tuple[str, ...] = ()
    """Architectures to train, or models as `fbua audit` takes them, in place of the preset's."""
    victims: tuple[str, ...] = ()
    """The same, for the victims."""
    budgets: tuple[str, ...] = ()
    """Budgets of the sweeps, in place of the preset's."""
    seeds: tuple[int, ...] = ()
    """A list of seeds, such as 0 1 2 3 4, in place of the preset's."""
    epochs: int | None = None
    """Train for so many epochs, in place of the preset's."""
    steps: int | None = None
    """Craft for so many steps, in place of the attack's own number."""
    store: Path | None = None
    """Where finished jobs are kept. By default OUT/store."""
    dry_run: bool = False
    """List the jobs, which are done, and the estimated time."""


@dataclass(frozen=True, kw_only=True)
class TransferOptions(Care, StudyOptions, ChipOptions):
    mstar: str | None = None
    """The victims' chips. Without them, victims are trained on a second simulated world."""
    out: Path = Path("runs/transfer")
    """The folder for report.html, results.csv, figures, tables and perturbations."""
    study: tuple[StudyName, ...] = ()
    """Run only these studies."""
    eps: tuple[str, ...] = ("16/255",)
    """Budgets of the transfer table, in pixel units of [0, 1]. The other studies use the first."""
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""
    subset: Path | None = None
    """A file of chip ids, one a line, to score in place of those that all victims get right."""


@dataclass(frozen=True, kw_only=True)
class ShipOptions(StudyOptions, SceneOptions):
    ssdd: str | None = None
    """Labelled scenes. Without them, simulated ones are used."""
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
