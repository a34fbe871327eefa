"""Linear rescaling and blurring of images, as matrices along each axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from fbua_jax.settings import Size, sides


def interpolation(before: int, after: int) -> np.ndarray:
    """[after, before]: the weights of linear rescaling along one axis."""
    distances = abs(np.linspace(0, before - 1, after)[:, None] - np.arange(before))
    return np.maximum(1 - distances, 0).astype(np.float32)


def blurring(grid: int, side: int) -> np.ndarray:
    """[side, side]: along one axis, keep only what `grid` samples can hold."""
    enlarge = interpolation(min(grid, side), side)
    return enlarge @ (enlarge / enlarge.sum(0)).T


def resize(images: ArrayLike, size: Size) -> Array:
    """Rescale [..., h, w, c] bilinearly, with aligned corners and no antialiasing."""
    before, after = np.shape(images)[-3:-1], sides(size)
    if before == after:
        return jnp.asarray(images)
    return along_axes(images, *map(interpolation, before, after, strict=False))


def along_axes(images: ArrayLike, down: ArrayLike, across: ArrayLike) -> Array:
    """Apply an [after, before] matrix to the height of [..., h, w, c], and one to its width."""
    x = jnp.asarray(images, jnp.float32)
    for matrix in down, across:  # not einsum, whose export to ONNX loses the batch axis
        x = jax.lax.dot_general(
            x, jnp.asarray(matrix), (((x.ndim - 3,), (1,)), ((), ())), "highest"
        )
    return jnp.moveaxis(x, -3, -1)
