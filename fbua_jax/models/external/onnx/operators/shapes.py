"""Operators that rearrange a tensor. Each keeps as much of its layout in memory as it can."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fbua_jax.models.external.onnx.tensor import (
    Tensor,
    Value,
    along,
    axes_of,
    constant,
    pointwise,
    tensor,
)


def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    perm = list(reversed(range(x.ndim)) if perm is None else perm)
    shape = tuple(x.shape[axis] for axis in perm)
    return replace(x, order=tuple(map(perm.index, x.order)), shape=shape)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` in another shape. Only axes that are merged are moved, to lie side by side."""
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"{list(x.shape)} does not fit the shape {list(shape)}")
    if 0 in shape:
        return Tensor.plain(x.array.reshape(x.calls, *shape), x.dtype)
    groups = sorted(_groups(x.shape, shape), key=lambda group: x.order.index(group[0][-1]))
    before, after = ([axis for group in groups for axis in group[side]] for side in (0, 1))
    return Tensor.of(x.laid_out(before), shape, after, x.dtype)


def _groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes in two shapes that hold the same values."""
    shapes = before, after
    left = [[axis for axis, length in enumerate(shape) if length != 1] for shape in shapes]
    groups = []
    while left[0]:
        group: tuple[list[int], list[int]] = [], []
        sizes = [1, 1]
        while not group[0] or sizes[0] != sizes[1]:
            side = sizes[1] < sizes[0]
            group[side].append(left[side].pop(0))
            sizes[side] *= shapes[side][group[side][-1]]
        groups.append(group)
    return groups


def along_axis(vector: Value, axis: int, rank: int) -> Tensor:
    """A vector as a tensor of `rank` axes that lies along `axis`."""
    return reshaped(tensor(vector), [vector.shape[0] if a == axis else 1 for a in range(rank)])


def _reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    asked = constant(shape, "shape")
    lengths = [n or (0 if allowzero else x.shape[axis]) for axis, n in enumerate(asked)]
    return reshaped(x, [math.prod(x.shape) // -math.prod(lengths) if n < 0 else n for n in lengths])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    dropped = set(range(x.ndim)) - set(x.order) if axes is None else axes_of(x, axes)
    return reshaped(x, [length for axis, length in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    added = np.ravel(constant(axes, "axes")).tolist()
    return reshaped(x, np.expand_dims(np.broadcast_to(0, x.shape), added).shape)


def _expand(x: Tensor, shape: Any) -> Tensor:
    blank = np.zeros(constant(shape, "shape"), bool)
    return pointwise(lambda array, blank: jnp.broadcast_arrays(array, blank)[0], x, blank)


def _tile(x: Tensor, repeats: Any) -> Tensor:
    counts = constant(repeats, "repeats")
    axes = tuple(axis for axis, count in enumerate(counts) if count != 1)
    repeated = [1, *(counts[axis] for axis in x.order_with(axes))]
    return along(x, axes, lambda array, _: jnp.tile(array, repeated))


def _concat(*values: Value, axis: int) -> Tensor:
    parts = list(map(tensor, values))
    largest, calls = max(parts, key=lambda x: x.array.size), max(x.calls for x in parts)
    axes = axes_of(largest, axis)
    arrays = [x.laid_out(largest.order_with(axes)) for x in parts]
    arrays = [jnp.broadcast_to(array, (calls, *array.shape[1:])) for array in arrays]
    return along(largest, axes, lambda _, at: jnp.concatenate(arrays, at[0]))


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, depth, height, width), b = x.shape, blocksize
    channels = depth // b**2
    if mode == "DCR":
        x = transpose(reshaped(x, (n, b, b, channels, height, width)), perm=(0, 3, 4, 1, 5, 2))
    else:
        x = transpose(reshaped(x, (n, channels, b, b, height, width)), perm=(0, 1, 4, 2, 5, 3))
    return reshaped(x, (n, channels, height * b, width * b))


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, height, width), b = x.shape, blocksize
    x = reshaped(x, (n, channels, height // b, b, width // b, b))
    x = transpose(x, perm=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshaped(x, (n, channels * b**2, height // b, width // b))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": flatten,
    "Reshape": _reshape,
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(math.prod(x.shape), np.int64),
    "SpaceToDepth": _space_to_depth,
    "Squeeze": squeeze,
    "Tile": _tile,
    "Transpose": transpose,
    "Unsqueeze": _unsqueeze,
}
