"""The exception that stands for a user's mistake."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The command line prints the message alone and exits with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    require(name in known, f"Unknown {kind} '{name}'. Choose from: {', '.join(known)}.")


def require_readable_format(found: object, newest: int, file: object) -> None:
    require(
        isinstance(found, int) and found <= newest,
        f"{file} has format {found}, but this release reads up to {newest}. Upgrade fbua-jax.",
    )
