"""The `fbua` command."""

import sys
from collections.abc import Sequence
from typing import Any, get_origin, get_type_hints

import tyro

from fbua_jax.cli import commands
from fbua_jax.cli.data import Data
from fbua_jax.errors import InputError

COMMANDS: dict[str, Any] = {
    "transfer": commands.Transfer,
    "ships": commands.Ships,
    "data": Data,
    "simulate": commands.Simulate,
    "train": commands.Train,
    "craft": commands.Craft,
    "audit": commands.Audit,
    "harden": commands.Harden,
    "export": commands.Export,
    "prepare": commands.Prepare,
}


def main(arguments: Sequence[str] | None = None) -> None:
    sys.path.append("")  # plug-ins are found in the current folder, as under `python -m`
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            args=_merge_lists(sys.argv[1:] if arguments is None else arguments),
            prog="fbua",
            description="Measure how easily SAR image classifiers and ship detectors are fooled.",
        ).run()
    except (InputError, OSError) as error:
        print(f"fbua: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("fbua: stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)


def _merge_lists(arguments: Sequence[str]) -> list[str]:
    """`--attack a --attack b` means `--attack a b`; the parser would keep only `b`."""
    command = COMMANDS.get(arguments[0]) if arguments else None
    hints = get_type_hints(command) if command else {}
    values: dict[str, list[str]] = {}
    rest: list[str] = []
    current = rest
    for argument in arguments:
        option, equals, value = argument.partition("=")
        if get_origin(hints.get(option[2:])) is tuple and option.startswith("--"):
            current = values.setdefault(option, [option])
            current += [value] if equals else []
        else:
            current = rest if argument.startswith("--") else current
            current.append(argument)
    return rest + [argument for group in values.values() for argument in group]
