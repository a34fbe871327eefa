"""NOE. Gao et al., Research on an Adversarial Attack Noise Enhancement Data Method for the SAR
Ships Target Detection, 2022."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from fbua_jax.core.devices import true_float32
from fbua_jax.core.threat import project_each
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.errors import require
from fbua_jax.losses import task_loss
from fbua_jax.settings import Norm


def noe(
    rounds: int = 6, candidates: int = 8, whole_budget: bool = False, norm: Norm = "l2"
) -> PerImage:
    """In round j, add the one of `candidates` Gaussian fields of σ = ε / 2^j that does most harm.

    ε is a root mean square, of which the rounds use 0.58. `whole_budget` scales them to use it all.
    With the `linf` norm, each sum of fields is clipped to ε.
    """
    require(min(rounds, candidates) > 0, "NOE needs at least one round and one candidate.")
    shares = 0.5 ** np.arange(1, rounds + 1, dtype=np.float32)
    return Partial(
        _attack_with(candidates, norm == "l2"),
        shares / (np.linalg.norm(shares) if whole_budget else 1),
    )


@cache
def _attack_with(candidates: int, l2: bool) -> partial:
    return partial(_enhance, candidates, l2)  # one object, so that equal settings compile once


def fields(
    key: PRNGKeyArray, batch: Batch, round_: Any, candidates: int
) -> Float[Array, "candidates n h w c"]:
    """One round's Gaussian fields: of mean zero on each picture, and off its letterbox."""

    def draw(candidate: Array) -> Images:
        keys = batch.keys(jax.random.fold_in(key, round_ * candidates + candidate))
        noise = jax.vmap(partial(jax.random.normal, shape=batch.images.shape[1:]))(keys)
        mean = noise.mean((1, 2, 3), keepdims=True, where=batch.inside > 0)
        return (noise - mean) * batch.inside

    return jax.vmap(draw)(jnp.arange(candidates))


def _enhance(
    candidates: int,
    l2: bool,
    shares: Array,
    key: PRNGKeyArray,
    model: Model,
    batch: Batch,
    eps: Any,
) -> Images:
    labels = jnp.concatenate([batch.labels] * candidates)

    def loss(part: Batch) -> Array:
        with true_float32():
            return task_loss(model(part.images), part.labels)

    def add_worst(deltas: Images, round_: Array) -> tuple[Images, None]:
        tried = deltas[None] + eps * jnp.asarray(shares)[round_] * fields(
            key, batch, round_, candidates
        )
        tried = tried if l2 else jnp.clip(tried, -eps, eps)
        # The candidates join the batch axis, which is the one that the layers are tuned for.
        images = jnp.concatenate(jax.vmap(batch.plus)(tried))
        losses = Batch(images, labels).map(loss, model.micro_batch).reshape(candidates, len(batch))
        return tried[losses.argmax(0), jnp.arange(len(batch))], None

    deltas, _ = lax.scan(add_worst, jnp.zeros(batch.images.shape), jnp.arange(len(shares)))
    return batch.plus(project_each(deltas, batch, eps, l2))
