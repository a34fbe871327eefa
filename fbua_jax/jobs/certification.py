"""The trial that certifies a classifier's chips."""

import jax
import numpy as np

from fbua_jax.core.types import Progress
from fbua_jax.evaluate.smoothing import ABSTAINED, certify
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.trials import Trial


def certificates(trial: Trial, progress: Progress) -> Arrays:
    """Give the smoothed model's answers in the data's labels, and their radii."""
    chips, options = trial.split.load(), dict(trial.method.options)
    labels, key = trial.victim.labels_in(chips.classes), jax.random.key(trial.seed or 0)
    answers, radii = np.zeros(len(chips), np.int32), np.zeros(len(chips))
    for row in range(len(chips)):
        progress(row, len(chips))
        answer, radii[row] = certify(
            trial.victim.predictor, chips.images[row], key=jax.random.fold_in(key, row), **options
        )
        answers[row] = answer if answer == ABSTAINED else labels[answer]
    return {"predictions": answers, "radii": radii}
