"""A user's own model, objective, attack or data set, named as `package.module:name`."""

import hashlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from fbua_jax.errors import InputError, require


def is_plugin(name: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None


def resolve(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The built-in of that name, or the user's own."""
    if name in built_in:
        return built_in[name]
    require(
        is_plugin(name),
        f"Unknown {kind} '{name}'. Choose from: {', '.join(built_in)}; "
        "or name your own as package.module:name.",
    )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"Cannot load the {kind} {name}: {error}.") from error


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of what `function` computes, helpers and constants included, but not its comments."""
    return hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).hexdigest()


def accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True
