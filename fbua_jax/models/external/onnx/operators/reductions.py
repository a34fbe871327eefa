"""Sums, extremes and softmax along axes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.external.onnx.operators.shapes import squeeze
from fbua_jax.models.external.onnx.tensor import Axes, Context, Tensor, along, axes_of, constant

Reduction = Callable[..., Array]  # called as NumPy's are


def _reduce(
    function: Reduction,
    x: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = axes_of(x, constant(axes, "axes") or range(0 if noop_with_empty_axes else x.ndim))
    reduced = along(x, axes, partial(function, keepdims=True))
    return reduced if keepdims else squeeze(reduced, axes)


def _globally(function: Reduction, x: Tensor) -> Tensor:
    return _reduce(function, x, range(2, x.ndim))


def _extreme(function: Reduction, sign: int, x: Array, axes: Axes, keepdims: bool) -> Array:
    empty = sign < 0 if x.dtype == bool else -sign * np.inf
    return function(x, axes, keepdims=keepdims, initial=None if x.size else empty)


def _sum_of(inner: Callable[[Array], Array], outer: Callable[[Array], Array]) -> Reduction:
    return lambda x, axes, keepdims: outer(inner(x).sum(axes, keepdims=keepdims))


def root(x: Array) -> Array:
    """A square root whose slope at zero is 0, or one black pixel would make a gradient NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _position(
    function: Reduction, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    def find(array: Array, at: Axes, keepdims: bool) -> Array:
        index = function(jnp.flip(array, at) if select_last_index else array, *at, keepdims=True)
        return jnp.float32(x.shape[axis] - 1 - index if select_last_index else index)

    return replace(_reduce(find, x, [axis], keepdims=keepdims), dtype=np.dtype(np.int64))


def _softmax(
    function: Reduction, x: Tensor, *, axis: int | None = None, context: Context
) -> Tensor:
    if context.opset >= 13:
        return along(x, axes_of(x, -1 if axis is None else axis), function)
    return along(x, tuple(range(x.ndim)[1 if axis is None else axis :]), function)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": _sum_of(jnp.abs, jnp.asarray),
    "ReduceL2": _sum_of(jnp.square, root),
    "ReduceLogSum": _sum_of(jnp.asarray, jnp.log),
    "ReduceLogSumExp": jax.nn.logsumexp,
    "ReduceMax": partial(_extreme, jnp.max, 1),
    "ReduceMean": jnp.mean,
    "ReduceMin": partial(_extreme, jnp.min, -1),
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": _sum_of(jnp.square, jnp.asarray),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "ArgMax": partial(_position, jnp.argmax),
    "ArgMin": partial(_position, jnp.argmin),
    "GlobalAveragePool": partial(_globally, jnp.mean),
    "GlobalMaxPool": partial(_globally, jnp.max),
    "LogSoftmax": partial(_softmax, jax.nn.log_softmax),
    "Softmax": partial(_softmax, jax.nn.softmax),
}
