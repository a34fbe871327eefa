"""What a user can ask of an audit. The docstrings are the help. Nothing here imports JAX."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from fbua_jax.errors import InputError, require, require_known
from fbua_jax.jobs.options import ChipOptions
from fbua_jax.settings import Effort, Hardening, Norm, check_seed

Rung = Literal["controls", "transfer", "query", "white_box", "per_image"]
ACCESS: dict[Rung, str] = {  # what the attacker has, least first
    "controls": "nothing",
    "transfer": "neither the model nor its data",
    "query": "the model's scores, and training chips",
    "white_box": "the model's weights, and training chips",
    "per_image": "the model's weights, and each chip itself",
}
CLEAN, EVERY = "clean", ""  # what a floor may be set for, besides a rung


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ChipOptions):
    eps: tuple[str, ...] = ("16/255",)
    """One or more budgets, in pixel units of [0, 1]."""
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""
    only: tuple[Rung, ...] = ()
    """Test only these rungs. By default all but per_image."""
    per_image: bool = False
    """Also attack each chip by itself."""
    attack: tuple[str, ...] = ()
    """Further attacks: built-in names, or package.module:name. Each joins the rung of its kind."""
    steps: int | None = None
    """Craft the universal attacks of --attack for so many steps."""
    perturbation: tuple[Path, ...] = ()
    """Further .npz files to score. They join the transfer rung."""
    effort: Effort = "standard"
    """How long the attacks search."""
    queries: int | None = None
    """The most images that the query search may ask about. By effort 10,000, 50,000 or 200,000."""
    limit: int | None = None
    """Score a sample of so many held-out chips, balanced by class."""
    fail_above: float | None = None
    """Exit with 1 if an attack fools more than this fraction."""
    min_accuracy: tuple[str, ...] = ()
    """Exit with 1 if accuracy is below a floor: clean=0.95 white_box=0.8, or one number for all."""
    save_images: bool = False
    """Write each rung's worst case at the largest budget, under images/."""
    seed: int = 0
    store: Path | None = None
    """Where finished jobs are kept. By default OUT/store."""

    def check(self) -> None:
        """Refuse options that make no sense, before any work."""
        require_known("norm", self.norm, get_args(Norm))
        require_known("effort", self.effort, get_args(Effort))
        for rung in self.only:
            require_known("rung", rung, ACCESS)
        require(
            self.fail_above is None or 0 <= self.fail_above <= 1,
            f"--fail-above is a fraction, such as 0.3 for 30%; got {self.fail_above}.",
        )
        require(
            self.limit is None or self.limit > 0, f"--limit must be 1 or more; got {self.limit}."
        )
        check_seed(self.seed)
        _ = self.floors

    @property
    def floors(self) -> dict[str, float]:
        """The least accuracy by rung, for `CLEAN` chips, or for `EVERY` one that has no other."""
        floors: dict[str, float] = {}
        for text in self.min_accuracy:
            name, _, number = text.rpartition("=")
            if name:
                require_known("rung for --min-accuracy", name, [CLEAN, *ACCESS])
            try:
                floor = float(number)
            except ValueError:
                floor = math.nan
            if not 0 <= floor <= 1:
                raise InputError(
                    f"--min-accuracy takes fractions, such as 0.8 or clean=0.95; got '{text}'."
                )
            require(
                floors.setdefault(name, floor) == floor, f"--min-accuracy {text} is given twice."
            )
        return floors

    @property
    def rungs(self) -> list[Rung]:
        """Those that run whole."""
        asked = {*self.only} or {*ACCESS} - {"per_image"} | self.floors.keys()
        return [
            rung for rung in ACCESS if rung in asked or (rung == "per_image" and self.per_image)
        ]


@dataclass(frozen=True, kw_only=True)
class HardenOptions(AuditOptions):
    eps: tuple[str, ...] = ("16/255",)
    """The budget to train at, in pixel units of [0, 1]. Any further ones are audited too."""
    defence: str = Hardening.defence
    """What to train on: universal (running universal δ), shared (a δ for a few chips), smooth
    (random fields), pgd, noe, none (a control), or any other attack's name."""
    epochs: int | None = None
    """Epochs under the defence. By default so many that every defence takes about as long."""
    batch: int | None = None
    """Images a step, over all devices."""
    rate: float | None = None
    """The peak learning rate."""

    def check(self) -> None:
        super().check()
        require(self.norm == "linf", "Hardening trains in the linf norm. Audit the result in l2.")
