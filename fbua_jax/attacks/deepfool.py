"""DeepFool (Moosavi-Dezfooli et al., 2016), and the universal attack built on it (2017)."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.attacks.gradient_uap import initial_state
from fbua_jax.core.threat import Threat, perturb
from fbua_jax.core.types import Attack, Batch, Delta, Info, Models, Shape, State, members

_CANDIDATES = 10  # the label and its closest rivals
_NUDGE = 1e-4  # added to each distance, so that a point on the boundary still moves


def deepfool(
    model: Models, image: Delta, label: Array, steps: Any = 10, overshoot: float = 0.02
) -> Delta:
    """About the smallest L2 change that moves one image off `label`; zero if it is off already."""

    def logits(x: Delta) -> Array:
        return jnp.mean(jnp.stack([member(x[None]).logits[0] for member in members(model)]), 0)

    def moved(path: Delta) -> Delta:
        return jnp.clip(image + (1 + overshoot) * path, 0, 1)

    def advance(carry: tuple[Delta, Array, Array]) -> tuple[Delta, Array, Array]:
        path, count, _ = carry
        scores, pull_back = jax.vjp(logits, moved(path))
        holds = scores.argmax() == label

        def to_nearest_boundary() -> Delta:
            is_label = jax.nn.one_hot(label, len(scores))
            others = jnp.where(is_label > 0, -jnp.inf, scores)
            gaps, rivals = lax.top_k(others - scores[label], min(_CANDIDATES, len(scores)) - 1)
            (normals,) = jax.vmap(pull_back)(jax.nn.one_hot(rivals, len(scores)) - is_label[None])
            lengths = jnp.sqrt((normals**2).sum((1, 2, 3))) + 1e-8
            distances = jnp.abs(gaps) / lengths
            nearest = distances.argmin()
            return path + (distances[nearest] + _NUDGE) / lengths[nearest] * normals[nearest]

        return lax.cond(holds, to_nearest_boundary, lambda: path), count + 1, holds

    first = jnp.zeros_like(image), jnp.array(0), jnp.array(True)
    path, _, _ = lax.while_loop(lambda carry: carry[2] & (carry[1] < steps), advance, first)
    return moved(path) - image


def deepfool_uap(threat: Threat, steps: int = 10, overshoot: float = 0.02) -> Attack:
    """Take images in turn, add each one's DeepFool step to δ, and project.

    The loss reported is the share of images that δ had not fooled when their turn came.
    """

    def init(key: PRNGKeyArray, shape: Shape, eps: Any = None) -> State:
        return initial_state(threat, key, shape, eps)

    def step(
        state: State, model: Models, batch: Batch, axis_name: str | None = None
    ) -> tuple[State, Info]:
        rows = batch.images, batch.labels, batch.weights
        if axis_name is not None:
            rows = lax.all_gather(rows, axis_name, tiled=True)

        def visit(delta: Delta, row: tuple[Array, Array, Array]) -> tuple[Delta, Array]:
            image, label, weight = row
            limit = jnp.where(weight > 0, steps, 0)
            change = deepfool(model, perturb(image[None], delta)[0], label, limit, overshoot)
            return threat.project(delta + change, state.eps), change.any()

        delta, unfooled = lax.scan(visit, state.delta, rows)
        share = unfooled.sum() / jnp.maximum(rows[2].sum(), 1)
        return replace(state, delta=delta, count=state.count + 1), Info(share)

    return Attack(init, step, goal=0.8, replicated=True)
