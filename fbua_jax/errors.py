"""The exception that stands for a user's mistake, and the common checks that raise it."""

from collections.abc import Collection
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Bad input. The command line prints the message alone and exits with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    require(name in known, f"Unknown {kind} '{name}'. Choose from: {', '.join(known)}.")


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. Install the {extra} extra: ./install.sh {extra}"
        ) from error


def require_readable_format(found: object, newest: int, file: object) -> None:
    require(
        isinstance(found, int) and found <= newest,
        f"{file} has format {found}, but this release reads up to {newest}. Upgrade fbua-jax.",
    )


def require_pixels(images: Any) -> None:
    """Refuse, never clip. NaN fails both comparisons."""
    low, high = images.min(), images.max()
    require(
        low >= 0 and high <= 1,
        f"Images must be in [0, 1] and free of NaN; got {low:g} to {high:g}. "
        "Divide them by the value that stands for white.",
    )
