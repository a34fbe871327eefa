"""Budgets, and how a perturbation meets an image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from fbua_jax.errors import require_known
from fbua_jax.settings import Norm, check_eps
from fbua_jax.types import Batch, Delta, Images

Pixels = Array | np.ndarray
_MOST_GROWTH = 4.0


@dataclass(frozen=True)
class Threat:
    """A budget in pixel units of [0, 1]: the largest change, or for `l2` the root mean square."""

    eps: float = 16 / 255
    norm: Norm = "linf"

    def __post_init__(self) -> None:
        check_eps(self.eps)
        require_known("norm", self.norm, get_args(Norm))

    def measure(self, delta: Pixels) -> Array:
        """The budget that `delta` uses."""
        return jnp.abs(delta).max() if self.norm == "linf" else jnp.sqrt(jnp.mean(delta**2))

    def project(self, delta: Pixels, eps: ArrayLike | None = None) -> Delta:
        """The nearest perturbation within the budget, or within `eps` if that is given."""
        radius = jnp.asarray(self.eps if eps is None else eps)
        if self.norm == "linf":
            return jnp.clip(delta, -radius, radius)
        used = self.measure(delta)
        return jnp.where(used > radius, delta * (radius / jnp.maximum(used, 1e-30)), delta)

    def without_mean(self, delta: Delta) -> Delta:
        """The nearest perturbation of zero mean within the budget.

        Subtracting the mean alone would overshoot an L-infinity budget, and clipping would bring
        a mean back, so the amount to subtract is found by bisection.
        """
        bounds = delta.min(), delta.max()
        _, amount = _bisect(lambda amount: self.project(delta - amount).mean() > 0, *bounds, 32)
        return self.project(delta - amount)


def _bisect(is_low: Callable[[Array], Array], low: Array, high: Array, steps: int) -> tuple:
    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        below = is_low(middle)
        return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

    return jax.lax.fori_loop(0, steps, halve, (low, high))


def rms(deltas: Images, batch: Batch) -> Array:
    """[n, 1, 1, 1]: each image's root mean square, its letterbox left out."""
    return jnp.sqrt((deltas**2).mean((1, 2, 3), keepdims=True, where=batch.inside > 0))


def project_each(deltas: Images, batch: Batch, eps: Any, l2: Any) -> Images:
    """Each image's own change, within a root mean square if `l2`, or else a largest change."""
    shrunk = deltas * jnp.minimum(eps / jnp.maximum(rms(deltas, batch), 1e-30), 1)
    return jnp.where(l2, shrunk, jnp.clip(deltas, -eps, eps))


def at_rms(deltas: Images, batch: Batch, eps: Any) -> Images:
    """The images with their changes scaled, at most fourfold, to an RMS of `eps` after clipping."""

    def is_low(scale: Array) -> Array:
        return rms(batch.plus(scale * deltas) - batch.images, batch) < eps

    zeros = jnp.zeros((len(batch), 1, 1, 1))
    deltas = project_each(deltas, batch, eps, l2=True)
    return batch.plus(_bisect(is_low, zeros, zeros + _MOST_GROWTH, 14)[0] * deltas)


def perturb(images: Pixels, delta: Pixels) -> Images:
    return Batch(images, None).plus(jnp.asarray(delta)[None])


def interpolation(before: int, after: int) -> np.ndarray:
    """[after, before]: the weights of linear rescaling along one axis."""
    distances = abs(np.linspace(0, before - 1, after)[:, None] - np.arange(before))
    return np.maximum(1 - distances, 0).astype(np.float32)


def blurring(grid: int, side: int) -> np.ndarray:
    """[side, side]: along one axis, keep only what `grid` samples can hold."""
    enlarge = interpolation(min(grid, side), side)
    return enlarge @ (enlarge / enlarge.sum(0)).T


def resize(images: ArrayLike, side: int) -> Array:
    """Rescale [..., h, w, c] to a square, bilinearly, with aligned corners and no antialiasing."""
    height, width = np.shape(images)[-3:-1]
    if height == width == side:
        return jnp.asarray(images)
    return along_axes(images, interpolation(height, side), interpolation(width, side))


def along_axes(images: ArrayLike, down: ArrayLike, across: ArrayLike) -> Array:
    """Apply an [after, before] matrix to the height of [..., h, w, c], and one to its width."""
    x = jnp.asarray(images, jnp.float32)
    for matrix in down, across:  # not einsum, whose export to ONNX loses the batch axis
        x = jax.lax.dot_general(
            x, jnp.asarray(matrix), (((x.ndim - 3,), (1,)), ((), ())), "highest"
        )
    return jnp.moveaxis(x, -3, -1)
