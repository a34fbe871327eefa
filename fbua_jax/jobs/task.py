"""What classification and detection each do in their own way, for the engine."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Batch, Model, PerImage, Progress, Shape
from fbua_jax.evaluate import classify
from fbua_jax.evaluate.loop import Change
from fbua_jax.evaluate.metrics import Rates
from fbua_jax.jobs.store import Arrays
from fbua_jax.jobs.trials import Trial


class Task(NamedTuple):
    # The trial's δ for images of a shape, from what was made for it; none if it is per image.
    delta: Callable[[Trial, np.ndarray | None, Shape], np.ndarray | None]
    adding: Callable[[Trial, np.ndarray | None], Change]
    attacking: Callable[[PerImage, Model, Threat, int], Change]
    # The threat that attacks are built with, from that of the trial.
    attack_threat: Callable[[Threat], Threat]
    # A few of the trial's images, labelled for the model under attack.
    sample: Callable[[Trial], Batch]
    # Whether the victim's gradient is known to mislead, as when the model rounds its input.
    misleads: Callable[[Trial], bool]
    # Each victim's arrays, given the change for images of a shape.
    score: Callable[[Trial, Callable[[Shape], Change], Progress], list[Arrays]]
    # One victim's figures, from its arrays in the trial and on clean images.
    rates: Callable[[Trial, Arrays, Arrays], Rates]
    # The change of a corruption, from its name, severity and seed.
    corrupting: Callable[[str, int, int], Change] = classify.corrupting
