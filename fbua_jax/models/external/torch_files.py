"""State dicts on disk."""

from pathlib import Path
from typing import Any

import torch

from fbua_jax.errors import InputError, import_extra, require

_WRAPPERS = "state_dict", "model_state_dict", "model", "net"  # where checkpoints keep it


def read_state(file: Path) -> dict[str, Any]:
    """Also out of a training checkpoint, or from `DataParallel`. No code in the file is run."""
    require(file.is_file(), f"--weights {file} does not exist.")
    safetensors = import_extra("safetensors.torch", "torch")
    try:
        is_safetensors = file.suffix.lower() == ".safetensors"
        state = (
            safetensors.load_file(file)
            if is_safetensors
            else torch.load(file, "cpu", weights_only=True)
        )
        state = dict(next((state[key] for key in _WRAPPERS if key in state), state))
    except Exception as error:  # each format raises its own kinds
        raise InputError(
            f"--weights {file} is not a state dict, or is damaged. Save one with "
            "torch.save(model.state_dict(), file); a pickled module could run code."
        ) from error
    return state


def to_safetensors(state: dict[str, torch.Tensor]) -> bytes:
    """Tied weights are written twice, so that a strict load finds every name."""
    unshared = {name: own.cpu().contiguous().clone() for name, own in state.items()}
    return import_extra("safetensors.torch", "torch").save(unshared)
