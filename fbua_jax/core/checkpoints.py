"""Trees of arrays on disk, through Orbax."""

import shutil
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fbua_jax.core.devices import is_leader, replicate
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


def _kept(folder: Path) -> list[Path]:
    # Orbax gives a checkpoint this name only once it is whole.
    return sorted(folder.glob("step-" + "[0-9]" * 9))


def _packed(state: Any) -> dict[str, np.ndarray]:
    """One array for each type. Orbax takes a second for a detector's thousand small ones."""
    leaves = jax.tree.leaves(jax.device_get(state))
    return {
        kind: np.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == kind])
        for kind in {leaf.dtype.name for leaf in leaves}
    }


def resume[T](fresh: T, folder: Path | None) -> T:
    """What `keep` last wrote in `folder`, or else `fresh`."""
    if not (kept := _kept(folder) if folder else []):
        return fresh
    unread = load_tree(kept[-1], _packed(fresh))

    def unpack(like: jax.Array) -> np.ndarray:
        own, unread[like.dtype.name] = np.split(unread[like.dtype.name], [like.size])
        return own.reshape(like.shape).copy()

    return replicate(jax.tree.map(unpack, fresh))


def keep(state: Any, folder: Path | None) -> None:
    """Save a state that has a `step`, and remove the one before."""
    if folder and is_leader():
        save_tree(folder / f"step-{int(state.step):09}", _packed(state))
        for older in _kept(folder)[:-1]:
            shutil.rmtree(older)
