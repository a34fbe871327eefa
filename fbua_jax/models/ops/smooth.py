"""Smooth activations and standardisation, whose gradients read as little memory as they can."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fbua_jax.models.ops.windows import unfused


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def recomputed(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise `function`. Its gradient starts again from `x`, so nothing else is kept."""
    return function(x)


def _recompute(function: Callable[[Array], Array], x: Array, g: Array) -> tuple[Array]:
    # A zero that XLA cannot see, or it would share the forward pass's values through memory.
    again = x + unfused(jnp.zeros((), x.dtype))
    return (g * jax.jvp(function, (again,), (jnp.ones_like(x),))[1],)


recomputed.defvjp(lambda function, x: (function(x), x), _recompute)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardise(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    """Give `x` a mean of 0 and a variance of 1 along `axes`."""
    return _forward(x, axes, epsilon)[0]


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return unfused(x.mean(axes, keepdims=True))


def _forward(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, tuple]:
    x = unfused(x)  # a sum is several times slower with the loops before it fused in
    centred = unfused(x - _mean(x, axes))
    inverse = lax.rsqrt(_mean(jnp.square(centred), axes) + epsilon)
    return centred * inverse, (centred, inverse)


def _backward(axes: tuple[int, ...], epsilon: float, saved: tuple, g: Array) -> tuple[Array]:
    (centred, inverse), g = saved, unfused(g)
    along = unfused(_mean(g * centred, axes) * inverse**2)
    return (inverse * (g - _mean(g, axes) - centred * along),)


standardise.defvjp(_forward, _backward)
