"""Budgets, and how a perturbation meets an image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from fbua_jax.core.types import Batch, Delta, Images
from fbua_jax.errors import require_known
from fbua_jax.settings import Norm, check_eps

Pixels = Array | np.ndarray
_MOST_GROWTH = 4.0
_LEVEL_ERROR = 1e-3  # of a grey level, from float32's rounding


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


def is_eight_bit(images: Pixels) -> Array:
    """Whether every pixel is one of the 256 grey levels."""
    return (jnp.abs(images * 255 - jnp.rint(images * 255)) < _LEVEL_ERROR).all()


def is_whole_levels(eps: Any) -> Any:
    """Whether a budget is a whole number of grey levels."""
    return abs((eps * 255 + 0.5) % 1 - 0.5) < _LEVEL_ERROR


def whole_levels(deltas: Images, eps: Any, l2: Any) -> Images:
    """Round each image's change to whole grey levels, without leaving the budget.

    A change that is rounded survives in an 8-bit file. Rounding can lengthen it, so under an L2
    budget the threshold for rounding away from zero is raised until it fits.
    """
    levels = jnp.abs(deltas) * 255
    most = jnp.where(l2, 255, jnp.floor(eps * 255 + _LEVEL_ERROR))

    def rounded(threshold: Array) -> Images:
        return jnp.sign(deltas) * jnp.minimum(jnp.floor(levels + 1 - threshold), most) / 255

    def too_long(threshold: Array) -> Array:
        return l2 & (jnp.sqrt((rounded(threshold) ** 2).mean((1, 2, 3), keepdims=True)) > eps)

    half = jnp.full((len(deltas), 1, 1, 1), 0.5)
    return rounded(_bisect(too_long, half, 2 * half, 12)[1])
