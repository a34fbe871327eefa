"""Random numbers for whole images, which a CPU compiles and draws quickly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.types import Shape


def quick_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Turn a key into one of Threefry 4x32, which needs no loop."""
    return jax.random.wrap_key_data(jnp.resize(jax.random.key_data(key), (4,)), impl="threefry4x32")


def normal(key: PRNGKeyArray, shape: Shape) -> Array:
    return _drawn(jax.random.normal, key, shape)


def uniform(key: PRNGKeyArray, shape: Shape) -> Array:
    return _drawn(jax.random.uniform, key, shape)


def _drawn(sampler: Callable[..., Array], key: PRNGKeyArray, shape: Shape) -> Array:
    # Without the barriers, XLA derives the key again for each number, and a number for each use.
    return lax.optimization_barrier(sampler(lax.optimization_barrier(key), shape))
