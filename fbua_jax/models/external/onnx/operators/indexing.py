"""Operators that pick parts of a tensor, or pad it."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fbua_jax.models.external.onnx.operators.shapes import reshaped
from fbua_jax.models.external.onnx.tensor import (
    Axes,
    Context,
    Tensor,
    Value,
    along,
    axes_of,
    constant,
    each_call,
    refuse_if,
)


def _picked(x: Tensor, axis: int, index: slice | np.ndarray) -> Tensor:
    return along(x, (axis,), lambda array, at: array[*[slice(None)] * at[0], index])


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = constant(starts, "starts"), constant(ends, "ends")
    steps = constant(steps, "steps") or [1] * len(starts)
    axes = range(len(starts)) if axes is None else axes_of(x, axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        x = _picked(x, axis, slice(min(max(start, -length), length), min(end, length), step))
    return x


def _split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> tuple[Tensor, ...]:
    lengths = constant(split, "split") or [-(-x.shape[axis] // context.outputs)] * context.outputs
    bounds = pairwise(accumulate(lengths, initial=0))
    return tuple(_picked(x, axis % x.ndim, slice(*pair)) for pair in bounds)


def _gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    if isinstance(indices, Tensor):
        return each_call(lambda x, i: jnp.take(x, i.astype(int), axis, mode="wrap"), x, indices)
    flat = indices.ravel() % x.shape[axis]
    run = flat.size > 0 and (np.diff(flat) == 1).all()
    picked = _picked(x, axis, slice(int(flat[0]), int(flat[-1]) + 1) if run else flat)
    return reshaped(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    def gather(x: Array, indices: Array) -> Array:
        where: list[Any] = list(np.indices(indices.shape, sparse=True))
        where[axis] = indices.astype(int)
        return jnp.asarray(x)[*where]

    return each_call(gather, x, indices)


def _gather_nd(x: Tensor, indices: Value, *, batch_dims: int = 0) -> Tensor:
    def gather(x: Array, indices: Array) -> Array:
        return jnp.asarray(x)[*jnp.unstack(indices.astype(int), axis=-1)]

    for _ in range(batch_dims):
        gather = jax.vmap(gather)
    return each_call(gather, x, indices)


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    pads, fill = constant(pads, "pads"), np.ravel(constant(value, "constant_value") or 0)[0]
    axes = range(x.ndim) if axes is None else axes_of(x, axes)
    pairs = zip(axes, pads, pads[len(pads) // 2 :], strict=False)
    sides = {axis: (low, high) for axis, low, high in pairs if low or high}
    refuse_if(mode != "constant" and min(pads, default=0) < 0, f"negative pads in mode {mode}")

    def pad(array: Array, at: Axes) -> Array:
        by_position = dict(zip(at, sides.values(), strict=True))
        widths = [by_position.get(position, (0, 0)) for position in range(array.ndim)]
        if mode != "constant":
            return jnp.pad(array, widths, mode)
        return jax.lax.pad(array, jnp.asarray(fill, array.dtype), [(*pair, 0) for pair in widths])

    return along(x, tuple(sides), pad)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
}
