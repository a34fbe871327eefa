"""Pooling. Max pooling keeps only its choices for the gradient, not its input."""

from functools import partial, reduce
from operator import add

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.models.ops.windows import (
    Padding,
    Pair,
    pad,
    phase_taps,
    phases,
    taps,
    transposed,
    unfused,
)


def max_pool(x: Array, window: int, stride: int, padding: Padding) -> Array:
    """The largest value in each window. A tie sends the gradient to the first."""
    return _max_pool(x, x.shape[1:3], window, stride, padding)


def average_pool(x: Array) -> Array:
    """Average 2 × 2 blocks. An odd last row or column is a block of its own."""
    n, height, width, channels = x.shape
    x = jnp.concatenate([x, x[:, height - 1 :]], 1) if height % 2 else x
    x = jnp.concatenate([x, x[:, :, width - 1 :]], 2) if width % 2 else x
    return x.reshape(n, x.shape[1] // 2, 2, x.shape[2] // 2, 2, channels).mean((2, 4))


def _taps(x: Array, window: int, stride: int, padding: Padding) -> list[Array]:
    return taps(pad(x, padding, -jnp.inf), (window, window), stride)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _max_pool(x: Array, size: Pair, window: int, stride: int, padding: Padding) -> Array:
    return reduce(jnp.maximum, _taps(x, window, stride, padding))


def _forward(x: Array, size: Pair, window: int, stride: int, padding: Padding) -> tuple:
    largest = _max_pool(x, size, window, stride, padding)
    choice = jnp.zeros_like(largest)
    for position, tap in reversed(list(enumerate(_taps(x, window, stride, padding), 1))):
        choice = jnp.where(tap == largest, position, choice)
    return largest, choice


def _backward(
    size: Pair, window: int, stride: int, padding: Padding, choice: Array, g: Array
) -> tuple[Array]:
    positions = jnp.arange(1, window**2 + 1, dtype=choice.dtype).reshape(window, window, 1)
    positions = phases(positions, (stride, stride))

    def correlate(sides: Padding) -> Array:
        choices = phase_taps(pad(choice, sides, -1), positions)
        gradients = phase_taps(pad(g, sides), positions)
        pairs = zip(choices, gradients, strict=True)
        return reduce(add, (jnp.where(made == here, tap, 0) for (made, here), (tap, _) in pairs))

    def blocks(sides: Padding) -> Array:
        return unfused(correlate(sides))

    return (transposed(blocks, size, (window, window), (stride, stride), padding),)


_max_pool.defvjp(_forward, _backward)
