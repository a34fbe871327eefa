"""Trees of arrays on disk, through Orbax."""

import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fbua_jax.devices import is_leader
from fbua_jax.errors import InputError

# Orbax numbers its operations in one global counter.
_ONE_AT_A_TIME = threading.Lock()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and a finished study needs no weights

    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    return ocp.StandardCheckpointer(multiprocessing_options=alone)


def save_tree(path: Path, tree: Any) -> None:
    """Save host copies, so that the checkpoint opens on any number of devices."""
    if not is_leader():
        return
    with _ONE_AT_A_TIME:
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(path.absolute(), jax.device_get(tree), force=True)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"Cannot write {path}: {str(error).partition(' [')[0]}") from error


def load_tree(path: Path, like: Any) -> Any:
    """Restore a tree with the structure and shapes of `like`."""
    blank = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    try:
        with _ONE_AT_A_TIME, _checkpointer() as checkpointer:
            tree = checkpointer.restore(path.absolute(), blank)
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, blank):
            raise ValueError("shapes differ")
    except Exception as error:  # Orbax raises a bare Exception for a damaged array
        raise InputError(
            f"The weights in {path} are damaged, or belong to another architecture."
        ) from error
    return tree
