"""What a model's `package.module:name` stands for. Nothing here imports PyTorch."""

import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn

from fbua_jax.core.plugins import accepts, resolve
from fbua_jax.errors import InputError, require
from fbua_jax.models.external.scores import one_line

_CLASSES = r"(?i).*(class|label|output).*|[nk]|nc"  # what a builder calls its argument
_IMAGES = r"(?i)xs?|(image|img|input|chip|batch|pixel|array|data)[a-z]*"  # and a scoring function


@dataclass(frozen=True, eq=False)
class Plugin:
    """A name, and what was made from it."""

    name: str
    kind: Literal["torch", "linen", "function"]
    value: Any  # the module, or the function from images to scores


def is_torch(model: object) -> bool:
    """Whether this is a PyTorch module or exported program. There is none before an import."""
    torch, export = sys.modules.get("torch"), sys.modules.get("torch.export")
    return (torch is not None and isinstance(model, torch.nn.Module)) or (
        export is not None and isinstance(model, export.ExportedProgram)
    )


def make_plugin(
    name: str, classes: int, built_in: Mapping[str, Any] | None = None, **options: Any
) -> Plugin:
    """Build a model once, and say what kind it is.

    The name may stand for a PyTorch module, for a function from images to scores, or for a
    function or class that makes either of those or a Linen module. `options` go to the maker.
    """
    found = resolve("model", name, built_in or {})
    if is_torch(found):
        return Plugin(name, "torch", found)
    require(callable(found), f"{name} must be a function or class that makes a model.")
    argument = _first_argument(found)
    may_score = accepts(found, 1) and not (
        inspect.isclass(found) or re.fullmatch(_CLASSES, argument)
    )
    if may_score and re.fullmatch(_IMAGES, argument) and not accepts(found, 0):
        return Plugin(name, "function", found)
    try:
        made = _make(found, classes, options)
    except Exception as error:  # the user's code
        if not may_score or _has_default(found, argument):
            raise InputError(f"{name} failed: {type(error).__name__}: {one_line(error)}") from error
        made = None
    if is_torch(made):
        return Plugin(name, "torch", made)
    if isinstance(made, nn.Module):
        return Plugin(name, "linen", made)
    require(
        callable(made) or may_score,
        f"{name} must return a PyTorch module, a Linen module or a function from images to "
        f"scores; it returned {type(made).__name__}.",
    )
    return Plugin(name, "function", made if callable(made) else found)


def _make(make: Any, classes: int, options: dict[str, Any]) -> Any:
    torch = sys.modules.get("torch")
    with torch.random.fork_rng([]) if torch else nullcontext():  # the caller's draws go on
        if "num_classes" in inspect.signature(make).parameters:
            return make(num_classes=classes, **options)
        if accepts(make, 0) and (is_torch(made := make()) or not accepts(make, 1)):
            return made
        return make(classes, **options)


def _first_argument(function: Any) -> str:
    parameters = inspect.signature(function).parameters
    return "num_classes" if "num_classes" in parameters else next(iter(parameters), "")


def _has_default(function: Any, argument: str) -> bool:
    return inspect.signature(function).parameters[argument].default is not inspect.Parameter.empty
