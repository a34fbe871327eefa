"""Sea scenes with ships, and sometimes a coast. A sketch of SAR statistics, not a ray model."""

import numpy as np
from scipy import ndimage

_SHORTEST, _LONGEST = 10, 44  # ships, in pixels at a side of 128
_TRIES = 30


def sea_scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """An 8-bit image whose width is `size`, and its ships' left, top, right and bottom."""
    shape = int(size * rng.uniform(0.62, 0.75)), size
    # Speckle on a slowly varying swell gives the heavy tail of sea clutter.
    power = rng.uniform(0.03, 0.16) ** 2 * np.exp(rng.uniform(0.2, 0.6) * _field(rng, shape, 3))
    taken = _land(rng, shape) if rng.random() < 0.3 else np.zeros(shape, bool)
    power += taken * rng.uniform(0.2, 0.35) ** 2 * np.exp(0.9 * _field(rng, shape, 1))
    boxes: list[list[int]] = []
    ships, wanted = np.zeros(shape), rng.choice(5, p=(0.05, 0.35, 0.3, 0.2, 0.1))
    for _ in range(_TRIES):
        hull = _hull(rng, shape, (size / 128) ** 0.5)
        if len(boxes) < wanted and not (hull & ndimage.binary_dilation(taken, iterations=3)).any():
            rows, columns = np.nonzero(hull)
            boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            ships += hull * rng.uniform(0.45, 0.9) ** 2 * np.exp(0.8 * _field(rng, shape, 0.8))
            taken[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = True
        if len(boxes) == wanted:
            break
    sidelobes = sum(ndimage.gaussian_filter1d(ships**2, 6, axis) for axis in (0, 1))
    power += ndimage.gaussian_filter(ships, 0.5) + 0.01 * sidelobes
    looks = rng.integers(1, 5)
    magnitude = np.sqrt(power * rng.gamma(looks, 1 / looks, shape))
    return (255 * np.minimum(magnitude, 1)).astype(np.uint8), np.reshape(boxes, (-1, 4))


def _field(rng: np.random.Generator, shape: tuple[int, int], grain: float) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(shape), grain)
    return field / field.std()


def _frame(
    rng: np.random.Generator, shape: tuple[int, int], margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's place along and across a random heading, from a random point."""
    y, x = (np.arange(n) - rng.uniform(margin, n - margin) for n in shape)
    heading = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(heading), np.sin(heading)
    return x[None] * cos + y[:, None] * sin, y[:, None] * cos - x[None] * sin


def _land(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    inland, _ = _frame(rng, shape, shape[0] / 3)
    return inland + 4 * _field(rng, shape, 5) > shape[0] / 4


def _hull(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    length = scale * _SHORTEST * (_LONGEST / _SHORTEST) ** rng.random()
    along, across = _frame(rng, shape, length / 2)
    beam = max(length / rng.uniform(3, 6), 3)
    return (2 * along / length) ** 4 + (2 * across / beam) ** 2 < 1
