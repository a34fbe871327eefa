"""Per-image attacks in turn, each on the chips that those before it left right."""

from dataclasses import replace

import numpy as np

from fbua_jax.core.types import Batch
from fbua_jax.evaluate.loop import Change, take_rows
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.trials import Trial


def in_turn(trials: list[Trial]) -> list[Trial]:
    """Make each trial follow the one before it, and the first the clean chips."""
    chain: list[Trial] = []
    for trial in trials:
        chain.append(replace(trial, after=chain[-1] if chain else trial.clean))
    return chain


def still_right(trial: Trial, earlier: Arrays) -> np.ndarray:
    return earlier["predictions"] == trial.split.load().labels


def only_on(chips: np.ndarray, change: Change) -> Change:
    """Change only the rows whose ids are true in `chips`."""

    def changed(batch: Batch) -> np.ndarray:
        images, rows = np.array(batch.images), np.flatnonzero(chips[batch.ids])
        if len(rows):
            images[rows] = change(take_rows(batch, rows))
        return images

    return changed


def carried_over(trial: Trial, arrays: Arrays, earlier: Arrays) -> Arrays:
    """Give the chips that had dropped out their earlier results, so that figures are cumulative."""
    attacked = still_right(trial, earlier)
    kept = {n: np.where(attacked, arrays[n], earlier[n]) for n in ("predictions", "margins")}
    return arrays | kept | {"changed": arrays["changed"] | earlier.get("changed", False)}
