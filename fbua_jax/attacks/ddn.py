"""DDN. Rony et al., Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial
Attacks and Defenses, 2019."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.threat import is_eight_bit, project_each, whole_levels
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.errors import require
from fbua_jax.losses import task_loss

_GROWTH = 0.05
_FIRST_RATE, _LAST_RATE = 1.0, 0.01


def ddn(steps: int = 100) -> PerImage:
    """The smallest change found that fools a classifier, cut down to a root mean square of ε.

    An 8-bit image is changed by whole grey levels, so that a success survives saving it.
    """
    return Partial(_search, steps)


def _length(x: Images) -> Array:
    return jnp.sqrt((x**2).sum((1, 2, 3), keepdims=True))


def _search(steps: int, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any) -> Images:
    eight_bit = jax.vmap(is_eight_bit)(batch.images)[:, None, None, None]

    def as_saved(images: Images) -> Images:
        return jnp.where(eight_bit, jnp.rint(images * 255) / 255, images)

    def loss(images: Images) -> tuple[Array, Array]:
        output = model(images)
        require(output.boxes is None, "ddn attacks classifiers, not detectors.")
        return task_loss(output, batch.labels).sum(), output.logits.argmax(-1) != batch.labels

    def step(index: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        deltas, radius, best, shortest = carry
        # Only what is tried is rounded, so that steps of less than a grey level still add up.
        images = as_saved(batch.images + deltas)
        tried = jnp.where(eight_bit, images - batch.images, deltas)
        gradient, fooled = jax.grad(loss, has_aux=True)(images)
        fooled = fooled.reshape(radius.shape)
        better = fooled & (_length(tried) < shortest)
        best, shortest = jnp.where(better, tried, best), jnp.where(better, _length(tried), shortest)
        rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 + jnp.cos(jnp.pi * index / steps)) / 2
        deltas += rate * gradient / jnp.maximum(_length(gradient), 1e-30)
        radius *= jnp.where(fooled, 1 - _GROWTH, 1 + _GROWTH)
        deltas *= radius / jnp.maximum(_length(deltas), 1e-12)
        return batch.plus(deltas) - batch.images, radius, best, shortest

    zeros, ones = jnp.zeros(batch.images.shape), jnp.ones((len(batch), 1, 1, 1))
    last, _, best, shortest = lax.fori_loop(0, steps, step, (zeros, ones, zeros, jnp.inf * ones))
    found = project_each(jnp.where(shortest < jnp.inf, best, last), batch, eps, l2=True)
    return as_saved(batch.plus(jnp.where(eight_bit, whole_levels(found, eps, l2=True), found)))
