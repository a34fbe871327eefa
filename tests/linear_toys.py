"""Linear classifiers, whose robustness has a closed form."""

import numpy as np
import onnx_toys
import toys
from toys import CROP

# Two classes, split by the sign of a sum. No pixel comes near 0 or 1, so nothing is clipped.
SIGNS = np.where(np.arange(48) % 3, 1, -1).astype(np.float32).reshape(6, 8, 1)
WEIGHTS = np.stack([-SIGNS.ravel(), SIGNS.ravel()], 1)
BIAS = -0.5 * WEIGHTS.sum(0)


def arrays(count=60, seed=0):
    """Each image lies so far from the boundary, in the largest change of a pixel: 0.01 to 0.2."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    shifts = (2 * labels - 1) * rng.uniform(0.01, 0.2, count)
    return np.float32(0.5 + shifts[:, None, None, None] * SIGNS), labels


def distances(images):
    return abs(((images - 0.5) * SIGNS).mean((1, 2, 3)))


def scores(images):
    return images.reshape(len(images), -1) @ WEIGHTS + BIAS


MODEL = toys.linear(WEIGHTS, BIAS)
TRAIN, TEST = arrays(120, 1), arrays()
DATA = {"train": TRAIN, "test": TEST}


def nearest_mean_file(file, side=CROP):
    """An ONNX file that answers with the nearest class mean of `toys.chips`."""
    chips = toys.chips(40, side=max(side, 24)).cropped(side)
    means = np.stack([chips.images[chips.labels == i].mean(0).ravel() for i in range(3)])
    weights = {"w": means.T, "b": -(means**2).sum(1) / 2}
    return onnx_toys.write(file, "f = Flatten(x) y = Gemm(f, w, b)", weights, ("n", 1, side, side))
