"""Measure how easily SAR image classifiers and detectors are fooled. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fbua_jax import attacks, data, models, objectives, perturbations, simulate
    from fbua_jax.auditing.calls import audit, harden
    from fbua_jax.auditing.result import AuditResult, HardenResult
    from fbua_jax.core.devices import compile_step, split_cores
    from fbua_jax.core.threat import Threat
    from fbua_jax.core.types import Attack, Batch, Info, Mode, Model, Output, State
    from fbua_jax.errors import InputError

__all__ = [
    "Attack",
    "AuditResult",
    "Batch",
    "HardenResult",
    "Info",
    "InputError",
    "Mode",
    "Model",
    "Output",
    "State",
    "Threat",
    "attacks",
    "audit",
    "compile_step",
    "data",
    "harden",
    "models",
    "objectives",
    "perturbations",
    "simulate",
    "split_cores",
]

_HOMES = {
    "audit": "auditing.calls",
    "harden": "auditing.calls",
    "AuditResult": "auditing.result",
    "HardenResult": "auditing.result",
    "compile_step": "core.devices",
    "split_cores": "core.devices",
    "InputError": "errors",
    "Threat": "core.threat",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES or name[0].isupper():
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'core.types')}"), name)
    return import_module(f"{__name__}.{name}")
