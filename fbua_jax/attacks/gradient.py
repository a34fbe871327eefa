"""Per-image attacks that follow the gradient of the loss. All four are one loop.

Their settings are leaves of a `Partial`, so they also share one compiled program.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.threat import project_each, rms
from fbua_jax.core.types import Batch, Images, Model, Output, PerImage
from fbua_jax.losses import task_loss
from fbua_jax.settings import Norm

type Loss = Callable[[Output, Array], Array]  # of each image, given the labels


class Steps(NamedTuple):
    steps: int
    step_size: float  # a share of the budget
    l2: bool
    start: float = 0.0  # the share of the budget over which the start is drawn
    momentum: float = 0.0
    decay: float = 0.0  # the share of its size that the step loses by the end


def fgsm(norm: Norm = "linf") -> PerImage:
    """One step of the whole budget.

    Goodfellow et al., Explaining and Harnessing Adversarial Examples, 2015.
    """
    return Partial(ascend, Steps(1, 1.0, norm == "l2"))


def bim(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Several steps from the clean image.

    Kurakin et al., Adversarial Examples in the Physical World, 2017.
    """
    return Partial(ascend, Steps(steps, 2.5 / steps, norm == "l2"))


def pgd(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Several steps from a random start.

    Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, 2018.
    """
    return Partial(ascend, Steps(steps, 2.5 / steps, norm == "l2", start=1.0))


def mi_fgsm(steps: int = 10, norm: Norm = "linf") -> PerImage:
    """Several steps with momentum.

    Dong et al., Boosting Adversarial Attacks with Momentum, 2018.
    """
    return Partial(ascend, Steps(steps, 1 / steps, norm == "l2", momentum=1.0))


def loss_gradient(model: Model, batch: Batch, images: Images, loss: Loss = task_loss) -> Images:
    """The gradient of each image's loss by its pixels, and zero on the letterbox."""
    return jax.grad(lambda x: loss(model(x), batch.labels).sum())(images) * batch.inside


def ascend(
    settings: Steps, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any, loss: Loss = task_loss
) -> Images:
    """Raise the loss within the budget."""

    def within_budget(deltas: Images) -> Images:
        return batch.plus(project_each(deltas * batch.inside, batch, eps, settings.l2))

    def step(done: int, carry: tuple[Images, Images]) -> tuple[Images, Images]:
        images, velocity = carry
        gradient = loss_gradient(model, batch, images, loss)
        length = jnp.abs(gradient).sum((1, 2, 3), keepdims=True)
        velocity = settings.momentum * velocity + _divide(gradient, length)
        move = jnp.where(settings.l2, _divide(velocity, rms(velocity, batch)), jnp.sign(velocity))
        size = settings.step_size * (1 - settings.decay * done / settings.steps)
        return within_budget(images + size * eps * move - batch.images), velocity

    shape = batch.images.shape[1:]
    noise = jax.vmap(lambda key: jax.random.uniform(key, shape, minval=-1))(batch.keys(key))
    first = within_budget(settings.start * eps * noise), jnp.zeros_like(noise)
    return lax.fori_loop(0, settings.steps, step, first)[0]


def _divide(x: Array, length: Array) -> Array:
    return x / jnp.where(length > 0, length, 1)
