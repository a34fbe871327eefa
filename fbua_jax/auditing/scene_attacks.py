"""The attacks of a detector's audit, and their settings by effort."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fbua_jax import attacks
from fbua_jax.attacks import Method
from fbua_jax.auditing.options import AuditOptions, Rung
from fbua_jax.errors import require, require_known
from fbua_jax.evaluate.corruptions import CORRUPTIONS, SEVERITIES
from fbua_jax.settings import Crafting, Effort


class _Amounts(NamedTuple):
    steps: int  # of `hide` and `false_alarms`; PGD takes twice as many
    rounds: int  # of NOE
    crafting: int  # steps of a universal attack
    samples: dict[Rung, int]  # the scenes of the rungs that are slow, unless they are asked for


AMOUNTS: dict[Effort, _Amounts] = {
    "quick": _Amounts(5, 2, 40, {"natural": 20, "query": 10, "per_image": 20}),
    "standard": _Amounts(10, 6, 150, {"natural": 100, "query": 50, "per_image": 100}),
    "thorough": _Amounts(40, 6, 1000, {"natural": 1000, "query": 500, "per_image": 500}),
}
_CRAFTING_BATCH = 4
_RUNGS: dict[Rung, tuple[str, ...]] = {
    "controls": attacks.CONTROLS,
    "transfer": (),
    "query": ("noe",),
    "white_box": ("hide_uap", "false_alarm_uap"),
    "per_image": ("hide", "false_alarms", "fgsm", "pgd"),
}


def scene_attacks(options: AuditOptions) -> dict[Rung, list[Method]]:
    """The usual attacks of each rung. Corruptions that move or cover a ship are left out."""
    kinds = [name for name, corruption in CORRUPTIONS.items() if corruption.keeps_boxes]
    return {
        "natural": [attacks.corruption(name, n) for name in kinds for n in SEVERITIES],
        **{r: [scene_attack(attacks.find(n), options) for n in ns] for r, ns in _RUNGS.items()},
        "certified": [attacks.certificate(options.sigma, options.draws)],
    }


def scene_attack(method: Method, options: AuditOptions) -> Method:
    """An attack with its settings for scenes."""
    amounts = AMOUNTS[options.effort]
    if method.kind == "universal":
        crafting = Crafting(batch=_CRAFTING_BATCH, steps=options.steps or amounts.crafting)
        return replace(method, crafting=crafting)
    if method.plugin:
        return method
    if method.name == "noe":  # it needs only the boxes and their scores
        return replace(method, needs="scores").with_options(
            rounds=amounts.rounds, norm=options.norm
        )
    steps = {"hide": amounts.steps, "false_alarms": amounts.steps, "pgd": 2 * amounts.steps}
    return method.with_options(steps=steps[method.name]) if method.name in steps else method


def defending_attack(defence: Any, others: Iterable[str] = ()) -> Method:
    """The per-image attack that `--defence` names. `others` are the further choices."""
    usable = [n for n, m in attacks.ATTACKS.items() if m.kind == "per_image" and m.detectors]
    if isinstance(defence, str) and ":" not in defence:
        require_known("defence for a detector", defence, dict.fromkeys([*others, *usable]))
    method = attacks.find(defence)
    require(method.kind == "per_image", f"{method.name} must be a per-image attack here.")
    return method
