"""ReLU and its kin. For the gradient they can keep a mask, a quarter the size of their input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.ops.windows import unfused


@dataclass(frozen=True)
class Rectifier:
    """A `function` that is the identity from zero to `top`, and has `slope` elsewhere."""

    function: Callable[[Array], Array]
    top: float = np.inf
    slope: float = 0

    def __call__(self, x: Array) -> Array:
        return self.function(x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def rectify(rectifier: Rectifier, x: Array) -> Array:
    return rectifier(x)


def _forward(rectifier: Rectifier, x: Array) -> tuple[Array, Array]:
    flat = unfused(unfused(rectifier(x)).ravel())  # a mask of few channels would not be vectorised
    # Tied together, so that the mask is made now and the values need not be kept for it.
    flat, mask = unfused((flat, (flat > 0) & (flat < rectifier.top)))
    return flat.reshape(x.shape), mask


def _backward(rectifier: Rectifier, mask: Array, g: Array) -> tuple[Array]:
    return (jnp.where(mask.reshape(g.shape), g, rectifier.slope * g if rectifier.slope else 0),)


rectify.defvjp(_forward, _backward)
