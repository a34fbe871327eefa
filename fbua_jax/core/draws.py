"""Random numbers for whole images."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray


def quick_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Turn a key into one of Threefry 4x32, which a CPU compiles and runs several times faster."""
    return jax.random.wrap_key_data(jnp.resize(jax.random.key_data(key), (4,)), impl="threefry4x32")
