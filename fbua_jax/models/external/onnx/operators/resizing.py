"""Resize, as a matrix along each axis whose length changes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.external.onnx.tensor import (
    Axes,
    Context,
    Tensor,
    along,
    axes_of,
    constant,
    refuse_if,
)

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,  # of a transformation that is refused
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    context: Context,
) -> Tensor:
    if context.opset < 11:  # then the scales came second, and there were no choices
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    axes = range(x.ndim) if axes is None else axes_of(x, axes)
    lengths = [x.shape[axis] for axis in axes]
    scales, sizes = constant(scales, "scales"), constant(sizes, "sizes")
    if not sizes:
        sizes = [math.floor(np.float32(s) * n) for s, n in zip(scales, lengths, strict=True)]
    elif keep_aspect_ratio_policy == "stretch":
        scales = np.divide(sizes, lengths)
    else:
        choose = min if keep_aspect_ratio_policy == "not_larger" else max
        scales = [choose(np.divide(sizes, lengths))] * len(lengths)
        sizes = [math.floor(scales[0] * length + 0.5) for length in lengths]
    for axis, before, after, scale in zip(axes, lengths, sizes, scales, strict=True):
        if scale == 1:
            continue
        sources = _sources(coordinate_transformation_mode, before, after, scale)
        if mode == "nearest":
            matrix = np.eye(before)[_NEAREST[nearest_mode](sources).astype(int).clip(0, before - 1)]
        else:
            profile = _linear if mode == "linear" else partial(_cubic, cubic_coeff_a)
            width = max(1 / scale, 1) if antialias else 1
            matrix = _interpolation(profile, width, sources, before, exclude_outside)
        x = along(x, (axis,), partial(_times, matrix.astype(np.float32)))
    return x


def _sources(transformation: str, before: int, after: int, scale: float) -> np.ndarray:
    """Where each new pixel lies among the old ones."""
    new = np.arange(after)
    centres = (new + 0.5) / scale - 0.5
    known = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (before - after / scale) / 2,
        "pytorch_half_pixel": centres * (after > 1),
        "align_corners": new * (before - 1) / max(after - 1, 1),
        "asymmetric": new / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
    }
    refuse_if(transformation not in known, f"coordinate_transformation_mode={transformation}")
    return known[transformation]


def _linear(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), np.polyval([1, -5, 8, -4], distance)
    return np.select([distance < 1, distance < 2], [near, a * far])


def _interpolation(
    profile: Callable[[np.ndarray], np.ndarray],
    width: float,
    sources: np.ndarray,
    length: int,
    exclude_outside: int,
) -> np.ndarray:
    """[new, old]. Past the edge, the last pixel is repeated or nothing counts."""
    reach = math.ceil(2 * width) + 1
    pixels = np.arange(-reach, length + reach)
    nearest = (pixels if exclude_outside else pixels.clip(0, length - 1))[:, None]
    weights = profile(abs(sources[:, None] - pixels) / width) @ (nearest == np.arange(length))
    return weights / weights.sum(1, keepdims=True)


def _times(matrix: np.ndarray, x: Array, at: Axes) -> Array:
    return jnp.moveaxis(jnp.tensordot(x, matrix, (at[0], 1), precision="highest"), -1, at[0])


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": _resize}
