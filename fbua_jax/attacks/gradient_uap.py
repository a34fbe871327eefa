"""Universal attacks by projected gradient descent on an objective."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax import objectives
from fbua_jax.core.devices import total
from fbua_jax.core.threat import Threat
from fbua_jax.core.types import Attack, Batch, Delta, Info, Model, Models, Shape, State, members
from fbua_jax.errors import require
from fbua_jax.objectives import Objective

type Optimizer = optax.GradientTransformation | None
PAPER_RATE = 0.1
_GENTLE_RATE = 0.01  # the paper's rate crosses the whole budget in one step


def initial_state(
    threat: Threat, key: PRNGKeyArray, shape: Shape, eps: Any = None, random_start: bool = False
) -> State:
    """Make a universal attack's first state: δ is zero, or uniform within the budget."""
    eps = jnp.asarray(threat.eps if eps is None else eps, jnp.float32)
    key, start_key = jax.random.split(key)
    delta = jax.random.uniform(start_key, shape, minval=-eps, maxval=eps)
    return State(delta if random_start else jnp.zeros(shape), eps, key, jnp.zeros((), jnp.int32))


def universal(
    objective: Objective, threat: Threat, optimizer: Optimizer = None, *, random_start: bool = False
) -> Attack:
    """Minimise `objective(model, delta, batch)`, by default with the paper's Adam at rate 0.1."""
    chosen = optax.adam(PAPER_RATE) if optimizer is None else optimizer

    def init(key: PRNGKeyArray, shape: Shape, eps: Any = None) -> State:
        state = initial_state(threat, key, shape, eps, random_start)
        return replace(state, memory=chosen.init(state.delta))

    def step(
        state: State, model: Models, batch: Batch, axis_name: str | None = None
    ) -> tuple[State, Info]:
        loss, gradient = mean_gradient(objective, model, state.delta, batch, axis_name)
        move, memory = chosen.update(gradient, state.memory, state.delta)
        delta = threat.project(state.delta + move, state.eps)
        return replace(state, delta=delta, count=state.count + 1, memory=memory), Info(
            loss, gradient
        )

    return Attack(init, step)


def mean_gradient(
    objective: Objective, model: Models, delta: Delta, batch: Batch, axis_name: str | None = None
) -> tuple[Array, Delta]:
    """The mean loss over all models and all real rows on all devices, and its gradient."""
    ensemble = members(model)
    cleans = batch.clean if isinstance(batch.clean, tuple) else (batch.clean,) * len(ensemble)
    sums = [
        _summed_gradient(objective, member, delta, replace(batch, clean=clean))
        for member, clean in zip(ensemble, cleans, strict=True)
    ]
    loss, gradient = jax.tree.map(lambda *parts: sum(parts), *sums)
    loss, gradient, rows = total((loss, gradient, batch.weights.sum() * len(ensemble)), axis_name)
    return loss / jnp.maximum(rows, 1), gradient / jnp.maximum(rows, 1)


def _summed_gradient(
    objective: Objective, model: Model, delta: Delta, batch: Batch
) -> tuple[Array, Delta]:
    def summed_loss(delta: Delta, part: Batch) -> Array:
        height, width = part.images.shape[1:3]  # a low canvas meets the top of a square δ
        losses = objective(model, delta[:height, :width], part)
        require(
            losses.shape == (len(part),),
            f"An objective must return one loss an image, here {len(part)}; got {losses.shape}.",
        )
        return jnp.where(part.weights > 0, losses, 0).sum()

    parts = batch.chunked(model.micro_batch)
    losses, gradients = lax.map(lambda part: jax.value_and_grad(summed_loss)(delta, part), parts)
    return losses.sum(), gradients.sum(0)


def df_uap(threat: Threat, optimizer: Optimizer = None) -> Attack:
    """Raise the loss of the true class.

    Zhang et al., Understanding Adversarial Examples from the Mutual Influence of Images and
    Perturbations, 2020.
    """
    return universal(objectives.true_class, threat, optimizer)


def cosine_uap(threat: Threat, optimizer: Optimizer = None) -> Attack:
    """Turn the logits away from the clean ones, which needs no labels.

    Zhang et al., Data-Free Universal Adversarial Perturbation and Black-Box Attack, 2021.
    The cosine's gradient is zero at δ = 0, hence the random start.
    """
    return universal(objectives.cosine, threat, optimizer, random_start=True)


def targeted(threat: Threat, target: int, optimizer: Optimizer = None) -> Attack:
    """Send every image to the class `target`."""
    return universal(objectives.toward(target), threat, optimizer or optax.adam(_GENTLE_RATE))


def discriminative(
    threat: Threat, move: Sequence[int], target: int | None = None, optimizer: Optimizer = None
) -> Attack:
    """Fool the classes in `move`, optionally into `target`, and leave the others alone."""
    require(move and target not in move, "Name at least one class to move, and not the target.")
    objective = objectives.selective(move, target)
    attack = universal(objective, threat, optimizer or optax.adam(_GENTLE_RATE))
    return attack._replace(balance=tuple(move))
