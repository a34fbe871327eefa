"""Finds a module's weights in a checkpoint, and writes them as safetensors."""

import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fbua_jax.errors import InputError, import_extra, require
from fbua_jax.models.external.formats import file_format, what_is
from fbua_jax.models.external.scores import one_line

type State = dict[str, torch.Tensor]

_USUAL = "state_dict.", "model_state_dict.", "model.", "net.", ""  # where checkpoints keep weights
_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged)([._\d])", re.I)
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # of DataParallel and torch.compile
_OPTIONAL = "num_batches_tracked", "n_averaged"  # counters, which change no score
_DEPTH = 3  # of dictionaries in a checkpoint
_ONE_AT_A_TIME = threading.Lock()  # PyTorch has one list of allowed classes


def load_weights(name: str, module: torch.nn.Module, file: Path) -> tuple[str, ...]:
    """Load a state dict or training checkpoint into `module`, running no code from the file.

    Averaged (EMA) weights are preferred, as training evaluates and ships those. Returns notes on
    what was chosen.
    """
    tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in _flatten(_read(file), _DEPTH)}
    require(
        tensors,
        f"--weights {file} is not a state dict. Save one with torch.save(model.state_dict(), "
        "file); a pickled module could run code.",
    )
    wanted = module.state_dict(keep_vars=True)
    keys = {_WRAPPERS.sub("", key): key for key in wanted}
    copies = _copies(tensors, {short: wanted[key] for short, key in keys.items()})
    prefix = _choose(file, copies) if copies else _usual_prefix(tensors)
    state = copies.get(prefix) or _under(tensors, prefix)
    try:
        module.load_state_dict({keys.get(key, key): tensor for key, tensor in state.items()})
    except RuntimeError as error:
        raise InputError(f"--weights {file} does not fit {name}: {one_line(error)}") from error
    return _notes(file, prefix, copies, tensors)


def to_safetensors(state: State) -> bytes:
    """Tied weights are written twice, so that a strict load finds every name."""
    unshared = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    return import_extra("safetensors.torch", "torch").save(unshared)


class _Ignored:
    """Stands in for a class or function that a checkpoint names, so that none of it runs."""

    def __new__(cls, *arguments: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _AsDictionary:
    """Stands in for a subclass of `dict`, which the file fills item by item."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _read(file: Path) -> Any:
    require(file.is_file(), f"--weights {file} does not exist.")
    kind = file_format(file)
    require(kind in {"checkpoint", "safetensors", None}, f"--weights {what_is(file)}")
    safetensors = import_extra("safetensors.torch", "torch")
    try:
        if kind == "safetensors":
            return safetensors.load_file(file)
        with _ONE_AT_A_TIME:
            try:
                return _unpickle(file, _Ignored)
            except pickle.UnpicklingError:
                return _unpickle(file, _AsDictionary)
    except Exception as error:  # each format raises its own kinds
        raise InputError(
            f"--weights {file} is not a state dict, or is damaged. Save one with "
            "torch.save(model.state_dict(), file), or as safetensors."
        ) from error


def _unpickle(file: Path, stand_in: type) -> Any:
    """Read tensors and plain values with PyTorch's restricted reader, and stand in for the rest."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    allowed: Any = [(_Ignored if name.startswith("numpy") else stand_in, name) for name in named]
    with torch.serialization.safe_globals(allowed):
        return torch.load(file, "cpu", weights_only=True)


def _flatten(value: Any, depth: int, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in nested dictionaries, under its dotted path."""
    if isinstance(value, Mapping) and depth:
        for key, inner in value.items():
            if isinstance(inner, torch.Tensor):
                yield f"{path}{key}", inner
            yield from _flatten(inner, depth - 1, f"{path}{key}.")


def _under(tensors: State, prefix: str) -> State:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def _copies(tensors: State, wanted: State) -> dict[str, State]:
    """Each whole set of the module's weights in the file, by the prefix of its keys."""
    prefixes = {key[: dot + 1] for key in tensors for dot, c in enumerate(key) if c == "."} | {""}
    needed = {key for key in wanted if not key.endswith(_OPTIONAL)}
    starts = {key.partition(".")[0] for key in wanted}
    copies = {}
    for prefix in sorted(prefixes):
        if not any(prefix + key in tensors for key in needed):
            continue
        state = _under(tensors, prefix)
        # Tied weights may be saved once.
        by_tensor = {id(wanted[key]): x for key, x in state.items() if key in wanted}
        found = {key: by_tensor[id(x)] for key, x in wanted.items() if id(x) in by_tensor}
        # Layers that the module lacks mean another architecture; an averaged copy does not.
        extra = [key for key in state.keys() - wanted.keys() if not key.endswith(_OPTIONAL)]
        if needed <= found.keys() and all(
            _AVERAGED.search(key) and key.partition(".")[0] not in starts for key in extra
        ):
            copies[prefix] = found
    return copies


def _usual_prefix(keys: Collection[str]) -> str:
    return next(prefix for prefix in _USUAL if any(key.startswith(prefix) for key in keys))


def _choose(file: Path, copies: Collection[str]) -> str:
    """The prefix of the copy that the checkpoint's maker would use."""
    usual = _usual_prefix(copies)
    chosen = [prefix for prefix in copies if _AVERAGED.search(prefix)] or [
        prefix for prefix in copies if prefix.startswith(usual)
    ]
    require(
        len(chosen) == 1,
        f"--weights {file} holds several sets of weights that fit, under {_listed(chosen)}. "
        "Save the one that you want as a state dict of its own.",
    )
    return chosen[0]


def _notes(file: Path, prefix: str, copies: Collection[str], tensors: State) -> tuple[str, ...]:
    chosen = "averaged (EMA) weights" if _AVERAGED.search(prefix) else "weights"
    used = f"The {chosen} under {_listed([prefix])} in {file.name} are used"
    if others := [other for other in copies if other != prefix]:
        return (f"{used}, and not those under {_listed(others)}.",)
    if not _AVERAGED.search(prefix) and any(
        _AVERAGED.search(key) for key in tensors if not key.startswith(prefix)
    ):
        return (f"{used}; its averaged (EMA) ones are not a whole state dict of this module.",)
    return (f"{used}.",) if prefix not in _USUAL else ()


def _listed(prefixes: Collection[str]) -> str:
    return " and ".join(f"'{prefix[:-1]}'" if prefix else "no key" for prefix in prefixes)
