"""The `fbua` command."""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any, get_origin, get_type_hints

import tyro

from fbua_jax.cli import options
from fbua_jax.errors import InputError, require

# Each has a module of its name, which is imported only to run it, so that `--help` is instant.
COMMANDS: dict[str, Any] = {
    "transfer": options.Transfer,
    "ships": options.Ships,
    "data": options.Data,
    "simulate": options.Simulate,
    "train": options.Train,
    "craft": options.Craft,
    "audit": options.Audit,
    "harden": options.Harden,
    "export": options.Export,
    "prepare": options.Prepare,
}
MISTAKE, CRASH, STOPPED = 2, 3, 130  # exit statuses; 1 is a gate that failed


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit if its status is not 0."""
    sys.path.append("")  # plug-ins are found in the current folder, as under `python -m`
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        chosen = tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            args=_merge_lists(arguments),
            prog="fbua",
            description="Measure how easily SAR image classifiers and ship detectors are fooled.",
            config=(tyro.conf.FlagCreatePairsOff,),
        )
        status = import_module(f"{__name__}.{arguments[0]}").run(chosen)
    except (InputError, OSError) as error:
        print(f"fbua: {error}", file=sys.stderr)
        status = MISTAKE
    except KeyboardInterrupt:
        print("fbua: stopped. The same command goes on from here.", file=sys.stderr)
        status = STOPPED
    except Exception:  # Python's own status for these is 1
        traceback.print_exc()
        status = CRASH
    if status:
        sys.exit(status)


def _merge_lists(arguments: Sequence[str]) -> list[str]:
    """`--attack a --attack b` means `--attack a b`; the parser would keep only `b`."""
    command = COMMANDS.get(arguments[0]) if arguments else None
    hints = get_type_hints(command) if command else {}
    values: dict[str, list[str]] = {}
    rest: list[str] = []
    current = rest
    for argument in arguments:
        option, equals, value = argument.partition("=")
        if get_origin(hints.get(option[2:].replace("-", "_"))) is tuple and option.startswith("--"):
            current = values.setdefault(option, [option])
            current += [value] if equals else []
        else:
            current = rest if argument.startswith("--") else current
            current.append(argument)
    for option, group in values.items():
        require(
            group[1:] or "--help" in rest, f"{option} needs a value. Is a shell variable unset?"
        )
    return rest + [argument for group in values.values() for argument in group]
