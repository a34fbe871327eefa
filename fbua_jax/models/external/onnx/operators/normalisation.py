"""Normalisation layers, as they run at inference."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fbua_jax.models import ops
from fbua_jax.models.external.onnx.operators.reductions import root
from fbua_jax.models.external.onnx.operators.shapes import along_axis, reshaped
from fbua_jax.models.external.onnx.tensor import (
    Axes,
    Context,
    Tensor,
    Value,
    along,
    axes_of,
    pointwise,
    refuse_if,
)
from fbua_jax.models.ops.windows import taps_along


def _affine(x: Tensor, scale: Value, bias: Value | float) -> Tensor:
    return pointwise(lambda x, scale, bias: x * scale + bias, x, scale, bias)


def _by_channel(x: Tensor, scale: Value, bias: Value) -> Tensor:
    return _affine(x, along_axis(scale, 1, x.ndim), along_axis(bias, 1, x.ndim))


def _standardised(
    x: Tensor, first: int, epsilon: float, context: Context
) -> tuple[Tensor, Tensor, Tensor]:
    """Over the axes from `first` on. Also returns the mean and the inverse deviation."""
    axes = tuple(range(x.ndim)[first:])
    mean = along(x, axes, lambda array, at: array.mean(at, keepdims=True))
    centred = pointwise(jnp.subtract, x, mean)
    inverse = _inverse_rms(centred, axes, epsilon)
    if context.tuned:
        return along(x, axes, lambda array, at: ops.standardise(array, at, epsilon)), mean, inverse
    return pointwise(jnp.multiply, centred, inverse), mean, inverse


def _inverse_rms(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    return along(x, axes, lambda x, at: lax.rsqrt(jnp.square(x).mean(at, keepdims=True) + epsilon))


def _batch(
    x: Tensor,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    refuse_if(training_mode, "training_mode=1")
    refuse_if(not spatial, "spatial=0")
    gain = pointwise(lambda scale, variance: scale * lax.rsqrt(variance + epsilon), scale, variance)
    return _by_channel(x, gain, pointwise(lambda b, m, g: b - m * g, bias, mean, gain))


def _instance(
    x: Tensor, scale: Value, bias: Value, *, epsilon: float = 1e-5, context: Context
) -> Tensor:
    return _by_channel(_standardised(x, 2, epsilon, context)[0], scale, bias)


def _group(
    x: Tensor,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Tensor:
    grouped = reshaped(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    if context.opset < 21:  # then each group had one scale and bias
        return reshaped(_instance(grouped, scale, bias, epsilon=epsilon, context=context), x.shape)
    return _by_channel(
        reshaped(_standardised(grouped, 2, epsilon, context)[0], x.shape), scale, bias
    )


def _layer(
    x: Tensor,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> tuple[Tensor, Tensor, Tensor]:
    standard, mean, inverse = _standardised(x, axis, epsilon, context)
    return _affine(standard, scale, 0.0 if bias is None else bias), mean, inverse


def _rms(
    x: Tensor, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    inverse = _inverse_rms(x, tuple(range(x.ndim)[axis:]), epsilon)
    return pointwise(lambda x, inverse, scale: x * inverse * scale, x, inverse, scale)


def _lp(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    def normalise(array: Array, at: Axes) -> Array:
        total = (jnp.abs(array) ** p).sum(at, keepdims=True)
        return array / jnp.where(total == 0, 1, root(total) if p == 2 else total)

    return along(x, axes_of(x, axis), normalise)


def _local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def normalise(array: Array, at: Axes) -> Array:
        sides = [((size - 1) // 2, size // 2) if i in at else (0, 0) for i in range(array.ndim)]
        total = reduce(jnp.add, taps_along(jnp.pad(array**2, sides), at[0], size, 1))
        return array / (bias + alpha / size * total) ** beta

    return along(x, (1,), normalise)


OPERATORS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": _instance,
    "LRN": _local_response,
    "LayerNormalization": _layer,
    "LpNormalization": _lp,
    "RMSNormalization": _rms,
}
