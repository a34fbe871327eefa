"""DDN. Rony et al., Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial
Attacks and Defenses, 2019."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.threat import project_each
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.errors import require
from fbua_jax.losses import task_loss

_GROWTH = 0.05
_FIRST_RATE, _LAST_RATE = 1.0, 0.01


def ddn(steps: int = 100) -> PerImage:
    """The smallest change found that fools a classifier, cut down to a root mean square of ε."""
    return Partial(_search, steps)


def _length(x: Images) -> Array:
    return jnp.sqrt((x**2).sum((1, 2, 3), keepdims=True))


def _search(steps: int, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any) -> Images:
    def loss(images: Images) -> tuple[Array, Array]:
        output = model(images)
        require(output.boxes is None, "ddn attacks classifiers, not detectors.")
        return task_loss(output, batch.labels).sum(), output.logits.argmax(-1) != batch.labels

    def step(index: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        deltas, radius, best, shortest = carry
        gradient, fooled = jax.grad(loss, has_aux=True)(batch.images + deltas)
        fooled = fooled.reshape(radius.shape)
        better = fooled & (_length(deltas) < shortest)
        best, shortest = (
            jnp.where(better, deltas, best),
            jnp.where(better, _length(deltas), shortest),
        )
        rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 + jnp.cos(jnp.pi * index / steps)) / 2
        deltas += rate * gradient / jnp.maximum(_length(gradient), 1e-30)
        radius *= jnp.where(fooled, 1 - _GROWTH, 1 + _GROWTH)
        deltas *= radius / jnp.maximum(_length(deltas), 1e-12)
        return batch.plus(deltas) - batch.images, radius, best, shortest

    zeros, ones = jnp.zeros(batch.images.shape), jnp.ones((len(batch), 1, 1, 1))
    last, _, best, shortest = lax.fori_loop(0, steps, step, (zeros, ones, zeros, jnp.inf * ones))
    return batch.plus(project_each(jnp.where(shortest < jnp.inf, best, last), batch, eps, l2=True))
