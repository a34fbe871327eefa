"""Every attack by name, built in or the user's own. All commands look them up here."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import optax

from fbua_jax.attacks.autoattack import apgd_ce, apgd_t, fab_t, square
from fbua_jax.attacks.controls import CONTROLS, OFFSETS, noise
from fbua_jax.attacks.data_free import fff, gd_uap
from fbua_jax.attacks.ddn import ddn
from fbua_jax.attacks.deepfool import deepfool_uap
from fbua_jax.attacks.detection import false_alarm_uap, false_alarms, hide, hide_uap
from fbua_jax.attacks.gradient import bim, fgsm, mi_fgsm, pgd
from fbua_jax.attacks.gradient_uap import cosine_uap, df_uap, discriminative, targeted, universal
from fbua_jax.attacks.noise_enhancement import noe
from fbua_jax.attacks.query import query_search
from fbua_jax.attacks.smooth import smooth_uap
from fbua_jax.attacks.white_box import white_box_search
from fbua_jax.core.plugins import accepts, resolve
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack
from fbua_jax.errors import InputError, require
from fbua_jax.settings import Crafting, Norm

type Kind = Literal[
    "clean", "corruption", "certificate", "control", "file", "universal", "search", "per_image"
]


@dataclass(frozen=True)
class Method:
    """A way of changing images, with its settings.

    `build(threat, **options)` gives an `Attack` if the kind is `universal`, and a per-image attack
    if it is `per_image` or `control`. A `search` is run by `build(model, chips, threat, ...)`.
    """

    name: str
    kind: Kind
    build: Any = None
    options: tuple[tuple[str, Any], ...] = ()
    crafting: Crafting | None = None  # how long a universal attack runs
    passes: float = 3  # forward passes for each image (and step), for estimates of time
    seeded: bool = True  # whether the seed changes its result
    needs: Literal["nothing", "scores", "model", "gradients"] = "gradients"
    detectors: bool = True  # whether it can attack them
    classifiers: bool = True
    plugin: Callable[..., Any] | None = None  # the user's function
    delta: np.ndarray | None = field(default=None, compare=False)  # of a file
    made_on: str = ""  # the substitutes of a file

    @property
    def is_crafted(self) -> bool:
        return self.kind in ("universal", "search")

    @property
    def condition(self) -> str:
        """What tells a corruption's severities apart in results."""
        return f"severity {dict(self.options)['severity']}" if self.kind == "corruption" else ""

    def with_options(self, **options: Any) -> Method:
        return replace(self, options=tuple((dict(self.options) | options).items()))

    def built(self, threat: Threat) -> Any:
        """The attack itself."""
        if self.plugin or "rate" in dict(self.options):
            return self.build(threat, **dict(self.options))
        return _built_once(self.build, threat.norm, self.options)


@cache
def _built_once(build: Callable[..., Any], norm: Norm, options: tuple) -> Any:
    """Built-in attacks get their budget as an array, so all budgets share one compiled program."""
    return build(Threat(norm=norm), **dict(options))


def _df_uap(threat: Threat, rate: float | None = None) -> Attack:
    """`rate` is Adam's, as a share of the budget."""
    return df_uap(threat, None if rate is None else optax.adam(rate * threat.eps))


def _in_norm(attack: Callable[..., Any]) -> Callable[..., Any]:
    return lambda threat, **options: attack(norm=threat.norm, **options)


def _in_own_norm(attack: Callable[..., Any]) -> Callable[..., Any]:
    return lambda threat, **options: attack(**options)


CLEAN = Method("none", "clean", seeded=False, passes=0, needs="nothing")
_CLASSIFIERS: dict[str, Any] = {"detectors": False}
_DETECTORS: dict[str, Any] = {"classifiers": False}
_RATE = (("rate", 0.25),)
ATTACKS = {
    method.name: method
    for method in (
        Method("deepfool_uap", "universal", deepfool_uap, passes=60, **_CLASSIFIERS),
        Method("df_uap", "universal", _df_uap),
        Method("cosine_uap", "universal", cosine_uap, **_CLASSIFIERS),
        Method("fff", "universal", fff, passes=0.3),
        Method("gd_uap", "universal", gd_uap, passes=0.3),
        Method("gd_uap_range", "universal", partial(gd_uap, prior="range"), **_CLASSIFIERS),
        Method("gd_uap_data", "universal", partial(gd_uap, prior="data")),
        Method("smooth_uap", "universal", smooth_uap, **_CLASSIFIERS),
        Method("hide_uap", "universal", hide_uap, _RATE, **_DETECTORS),
        Method("false_alarm_uap", "universal", false_alarm_uap, _RATE, **_DETECTORS),
        Method("query", "search", query_search, needs="scores", **_CLASSIFIERS),
        Method("white_box", "search", white_box_search, **_CLASSIFIERS),
        Method("fgsm", "per_image", _in_norm(fgsm), seeded=False),
        Method("bim", "per_image", _in_norm(bim), passes=30, seeded=False),
        Method("pgd", "per_image", _in_norm(pgd), passes=30),
        Method("mi_fgsm", "per_image", _in_norm(mi_fgsm), passes=30, seeded=False),
        Method("ddn", "per_image", _in_own_norm(ddn), passes=300, seeded=False, **_CLASSIFIERS),
        Method("hide", "per_image", _in_norm(hide), passes=30, seeded=False, **_DETECTORS),
        Method(
            "false_alarms",
            "per_image",
            _in_norm(false_alarms),
            passes=30,
            seeded=False,
            **_DETECTORS,
        ),
        Method("apgd_ce", "per_image", _in_norm(apgd_ce), passes=250, **_CLASSIFIERS),
        Method("apgd_t", "per_image", _in_norm(apgd_t), passes=2250, **_CLASSIFIERS),
        Method("fab_t", "per_image", _in_norm(fab_t), passes=2500, seeded=False, **_CLASSIFIERS),
        Method("square", "per_image", _in_norm(square), passes=5000, needs="model", **_CLASSIFIERS),
        Method(
            "noe",
            "per_image",
            _in_own_norm(partial(noe, whole_budget=True)),
            passes=48,
            needs="model",
        ),
        *[
            Method(
                name,
                "control",
                _in_own_norm(partial(noise, name)),
                passes=0,
                seeded=name not in OFFSETS,
                needs="nothing",
            )
            for name in CONTROLS
        ],
    )
}


def find(attack: str | Callable[..., Any]) -> Method:
    """Look up a built-in name, or take a user's function, itself or as `package.module:name`.

    Its signature says what a function is: `(threat) -> Attack`, an objective
    `(model, delta, batch) -> losses`, or a per-image attack `(key, model, batch, eps) -> images`.
    """
    name = attack if isinstance(attack, str) else getattr(attack, "__name__", "attack")
    found = resolve("attack", attack, ATTACKS) if isinstance(attack, str) else attack
    if isinstance(found, Method):
        return found
    if accepts(found, 1) and isinstance(found(Threat()), Attack):
        return Method(name, "universal", found, plugin=found)
    if accepts(found, 3):
        return Method(name, "universal", partial(universal, found, random_start=True), plugin=found)
    if accepts(found, 4):
        return Method(name, "per_image", lambda threat: found, plugin=found)
    raise InputError(
        f"{name} must be a function `(threat) -> Attack`, `(model, delta, batch) -> losses` or "
        "`(key, model, batch, eps) -> images`."
    )


def named(name: str, threat: Threat) -> Attack:
    """Build the universal attack of that name."""
    method = find(name)
    require(method.kind == "universal", f"{name} is not a universal attack.")
    return method.build(threat, **dict(method.options))


def aimed(target: int | None = None, move: Sequence[int] = ()) -> Method:
    """The universal attack that sends chips to `target`, or fools only the classes in `move`."""
    if move:
        method = Method("discriminative", "universal", discriminative)
        return method.with_options(move=tuple(move), target=target)
    return Method("targeted", "universal", targeted).with_options(target=target)


def corruption(name: str, severity: int) -> Method:
    """A corruption at one severity."""
    method = Method(name, "corruption", passes=0, needs="nothing")
    return method.with_options(severity=severity)


def certificate(sigma: float, draws: int) -> Method:
    """Randomised smoothing, with so many draws of noise for each image."""
    method = Method("certified", "certificate", passes=draws, needs="scores", detectors=False)
    return method.with_options(sigma=sigma, draws=draws)


def from_file(name: str, delta: np.ndarray, made_on: str = "") -> Method:
    """A perturbation that is already made."""
    options = (("content", hashlib.sha256(delta.tobytes()).hexdigest()),)
    return Method(
        name,
        "file",
        options=options,
        passes=0,
        seeded=False,
        needs="nothing",
        delta=delta,
        made_on=made_on,
    )
