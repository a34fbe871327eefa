"""What models from other frameworks share: how they are fed, and what their scores mean."""

from collections.abc import Sequence

import numpy as np

from fbua_jax.errors import require
from fbua_jax.settings import Preprocessing


def by_channel(mean: Sequence[float], std: Sequence[float], channels: int) -> np.ndarray:
    """[2, channels]: what to subtract from pixels in [0, 1], and then divide them by."""
    require(
        {len(mean), len(std)} <= {0, 1, channels},
        f"--mean and --std take one value, or one for each of {channels} channels.",
    )
    means = [Preprocessing(mean=own).mean for own in mean or (0,)]
    deviations = [Preprocessing(std=own).std for own in std or (1,)]
    return np.array([np.resize(means, channels), np.resize(deviations, channels)], np.float32)


def probe_images(side: int) -> np.ndarray:
    """Noise from dark to bright, whose scores tell one model from another."""
    levels = np.linspace(0.1, 1, 8, dtype=np.float32)[:, None, None, None]
    return levels * np.random.default_rng(0).random((8, side, side, 1), "f4")


def is_softmax(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-2))


def wrong_classes(model: object, scores: object, classes: int) -> str:
    return (
        f"{model} gives {scores} scores, but the data has {classes} classes. List the model's, "
        "in its order, with --classes."
    )


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
