"""Trees of arrays on disk, through Orbax."""

import glob
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fbua_jax.core.devices import is_leader, replicate
from fbua_jax.core.files import cannot_write
from fbua_jax.errors import InputError

# Orbax numbers its operations in one global counter.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax for this host alone. Its threads log each error that it also raises, so it is muted."""
    import orbax.checkpoint as ocp  # slow to import, and a finished study needs no weights

    def mute(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    with _ONE_AT_A_TIME:
        logging.getLogger("absl").addFilter(mute)
        try:
            with ocp.StandardCheckpointer(multiprocessing_options=alone) as checkpointer:
                yield checkpointer
        finally:
            logging.getLogger("absl").removeFilter(mute)


def save_tree(path: Path, tree: Any) -> None:
    """Save host copies, so that the checkpoint opens on any number of devices."""
    if not is_leader():
        return
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(path.absolute(), jax.device_get(tree), force=True)
        # Orbax only asks whether this file exists, but writes the folder's full path into it.
        (path / "commit_success.txt").write_bytes(b"")
    except (OSError, ValueError) as error:
        for unfinished in path.parent.glob(f"{glob.escape(path.name)}.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        quoted = re.search(r"os_error_code='(\d+)'", str(error))  # in TensorStore's ValueError
        if code := int(quoted[1]) if quoted else getattr(error, "errno", None):
            raise cannot_write(path, code) from error
        raise


def load_tree(path: Path, like: Any) -> Any:
    """Restore a tree with the structure and shapes of `like`."""
    blank = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    try:
        with _checkpointer() as checkpointer:
            tree = checkpointer.restore(path.absolute(), blank)
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, blank):
            raise ValueError("shapes differ")
    except Exception as error:  # Orbax raises a bare Exception for a damaged array
        raise InputError(
            f"The weights in {path} are damaged, or belong to another architecture."
        ) from error
    return tree


class Checkpoints(NamedTuple):
    """The latest state of one training run. Those of other runs in the folder are left alone."""

    folder: Path
    run: str  # a hash of all that decides the run's result

    def restore[T](self, fresh: T) -> T:
        """Return the state that `save` last wrote, or else `fresh`."""
        if not (saved := self._saved()):
            return fresh
        unread = load_tree(saved[-1], _packed(fresh))

        def unpack(like: jax.Array) -> np.ndarray:
            values, unread[like.dtype.name] = np.split(unread[like.dtype.name], [like.size])
            return values.reshape(like.shape).copy()

        return replicate(jax.tree.map(unpack, fresh))

    def save(self, state: Any) -> None:
        """Save a state that has a `step`, and remove the one before."""
        if is_leader():
            save_tree(self.folder / f"step-{int(state.step):09}-{self.run}", _packed(state))
            for older in self._saved()[:-1]:
                shutil.rmtree(older)

    def _saved(self) -> list[Path]:
        # Orbax gives a checkpoint this name only once it is whole.
        return sorted(self.folder.glob(f"step-{'[0-9]' * 9}-{self.run}"))


def _packed(state: Any) -> dict[str, np.ndarray]:
    """One array for each type. Orbax takes a second for a detector's thousand small ones."""
    leaves = jax.tree.leaves(jax.device_get(state))
    return {
        kind: np.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == kind])
        for kind in {leaf.dtype.name for leaf in leaves}
    }
