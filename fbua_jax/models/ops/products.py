"""Matrix products, each in the order that XLA runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.models.ops.windows import unfused


def times_transposed(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix.mT`. A product copies its right side, slowly if that is transposed."""
    (count, features), channels = rows.shape[-2:], matrix.shape[-2]
    if count * (channels + features) < channels * features / 2:
        return unfused(matrix @ unfused(rows.mT)).mT
    return jnp.einsum("...rf,...cf->...rc", rows, matrix)


def transposed_times(left: Array, right: Array) -> Array:
    """`left.mT @ right`, which is up to four times faster with the narrower one on the left."""
    if left.shape[-1] <= right.shape[-1]:
        return left.mT @ right
    return unfused(unfused(right.mT @ left).mT)


@jax.custom_vjp
def product(x: Array, matrix: Array) -> Array:
    """`x @ matrix`, along the last axis of `x`."""
    return (_rows(x) @ matrix).reshape(*x.shape[:-1], -1)


def input_gradient(g: Array, matrix: Array) -> Array:
    """Of `product`, given the gradient `g` of its result."""
    return times_transposed(_rows(g), matrix).reshape(*g.shape[:-1], -1)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _backward(saved: tuple, g: Array) -> tuple[Array, Array]:
    x, matrix = saved
    return input_gradient(g, matrix), transposed_times(_rows(x), _rows(g))


product.defvjp(lambda x, matrix: (product(x, matrix), (x, matrix)), _backward)
