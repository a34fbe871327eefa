"""Budgets, and how a perturbation meets an image."""

from dataclasses import dataclass
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from fbua_jax.errors import require_known
from fbua_jax.settings import Norm, check_eps
from fbua_jax.types import Delta, Images

Pixels = Array | np.ndarray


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

        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            above = self.project(delta - middle).mean() > 0
            return jnp.where(above, middle, bounds[0]), jnp.where(above, bounds[1], middle)

        return self.project(delta - jax.lax.fori_loop(0, 32, halve, (delta.min(), delta.max()))[1])


def perturb(images: Pixels, delta: Pixels) -> Images:
    return jnp.clip(images + delta[None], 0, 1)


def resize(images: ArrayLike, side: int) -> Array:
    """Rescale [..., h, w, c] to a square, bilinearly, with aligned corners and no antialiasing."""
    height, width = np.shape(images)[-3:-1]
    if height == width == side:
        return jnp.asarray(images)
    rows, columns = (
        np.maximum(1 - abs(np.linspace(0, n - 1, side)[:, None] - np.arange(n)), 0).astype("f4")
        for n in (height, width)
    )
    return jnp.einsum("ih,jw,...hwc->...ijc", rows, columns, images, precision="highest")
