"""Pure losses, one value an image. Attacks minimise their mean over the real rows of a batch."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from fbua_jax.core.types import Batch, Delta, Model
from fbua_jax.errors import require
from fbua_jax.losses import Losses, task_loss

Objective = Callable[[Model, Delta, Batch], Losses]
Strength = Callable[[Array], Losses]  # of one layer's activations

_TINY = 1e-12  # keeps roots and logarithms finite on zero logits and dead layers


def true_class(model: Model, delta: Delta, batch: Batch) -> Losses:
    """Minus the cross-entropy of the label, or minus a detector's loss."""
    return -task_loss(model(batch.plus(delta[None])), batch.labels)


def cosine(model: Model, delta: Delta, batch: Batch) -> Losses:
    """The cosine between clean and perturbed logits."""
    clean = model(batch.images).logits if batch.clean is None else batch.clean
    logits = model(batch.plus(delta[None])).logits
    return (clean * logits).sum(-1) / (euclidean(clean) * euclidean(logits))


def toward(target: int) -> Objective:
    """The cross-entropy of one class, whatever the label."""

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        logits = model(batch.plus(delta[None])).logits
        _check_classes([target], logits)
        labels = jnp.full(len(batch), target)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    return objective


def selective(move: Sequence[int], target: int | None = None) -> Objective:
    """Push the classes in `move` off their label, or onto `target`, and hold the others on theirs.

    Both terms are bounded below, so neither group can buy its loss with the other's.
    """

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        logits = model(batch.plus(delta[None])).logits
        _check_classes([*move, target or 0], logits)
        classes = jnp.arange(logits.shape[-1])[None]
        is_label = classes == batch.labels[:, None]
        elsewhere = ~is_label if target is None else classes == target
        wanted = jnp.where(jnp.isin(batch.labels, jnp.array(move))[:, None], elsewhere, is_label)
        return jax.nn.logsumexp(logits, -1) - jax.nn.logsumexp(logits, -1, where=wanted)

    return objective


def spurious(strength: Strength, on_images: bool) -> Objective:
    """Minus the log of the product of every layer's `strength`, on δ alone or on images plus δ."""

    def objective(model: Model, delta: Delta, batch: Batch) -> Losses:
        features = model(batch.plus(delta[None]) if on_images else delta[None]).features
        require(features, "fff and gd_uap need a model that lists its activations as features.")
        return -jnp.stack([jnp.log(strength(layer) + _TINY) for layer in features]).sum(0)

    return objective


def mean_activation(layer: Array) -> Losses:
    return jnp.abs(layer).reshape(len(layer), -1).mean(1)


def euclidean(layer: Array) -> Losses:
    return jnp.sqrt((layer**2).reshape(len(layer), -1).sum(1) + _TINY)


def _check_classes(labels: Sequence[int], logits: Array) -> None:
    classes = logits.shape[-1]
    require(
        all(0 <= label < classes for label in labels),
        f"The model's classes are 0 to {classes - 1}; got {list(labels)}.",
    )
