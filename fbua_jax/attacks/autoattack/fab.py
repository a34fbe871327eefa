"""Targeted FAB: walk along the decision boundary towards the clean image.

Croce and Hein, Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack, 2020,
https://arxiv.org/abs/1907.02044.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.attacks.autoattack.search import Best, Flat, Search, chosen
from fbua_jax.core.types import Batch, Images, Model, PerImage
from fbua_jax.settings import Norm

_OVERSHOOT = 1.05
_MOST_BIAS = 0.1  # towards the clean image
_BACKWARD = 0.9  # of the change, which a fooled image keeps
_NEWTON_STEPS = 6


def fab_t(steps: int = 100, targets: int = 9, norm: Norm = "linf") -> PerImage:
    """FAB towards each of the likeliest wrong classes. It counts only within the budget."""
    return partial(_fab, steps, targets, norm == "l2")


def shortest_change(images: Flat, normals: Flat, gaps: Array, l2: bool) -> Flat:
    """Find the shortest δ with `normals` · δ = `gaps` that keeps the images in [0, 1].

    Every pixel moves until it meets 0 or 1, so the product is concave and piecewise linear in the
    distance moved. Newton's method solves that without the paper's sort.
    """
    scale = jnp.maximum(abs(normals).max(1, keepdims=True), 1e-30)
    weights, needed = abs(normals) / scale, abs(gaps[:, None]) / scale
    signs = jnp.sign(normals) * jnp.sign(gaps[:, None])
    room, speed = jnp.where(signs > 0, 1 - images, images), weights if l2 else 1

    def refine(_: int, time: Array) -> Array:
        reached = (weights * jnp.minimum(time * speed, room)).sum(1, keepdims=True)
        slope = jnp.where(time * speed < room, weights * speed, 0).sum(1, keepdims=True)
        return time + jnp.where(slope > 0, (needed - reached) / slope, 0)

    time = lax.fori_loop(0, _NEWTON_STEPS, refine, jnp.zeros_like(needed))
    return signs * jnp.minimum(time * speed, room)


def _fab(
    steps: int, targets: int, l2: bool, key: PRNGKeyArray, model: Model, batch: Batch, eps: Any
) -> Images:
    search = Search.of(model, batch, eps, l2)
    clean = search.clean

    def step(target: Array, _: Array, best: Best, point: Flat) -> tuple[Best, Flat]:
        def total(images: Flat) -> tuple[Array, tuple[Array, Array]]:
            lead = search.lead(logits := search.scores(images), target)
            return lead.sum(), (lead, search.margins(logits))

        normals, (lead, margins) = jax.grad(total, has_aux=True)(point)
        normals, deltas = jnp.nan_to_num(normals), point - clean
        fits = search.length(deltas)[:, 0] <= search.radius
        best = search.kept(best, point, jnp.where(fits, margins, jnp.inf))
        # The plane found here serves after the backward step too, which saves a pass.
        images = chosen(margins < 0, clean + _BACKWARD * deltas, point)
        near, far = (
            shortest_change(start, normals, (normals * (point - start)).sum(1) - lead, l2)
            for start in (images, clean)
        )
        short, long = search.length(near), search.length(far)
        bias = jnp.minimum(short / (short + long + 1e-12), _MOST_BIAS)
        images = (1 - bias) * (images + _OVERSHOOT * near) + bias * (clean + _OVERSHOOT * far)
        return best, images.clip(0, 1)

    def run(_: Array, target: Array, best: Best) -> Best:
        return search.repeat(steps + 1, partial(step, target), best, clean)

    found = search.for_each_target(targets, run).images
    # These lie close to the boundary, so they are rounded away from the clean image.
    levels = jnp.sign(found - clean) * jnp.ceil(abs(found - clean) * 255)
    found = jnp.where(search.on_grid, search.project(clean + levels / 255), found)
    return found.reshape(batch.images.shape)
