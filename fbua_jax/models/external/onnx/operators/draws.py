"""Operators that draw random numbers. Each call has a key of its own, and `seed` is ignored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.external.onnx.operators.rounding import named_type, straight_through
from fbua_jax.models.external.onnx.tensor import Context, Tensor, constant, pointwise


def _draw(sampler: Callable[..., Array], shape: Sequence[int], context: Context) -> Array:
    return jax.vmap(lambda key: sampler(key, tuple(shape)))(context.keys)


def _normal(
    *,
    shape: Sequence[int],
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int = 1,
    seed: float = 0,
    context: Context,
) -> Tensor:
    return Tensor.plain(mean + scale * _draw(jax.random.normal, shape, context), named_type(dtype))


def _uniform(
    *,
    shape: Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: int = 1,
    seed: float = 0,
    context: Context,
) -> Tensor:
    draws = _draw(jax.random.uniform, shape, context)
    return Tensor.plain(low + (high - low) * draws, named_type(dtype))


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw_like(x: Tensor, *, context: Context, **attributes: Any) -> Tensor:
        drawn = draw(shape=x.shape, context=context, **attributes)
        return drawn if "dtype" in attributes else replace(drawn, dtype=x.dtype)

    return draw_like


def _bernoulli(x: Tensor, *, dtype: int = 0, seed: float = 0, context: Context) -> Tensor:
    draws = _uniform(shape=x.shape, context=context)
    ones = pointwise(lambda p, u: straight_through(lambda d: jnp.float32(d > 0), p - u), x, draws)
    wanted = named_type(dtype) if dtype else x.dtype
    return ones.holding(ones.array > 0) if wanted.kind == "b" else replace(ones, dtype=wanted)


def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, context: Context
) -> tuple[Tensor, Tensor]:
    if not constant(training_mode, "training_mode"):
        return x, x.holding(np.ones((1, *x.array.shape[1:]), bool))
    ratio = 0.5 if ratio is None else ratio
    kept = pointwise(jnp.greater_equal, _uniform(shape=x.shape, context=context), ratio)
    return pointwise(lambda x, kept, ratio: x * kept / (1 - ratio), x, kept, ratio), kept


OPERATORS: dict[str, Callable[..., Any]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomNormal": _normal,
    "RandomNormalLike": _like(_normal),
    "RandomUniform": _uniform,
    "RandomUniformLike": _like(_uniform),
}
