"""Matrix products, each in the order that XLA runs fastest. Their sums are float32 or wider."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fbua_jax.models.ops.windows import unfused


def widened(x: Array) -> Array:
    """`x` in float32, if it is narrower."""
    return x.astype(_sum_type(x))


def times(left: Array, right: Array) -> Array:
    """`left @ right`, both read in the type of `left`."""
    return jnp.matmul(left, right.astype(left.dtype), preferred_element_type=_sum_type(left))


def _sum_type(x: Array) -> jnp.dtype:
    return jnp.dtype(jnp.float32) if x.dtype == jnp.bfloat16 else x.dtype


def times_transposed(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix.mT`. A product copies its right side, slowly if that is transposed."""
    (count, features), channels = rows.shape[-2:], matrix.shape[-2]
    matrix = matrix.astype(rows.dtype)
    is_short = count * (channels + features) < channels * features / 2
    if is_short and rows.dtype != jnp.bfloat16:  # which XLA would widen in that order
        return unfused(times(matrix, unfused(rows.mT))).mT
    return jnp.einsum("...rf,...cf->...rc", rows, matrix, preferred_element_type=_sum_type(rows))


def transposed_times(left: Array, right: Array) -> Array:
    """`left.mT @ right`, which is up to four times faster with the narrower one on the left."""
    if left.shape[-1] <= right.shape[-1]:
        return times(left.mT, right)
    return unfused(unfused(times(right.mT, left)).mT)


@jax.custom_vjp
def product(x: Array, matrix: Array) -> Array:
    """`x @ matrix`, along the last axis of `x`."""
    return times(_rows(x), matrix).reshape(*x.shape[:-1], -1)


def input_gradient(g: Array, matrix: Array) -> Array:
    """Of `product`, given the gradient `g` of its result."""
    return times_transposed(_rows(g), matrix).reshape(*g.shape[:-1], -1)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _backward(saved: tuple, g: Array) -> tuple[Array, Array]:
    x, matrix = saved
    g = g.astype(x.dtype)
    return input_gradient(g, matrix).astype(x.dtype), transposed_times(_rows(x), _rows(g))


product.defvjp(lambda x, matrix: (product(x, matrix), (x, matrix)), _backward)
