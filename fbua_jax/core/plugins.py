"""A user's own model, objective, attack or data set, named as `package.module:name`."""

import hashlib
import inspect
import pkgutil
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax

from fbua_jax.errors import InputError, require

_CONSTANT_LIMIT = "jax_embedded_constants_max_bytes"  # larger ones are left out of lowered text
_CHANGING_LIMIT = threading.RLock()


def is_plugin(name: str) -> bool:
    """Whether `name` has the form `package.module:name`."""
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
    """Hash what `function` computes, helpers and constants included.

    Its comments, its file and its line numbers do not count.
    """
    with _CHANGING_LIMIT:
        limit = jax.config.values[_CONSTANT_LIMIT]
        jax.config.update(_CONSTANT_LIMIT, -1)
        try:
            # A new function, or JAX would answer from a trace made before a constant changed.
            text = jax.jit(lambda inputs: function(*inputs)).lower(arguments).as_text()
        finally:
            jax.config.update(_CONSTANT_LIMIT, limit)
    return hashlib.sha256(text.encode()).hexdigest()


def accepts(function: Any, arguments: int) -> bool:
    """Whether `function` can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True
