"""Convolution and pooling, with channels last in memory."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.models import ops
from fbua_jax.models.external.onnx.operators.shapes import along_axis
from fbua_jax.models.external.onnx.tensor import Axes, Context, Tensor, Value, pointwise, tensor
from fbua_jax.models.ops.windows import pad, unfused


class Window(NamedTuple):
    """How a kernel slides along one axis."""

    size: int
    stride: int
    dilation: int
    low: int  # padding
    high: int
    overhang: int  # more padding, for a last window that passes the edge

    @property
    def sides(self) -> tuple[int, int]:
        return self.low, self.high + self.overhang


def kernel_order(rank: int) -> Axes:
    """How a kernel's axes should lie in memory: space, inputs, outputs."""
    return *range(2, rank), 1, 0


def _windows(
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    def window(axis: int) -> Window:
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        length, reach = x.shape[2 + axis], (sizes[axis] - 1) * dilation + 1
        low, high = pads[axis :: len(sizes)] or (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((-(-length // stride) - 1) * stride + reach - length, 0)
            low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            high = total - low
        last = -(-(length + low + high - reach) // stride) * stride
        overhangs = ceil_mode and last < length + low
        overhang = last + reach - (length + low + high) if overhangs else 0
        return Window(sizes[axis], stride, dilation, low, high, overhang)

    return list(map(window, range(len(sizes))))


def _is_square(windows: list[Window]) -> bool:
    """Whether the tuned layers take such windows."""
    return len(windows) == 2 and windows[0][:3] == windows[1][:3] and windows[0].dilation == 1


def _channels_last(function: Callable[[Array], Array], x: Tensor, calls: int = 0) -> Tensor:
    """Apply a function of [images, *space, channels]."""
    order = 0, *range(2, x.ndim), 1
    result = function(lax.collapse(x.laid_out(order), 0, 2))
    shape = x.shape[0], result.shape[-1], *result.shape[1:-1]
    return Tensor.of(result.reshape(calls or x.calls, -1), shape, order, x.dtype)


def _conv(
    x: Tensor,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    context: Context,
) -> Tensor:
    windows = _windows(x, w.shape[2:], strides, dilations, pads, auto_pad)
    kernels = tensor(w).laid_out(kernel_order(w.ndim))

    def convolve(images: Array) -> Array:
        if len(kernels) > 1:  # the kernel depends on the image
            by_call = images.reshape(x.calls, -1, *images.shape[1:])
            by_call = jnp.broadcast_to(by_call, (len(kernels), *by_call.shape[1:]))
            return lax.collapse(jax.vmap(partial(_plain, windows, group))(by_call, kernels), 0, 2)
        depthwise = group == x.shape[1] == w.shape[0]
        if context.tuned and _is_square(windows) and (group == 1 or depthwise):
            return _tuned(windows, group > 1, context, images, kernels[0])
        return _plain(windows, group, images, kernels[0])

    y = _channels_last(convolve, x, max(x.calls, len(kernels)))
    return y if b is None else pointwise(jnp.add, y, along_axis(b, 1, y.ndim))


def _plain(windows: list[Window], group: int, x: Array, kernel: Array) -> Array:
    space = "DHW"[-len(windows) :]
    return lax.conv_general_dilated(
        x,
        kernel,
        [window.stride for window in windows],
        [window.sides for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=group,
    )


def _tuned(
    windows: list[Window], depthwise: bool, context: Context, x: Array, kernel: Array
) -> Array:
    (size, stride, *_), (rows, columns) = windows[0], (window.sides for window in windows)
    padding = min(*rows, *columns)
    if max(*rows, *columns) > padding:
        x, padding = pad(x, (rows, columns)), 0
    if depthwise:
        return unfused(ops.convolve_depthwise(unfused(x), kernel, stride, padding))
    tile = ops.winograd_tile(x, kernel, stride, padding, frozen=True)
    if tile and (weights := context.transformed(kernel, tile)) is not None:
        return ops.winograd.convolve(x, weights, size, padding)
    return ops.convolve(x, kernel, stride, padding)


def _slide(combine: Callable[[Any, Any], Any], fill: float, windows: list[Window], x: Any) -> Any:
    """Combine the values in each window, one axis after another."""
    sides = [(0, 0), *(window.sides for window in windows), (0, 0)]
    x = x.__array_namespace__().pad(x, sides, constant_values=fill)
    for axis, (size, stride, dilation, *_) in enumerate(windows, 1):
        starts = range(0, size * dilation, dilation)
        span = x.shape[axis] - starts[-1]
        x = reduce(combine, (x[*[slice(None)] * axis, i : i + span : stride] for i in starts))
    return x


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,  # of an output that is refused
    context: Context,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if not _is_square(windows):
        return _channels_last(partial(_slide, _first_largest, -np.inf, windows), x)
    (size, stride, *_), (rows, columns) = windows[0], (window.sides for window in windows)
    if context.tuned:
        return _channels_last(lambda x: ops.max_pool(x, size, stride, (rows, columns)), x)
    window = (1, size, size, 1), (1, stride, stride, 1), ((0, 0), rows, columns, (0, 0))
    return _channels_last(lambda x: lax.reduce_window(x, -np.inf, lax.max, *window), x)


def _first_largest(a: Array, b: Array) -> Array:
    return jnp.where(b > a, b, a)


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sides = [(0, 0), *((window.low, window.high) for window in windows), (0, 0)]
    counted = np.pad(np.ones((1, *x.shape[2:], 1), "f4"), sides, constant_values=count_include_pad)
    counts = _slide(np.add, 0, [window._replace(low=0, high=0) for window in windows], counted)
    return _channels_last(lambda x: _slide(jnp.add, 0, windows, x) / counts, x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "MaxPool": _max_pool,
}
