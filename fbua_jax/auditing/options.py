"""What a user can ask of an audit. The docstrings are the help. Nothing here imports JAX."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

from fbua_jax.errors import InputError, require, require_known
from fbua_jax.jobs.options import AnyOptions
from fbua_jax.presets import DETECTOR_HARDENING
from fbua_jax.settings import (
    CELL,
    SIGMA,
    Effort,
    Hardening,
    Norm,
    check_seed,
    check_sigma,
    show_eps,
)

Rung = Literal["natural", "controls", "transfer", "query", "white_box", "per_image", "certified"]
ACCESS: dict[Rung, str] = {  # what the attacker has, least first
    "natural": "no attacker",
    "controls": "nothing",
    "transfer": "neither the model nor its data",
    "query": "the model's scores, and training chips",
    "white_box": "the model's weights, and training chips",
    "per_image": "the model's weights, and each chip itself",
    "certified": "anything, against the smoothed model",
}
SCENE_ACCESS: dict[Rung, str] = {  # the rungs of a detector's audit
    "natural": "no attacker",
    "controls": "nothing",
    "transfer": "a perturbation's file",
    "query": "the model's boxes, and each scene itself",
    "white_box": "the model's weights, and training scenes",
    "per_image": "the model's weights, and each scene itself",
}
UNIVERSAL: tuple[Rung, ...] = "controls", "transfer", "query", "white_box"
ATTACKED: tuple[Rung, ...] = *UNIVERSAL, "per_image"
CLEAN, EVERY = "clean", ""  # what a floor may be set for, besides a rung


@dataclass(frozen=True, kw_only=True)
class AuditOptions(AnyOptions):
    eps: tuple[str, ...] = ("16/255",)
    """One or more budgets, in pixel units of [0, 1]."""
    norm: Norm = "linf"
    """The budget bounds the largest change (linf) or the root mean square (l2)."""
    only: tuple[Literal[Rung, "clean"], ...] = ()
    """Test only these rungs, on every image; or with clean, none. By default all but certified,
    and the slow ones on a sample."""
    per_image: bool = False
    """Run the per-image attacks on every image, in place of a sample."""
    attack: tuple[str, ...] = ()
    """Further attacks: built-in names, or package.module:name. Each joins the rung of its kind."""
    steps: int | None = None
    """Craft the universal attacks of --attack for so many steps."""
    perturbation: tuple[Path, ...] = ()
    """Further .npz files to score. They join the transfer rung."""
    effort: Effort = "standard"
    """How long the attacks search, and how large the samples are."""
    queries: int | None = None
    """The most images that the query search may ask about. By effort 10,000, 50,000 or 200,000."""
    sigma: float = SIGMA
    """The deviation of randomised smoothing's noise, in pixel units of [0, 1]."""
    draws: int = 1000
    """Noisy copies of each chip that a certificate counts. More allow a larger radius."""
    limit: int | None = None
    """Score a sample of so many held-out images; chips are balanced by class."""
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
            require_known("rung", rung, [*ACCESS, CLEAN])
        require(
            self.fail_above is None or 0 <= self.fail_above <= 1,
            f"--fail-above is a fraction, such as 0.3 for 30%; got {self.fail_above}.",
        )
        require(
            self.limit is None or self.limit > 0, f"--limit must be 1 or more; got {self.limit}."
        )
        require(10 <= self.draws <= 10**6, f"--draws must be 10 to 1,000,000; got {self.draws}.")
        require(
            self.tile in (None, 0) or (self.tile or 0) >= 2 * CELL,
            f"--tile must be {2 * CELL} px or more, or 0 for none; got {self.tile}.",
        )
        require(
            self.threshold is None or 0 < self.threshold < 1,
            f"--threshold is a score between 0 and 1; got {self.threshold}.",
        )
        check_sigma(self.sigma)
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
    def usual(self) -> set[str]:
        """The rungs that run with no `--only`."""
        return {"natural", *ATTACKED}

    @property
    def by_name(self) -> set[str]:
        """The rungs that were asked for, and so run on every chip."""
        return {*(self.only or self.floors), *["per_image"] * self.per_image}

    @property
    def rungs(self) -> list[Rung]:
        """Those that run with all their attacks."""
        return [rung for rung in ACCESS if rung in self.by_name.union(self.only or self.usual)]


@dataclass(frozen=True, kw_only=True)
class HardenOptions(AuditOptions):
    eps: tuple[str, ...] = ()
    """The budget to train at, in pixel units of [0, 1]. Any further ones are audited too. By
    default 16/255, and for a detector 8/255."""
    defence: str | None = None
    """What to train against: universal (one δ for all chips, the default), per_image (a change for
    each chip), corruptions, or smoothing (for a certificate). Or shared, smooth, pgd, noe, none (a
    control), or any other attack's name. For a detector the default is pgd."""
    leave_out: tuple[str, ...] = ()
    """Kinds that --defence corruptions does not train on, to see how it does on those."""
    epochs: int | None = None
    """Epochs under the defence. By default they depend on the defence and the architecture."""
    batch: int | None = None
    """Images a step, over all devices."""
    rate: float | None = None
    """The peak learning rate."""

    @property
    def usual(self) -> set[str]:
        return super().usual.union(["certified"] * (self.defence == "smoothing"))

    def for_a(self, detector: bool) -> Self:
        """With the defaults of that kind of model."""
        if detector:
            return replace(self, eps=self.eps or (show_eps(DETECTOR_HARDENING.eps),))
        require(
            self.norm == "linf" or self.defence in ("corruptions", "smoothing"),
            "This defence trains in the linf norm. Audit the result in l2.",
        )
        eps = self.eps or (show_eps(Hardening.eps),)
        return replace(self, eps=eps, defence=self.defence or Hardening.defence)

    def check(self) -> None:
        super().check()
        require(
            not self.leave_out or self.defence == "corruptions",
            "--leave-out is for --defence corruptions.",
        )
