"""What AutoAttack's searches share: the images' budgets, their margins, and when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from fbua_jax.core.devices import true_float32
from fbua_jax.core.threat import is_eight_bit, is_whole_levels
from fbua_jax.core.types import Batch, Model

type Flat = Float[Array, "n pixels"]

_SLACK = 0.02  # of the clean margin: so far past the boundary, rounding cannot bring an image back


class Best(NamedTuple):
    """For each image, the change within the budget that has left the lowest margin."""

    images: Flat
    margins: Float[Array, " n"]


class Search(NamedTuple):
    """A batch under attack, its images flattened."""

    scores: Callable[[Flat], Array]
    clean: Flat
    logits: Array  # of the clean images
    is_label: Bool[Array, "n classes"]
    goals: Float[Array, " n"]  # the margins below which images are done
    radius: Array  # the budget as a length: the largest change, or the Euclidean norm
    l2: bool
    on_grid: Bool[Array, "n 1"]  # whether an image and the budget are whole grey levels

    @classmethod
    def of(cls, model: Model, batch: Batch, eps: Any, l2: bool) -> Self:
        def scores(flat: Flat) -> Array:
            with true_float32():  # layers that were frozen in bfloat16 keep to that
                return model(flat.reshape(batch.images.shape)).logits

        clean = jnp.reshape(batch.images, (len(batch), -1))
        logits = scores(clean)
        is_label = jax.nn.one_hot(batch.labels, logits.shape[1], dtype=bool)
        goals = jnp.where(batch.weights > 0, -_SLACK * abs(_margins(logits, is_label)), jnp.inf)
        radius = eps * clean.shape[1] ** 0.5 if l2 else eps
        on_grid = jax.vmap(is_eight_bit)(clean)[:, None] & is_whole_levels(eps) & (not l2)
        return cls(scores, clean, logits, is_label, goals, radius, l2, on_grid)

    @property
    def start(self) -> Best:
        return Best(self.clean, self.margins(self.logits))

    def margins(self, logits: Array) -> Array:
        return _margins(logits, self.is_label)

    def lead(self, logits: Array, target: Array) -> Array:
        """The score of each image's target minus that of its label."""
        is_target = jax.nn.one_hot(target, logits.shape[1], dtype=bool)
        return logits.sum(1, where=is_target) - logits.sum(1, where=self.is_label)

    def length(self, deltas: Flat) -> Float[Array, "n 1"]:
        return jnp.linalg.vector_norm(deltas, axis=1, keepdims=True, ord=2 if self.l2 else jnp.inf)

    def project(self, images: Flat) -> Flat:
        """Bring images within the budget, and then within [0, 1]."""
        deltas = images - self.clean
        if self.l2:
            deltas *= jnp.minimum(self.radius / jnp.maximum(self.length(deltas), 1e-30), 1)
        return (self.clean + deltas.clip(-self.radius, self.radius)).clip(0, 1)

    def kept(self, best: Best, images: Flat, margins: Array) -> Best:
        """Keep the images that do better. One that is done stays, whatever else its batch holds."""
        better = (margins < best.margins) & (best.margins >= self.goals)
        return Best(*chosen(better, (images, margins), tuple(best)))

    def repeat[T](
        self, count: Any, step: Callable[[Array, Best, T], tuple[Best, T]], best: Best, state: T
    ) -> Best:
        """Take `count` steps, or fewer if all the images are done before."""

        def goes_on(carry: tuple[Array, Best, T]) -> Array:
            return (carry[0] < count) & (carry[1].margins >= self.goals).any()

        def body(carry: tuple[Array, Best, T]) -> tuple[Array, Best, T]:
            return carry[0] + 1, *step(*carry)

        return lax.while_loop(goes_on, body, (jnp.int32(0), best, state))[1]

    def for_each_target(self, count: Any, run: Callable[[Array, Array, Best], Best]) -> Best:
        """Call `run(rank, targets, best)` for each image's `count` likeliest wrong classes."""
        ranked = jnp.argsort(jnp.where(self.is_label, jnp.inf, -self.logits))
        return self.repeat(
            jnp.minimum(count, ranked.shape[1] - 1),
            lambda rank, best, _: (run(rank, ranked[:, rank], best), None),
            self.start,
            None,
        )


def _margins(logits: Array, is_label: Array) -> Array:
    return logits.sum(1, where=is_label) - logits.max(1, where=~is_label, initial=-jnp.inf)


def chosen[T](rows: Bool[Array, " n"], new: T, old: T) -> T:
    """Take those rows of each array from `new`, and the rest from `old`."""
    return jax.tree.map(
        lambda x, y: jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), new, old
    )


def unit(x: Array, axis: Any = -1) -> Array:
    """Scale to a Euclidean norm of one. Zero stays zero."""
    x = x / jnp.maximum(abs(x).max(axis, keepdims=True), 1e-30)  # a tiny gradient's square is 0
    return x / jnp.maximum(jnp.sqrt((x**2).sum(axis, keepdims=True)), 1)
