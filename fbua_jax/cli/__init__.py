"""The `fbua` command."""

import sys
from collections.abc import Sequence
from typing import Any

import tyro

from fbua_jax.cli.commands import Craft, Simulate, Train, Transfer
from fbua_jax.cli.data import Data
from fbua_jax.errors import InputError

COMMANDS: dict[str, Any] = {
    "transfer": Transfer,
    "data": Data,
    "simulate": Simulate,
    "train": Train,
    "craft": Craft,
}


def main(arguments: Sequence[str] | None = None) -> None:
    sys.path.append("")  # plug-ins are found in the current folder, as under `python -m`
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            args=arguments,
            prog="fbua",
            description="Measure how easily SAR image classifiers are fooled.",
        ).run()
    except (InputError, OSError) as error:
        print(f"fbua: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("fbua: stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
