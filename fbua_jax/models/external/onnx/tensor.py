"""The values that flow through an ONNX graph in JAX.

The graph is run at one small batch size, and every tensor has a hidden first axis that counts such
calls. So any number of images can be given, whatever batch the file fixes. A tensor also knows the
order of its axes in memory, so a transpose moves nothing until an operator needs another order.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.types import Shape

Axes = tuple[int, ...]
FLOAT = np.dtype(np.float32)


class UnsupportedError(Exception):
    """The graph needs something that we lack. The message names it."""


@dataclass(frozen=True)
class Tensor:
    """An array with its ONNX shape and type.

    Numbers of every type are held as float32, so that gradients pass through integers too.
    """

    array: Any  # [calls, *(shape[axis] for axis in order)]; calls is 1 if all calls share it
    order: Axes  # axes of length 1 are left out
    shape: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any, shape: Sequence[int], order: Iterable[int], dtype: np.dtype) -> Self:
        """From an array whose first axis counts calls, and whose other axes lie in `order`."""
        order = tuple(axis for axis in order if shape[axis] != 1)
        squeezed = array.reshape(len(array), *(shape[axis] for axis in order))
        return cls(squeezed, order, tuple(shape), np.dtype(bool) if array.dtype == bool else dtype)

    @classmethod
    def plain(cls, array: Any, dtype: np.dtype = FLOAT) -> Self:
        """From [calls, *shape]."""
        return cls.of(array, array.shape[1:], range(array.ndim - 1), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def calls(self) -> int:
        return len(self.array)

    def laid_out(self, order: Iterable[int] | None = None) -> Any:
        """The array with its axes in `order`, by default ONNX's, after the axis of calls."""
        order = tuple(range(self.ndim) if order is None else order)
        moved = (self.order.index(axis) + 1 for axis in order if self.shape[axis] != 1)
        return self.array.transpose(0, *moved).reshape(self.calls, *(self.shape[a] for a in order))

    def order_with(self, axes: Iterable[int]) -> Axes:
        """The order in memory, with `axes` in it even where their length is 1."""
        return *(axis for axis in axes if axis not in self.order), *self.order

    def holding(self, array: Array | np.ndarray) -> Self:
        """Other values in the same layout."""
        return self.of(array, self.shape, self.order, self.dtype)

    def with_rank(self, rank: int) -> Self:
        """With leading axes of length 1 added, as broadcasting adds them."""
        added = rank - self.ndim
        order = tuple(axis + added for axis in self.order)
        return replace(self, order=order, shape=(1,) * added + self.shape)


type Value = Tensor | np.ndarray  # the latter is a constant, in the file's own type


class Context(NamedTuple):
    """What an operator with an argument called `context` is told."""

    opset: int
    outputs: int = 1
    tuned: bool = False
    keys: PRNGKeyArray | None = None  # one for each call
    # Given a kernel and a tile size, returns Winograd's form of the kernel if one is kept.
    transformed: Callable[[Array, int], Array | None] = lambda kernel, tile: None


def refuse_if(condition: object, what: str) -> None:
    if condition:
        raise UnsupportedError(what)


def checked_type(dtype: Any) -> np.dtype:
    """`dtype`, unless it is one of those that NumPy itself lacks, or no number."""
    dtype = np.dtype(dtype)
    refuse_if(dtype.kind not in "biuf" or dtype.isbuiltin == 2, f"the type {dtype}")
    return dtype


def tensor(value: Value | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    dtype = checked_type(array.dtype)
    with np.errstate(over="ignore"):
        return Tensor.plain((array if dtype.kind == "b" else array.astype(FLOAT))[None], dtype)


def constant(value: Any, name: str) -> Any:
    """An input or attribute that fixes a shape, as Python numbers. None stays None."""
    refuse_if(isinstance(value, Tensor), f"`{name}` that depends on the image")
    return None if value is None else np.asarray(value).tolist()


def axes_of(x: Tensor, axes: Any) -> Axes:
    """`axes` counted from the front."""
    return tuple(int(axis) % x.ndim for axis in np.ravel(constant(axes, "axes")))


def pointwise(function: Callable[..., Array], *values: Value | float, typed_by: int = 0) -> Tensor:
    """Broadcast `function` over the values, in the layout of the largest."""
    shape = np.broadcast_shapes(*(tensor(value).shape for value in values))
    tensors = [tensor(value).with_rank(len(shape)) for value in values]
    largest = max(tensors, key=lambda x: x.calls * math.prod(x.shape))
    order = largest.order_with(axis for axis, length in enumerate(shape) if length != 1)
    result = function(*(x.laid_out(order) for x in tensors))
    return Tensor.of(result, shape, order, tensors[typed_by].dtype)


def along(x: Tensor, axes: Axes, function: Callable[[Array, Axes], Array]) -> Tensor:
    """Apply `function(array, positions of axes)` without moving `x`. Lengths may change."""
    order = x.order_with(axes)
    result = function(x.laid_out(order), tuple(order.index(axis) + 1 for axis in axes))
    lengths = dict(zip(order, result.shape[1:], strict=True))
    return Tensor.of(result, [lengths.get(axis, 1) for axis in range(x.ndim)], order, x.dtype)


def each_call(function: Callable[..., Array], *values: Value) -> Tensor:
    """Apply a function of arrays in ONNX's own layout."""
    tensors = list(map(tensor, values))
    calls = max(x.calls for x in tensors)
    mapped = jax.vmap(function, [0 if x.calls == calls else None for x in tensors])
    arrays = [x.laid_out() if x.calls == calls else x.laid_out()[0] for x in tensors]
    return Tensor.plain(mapped(*arrays), tensors[0].dtype)
