"""Rounding, casts and quantisation, with straight-through gradients.

Bengio, Léonard and Courville, Estimating or Propagating Gradients Through Stochastic Neurons, 2013,
https://arxiv.org/abs/1308.3432. A rounding's slope is taken as 1; a saturated value's stays 0.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from onnx.helper import tensor_dtype_to_np_dtype

from fbua_jax.models.external.onnx.operators.shapes import along_axis
from fbua_jax.models.external.onnx.tensor import (
    Tensor,
    Value,
    along,
    checked_type,
    pointwise,
    refuse_if,
    tensor,
)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def straight_through(rounding: Callable[[Array], Array], x: Array) -> Array:
    return rounding(x)


straight_through.defjvp(lambda rounding, values, moves: (rounding(*values), *moves))


def clamp(x: Array, low: Any, high: Any) -> Array:
    """`jnp.clip` with a slope of 1 at the bounds, where black and white pixels lie."""
    x = jnp.where(x < low, low, x)
    return jnp.where(x > high, high, x)


def to_integers(x: Tensor) -> Tensor:
    """If `x` has an integer type, truncate it and wrap it around as that type does."""
    if x.dtype.kind not in "iu":
        return x
    limits = np.iinfo(x.dtype)

    def truncate(array: Array) -> Array:
        whole = jnp.trunc(array)
        return whole if limits.bits > 16 else (whole - limits.min) % 2**limits.bits + limits.min

    return x.holding(straight_through(truncate, x.array))


def named_type(code: int) -> np.dtype:
    return checked_type(tensor_dtype_to_np_dtype(code))


def _converted(x: Tensor, dtype: np.dtype) -> Tensor:
    if dtype.kind == "b":
        return x.holding(x.array != 0)
    return to_integers(replace(x, array=x.array.astype(np.float32), dtype=dtype))


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, named_type(to))


def _cast_like(x: Tensor, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, checked_type(like.dtype))


def _per_axis(value: Value | None, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, in a shape that broadcasts against `x`."""
    value = tensor(0.0 if value is None else value)
    if not value.order:
        return replace(value, shape=())
    axis %= x.ndim
    if not block_size:
        return along_axis(value, axis, x.ndim)
    blocks = np.arange(x.shape[axis]) // block_size
    return along(value, (axis,), lambda array, at: jnp.take(array, blocks, at[0]))


def _quantize(
    x: Tensor,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    refuse_if(precision > 1, f"precision={precision}")
    dtype = named_type(output_dtype or 2) if zero is None else checked_type(zero.dtype)
    limits = np.iinfo(dtype)

    def levels(x: Array, scale: Array, zero: Array) -> Array:
        bounded = clamp(x / scale, limits.min - zero, limits.max - zero)
        return straight_through(jnp.round, bounded) + zero

    parameters = (_per_axis(value, x, axis, block_size) for value in (scale, zero))
    return replace(pointwise(levels, x, *parameters), dtype=dtype)


def _dequantize(
    x: Tensor,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    parameters = (_per_axis(value, x, axis, block_size) for value in (scale, zero))
    values = pointwise(lambda x, scale, zero: (x - zero) * scale, x, *parameters, typed_by=1)
    return replace(values, dtype=named_type(output_dtype)) if output_dtype else values


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    flat = lax.stop_gradient(x.array).reshape(x.calls, -1)
    low, high = flat.min(1, initial=0), flat.max(1, initial=0)
    step = jnp.where(high > low, (high - low) / lax.optimization_barrier(np.float32(255)), 1)
    scale, zero = Tensor.plain(step), Tensor.plain(jnp.round(-low / step), np.dtype(np.uint8))
    return _quantize(x, scale, zero), scale, zero


def _rounding(function: Callable[[Array], Array]) -> Callable[[Tensor], Tensor]:
    return lambda x: x.holding(straight_through(function, x.array))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "CastLike": _cast_like,
    "Ceil": _rounding(jnp.ceil),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Floor": _rounding(jnp.floor),
    "QuantizeLinear": _quantize,
    "Round": _rounding(jnp.round),
}
