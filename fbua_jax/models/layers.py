"""The Linen layers that every network is built from. Each is called as `layer(x, mode)`."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fbua_jax.core.devices import total, true_float32
from fbua_jax.core.types import Mode
from fbua_jax.models import ops

FOLDABLE = "conv_norm"  # the name under which `freeze` finds the norm of a `Conv`
TRANSFORMED = "transformed"  # the collection in which `freeze` keeps Winograd's kernels
_EPSILON = 1e-5
_MOMENTUM = 0.9
_WIDE = 12  # multiplications of a product, for each value that it reads or writes

Activation = Callable[[Array], Array] | None
relu = ops.Rectifier(jax.nn.relu)
relu6 = ops.Rectifier(jax.nn.relu6, top=6)
leaky_relu = ops.Rectifier(partial(jax.nn.leaky_relu, negative_slope=0.1), slope=0.1)


def affine(params: dict, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Batch normalisation as the gain and offset that it applies."""
    gain = params["scale"] * lax.rsqrt(variance + _EPSILON)
    return gain, params["bias"] - mean * gain


class BatchNorm(nn.Module):
    """Statistics cover the real rows of the whole batch, on all devices."""

    scale: float = 1.0  # at initialisation
    momentum: float = _MOMENTUM  # of the running statistics

    @nn.compact
    def __call__(self, x: Array, mode: Mode, moments: Array | None = None) -> Array:
        """Pass `batch_moments(x, mode)` if it is at hand."""
        shape = x.shape[-1:]
        params = {
            "scale": self.param("scale", nn.initializers.constant(self.scale), shape),
            "bias": self.param("bias", nn.initializers.zeros, shape),
        }
        running = [
            self.variable("batch_stats", "mean", jnp.zeros, shape),
            self.variable("batch_stats", "var", jnp.ones, shape),
        ]
        if mode.train:
            mean, variance = batch_moments(x, mode) if moments is None else moments
            for kept, new in zip(running, (mean, variance), strict=True):
                kept.value = self.momentum * kept.value + (1 - self.momentum) * new
        else:
            mean, variance = running[0].value, running[1].value
        gain, offset = affine(params, mean, variance)
        return x * gain + offset


def batch_moments(x: Array, mode: Mode) -> Array:
    """[2, channels]: the mean and variance of each channel."""
    x = ops.widened(x)
    # From two sums, autodiff derives the same two-pass gradient that one would write by hand.
    weights = jnp.ones(len(x)) if mode.weights is None else mode.weights
    sums = [(power.sum((1, 2)) * weights[:, None]).sum(0) for power in (x, x * x)]
    (first, second), images = total((sums, weights.sum()), mode.axis_name)
    count = images * x.shape[1] * x.shape[2]
    return jnp.stack([first / count, jnp.maximum(second / count - (first / count) ** 2, 0)])


class Conv(nn.Module):
    """Convolution, then batch norm, then activation. `freeze` folds the norm into the kernel."""

    features: int
    size: int = 1
    stride: int = 1
    padding: int | None = None  # half the size unless given
    depthwise: bool = False
    norm: bool = True
    bias: bool | None = None  # unless given, only where there is no norm
    activation: Activation = relu
    norm_scale: float = 1.0
    pool: Callable[[Array, Mode], Array] | None = None  # a `max_pool`, if the activation only rises
    momentum: float = _MOMENTUM

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        # bfloat16 cannot tell bright grey levels apart, nor close scores.
        scores = not self.norm and self.activation is None and self.bias is not False
        exact = scores or not mode.features or (mode.tuned and not self._gains_on_a_cpu(x))
        x = ops.widened(x) if exact else narrowed(x, mode)
        with true_float32():
            x = self._convolve(x, mode)
        folded = self.norm and not (self.is_initializing() or self.has_variable("params", FOLDABLE))
        if folded or (not self.norm if self.bias is None else self.bias):
            x += self.param("bias", nn.initializers.zeros, (self.features,))
        if self.norm and not folded:
            x = BatchNorm(self.norm_scale, self.momentum, name=FOLDABLE)(x, mode)
        if self.activation is None:
            return self.pool(x, mode) if self.pool else x
        whole = activate(x, mode, self.activation)  # with a pool, computed only for `features`
        # A rising activation commutes with a maximum, and has less to do after it.
        return _apply(self.activation, self.pool(x, mode), mode) if self.pool else whole

    @nn.nowrap
    def _gains_on_a_cpu(self, x: Array) -> bool:
        """Whether bfloat16 does. Only a wide product is worth converting its operands for, and
        the tiles of a larger kernel would multiply its rounding errors.
        """
        channels = x.shape[-1]
        is_wide = channels * self.features >= _WIDE * (channels + self.features)
        return is_wide and self.size <= 3 and not self.depthwise

    @nn.nowrap
    def _convolve(self, x: Array, mode: Mode) -> Array:
        padding = self.size // 2 if self.padding is None else self.padding
        groups = x.shape[-1] if self.depthwise else 1
        shape = (self.size, self.size, x.shape[-1] // groups, self.features)
        # A norm undoes the kernel's scale, and a smaller kernel then learns faster.
        start = nn.initializers.variance_scaling(1 / 3 if self.norm else 2, "fan_in", "uniform")
        kernel = self.param("kernel", start, shape)
        if not mode.tuned:
            sides, layout = [(padding, padding)] * 2, ("NHWC", "HWIO", "NHWC")
            sums = lax.conv_general_dilated(
                x, kernel.astype(x.dtype), (self.stride,) * 2, sides, None, None, layout, groups
            )
            return ops.widened(sums)
        if self.depthwise:
            return ops.convolve_depthwise(x, kernel, self.stride, padding)
        if tile := ops.winograd_tile(x, kernel, self.stride, padding, frozen=True):
            if self.is_mutable_collection(TRANSFORMED) and not self.is_initializing():
                weights = ops.winograd.transform(kernel, tile).astype(x.dtype)
                self.put_variable(TRANSFORMED, "kernel", weights)
            if self.has_variable(TRANSFORMED, "kernel"):
                weights = cached_transform(kernel, self.get_variable(TRANSFORMED, "kernel"))
                return ops.winograd.convolve(x, weights, self.size, padding)
        return ops.convolve(x, kernel, self.stride, padding)


@jax.custom_vjp
def cached_transform(kernel: Array, transformed: Array) -> Array:
    """Return a kernel's cached transform, and pass its gradient on to the kernel."""
    return transformed


def _cached_backward(kernel: Array, g: Array) -> tuple[Array, Array]:
    transform = partial(ops.winograd.transform, tile=len(g))
    (gradient,) = jax.linear_transpose(transform, kernel)(g.astype(kernel.dtype))
    # So that a gradient step on a whole frozen model moves the cache as it moves the kernel.
    return gradient, transform(gradient).astype(g.dtype)


cached_transform.defvjp(lambda kernel, transformed: (transformed, kernel), _cached_backward)


def narrowed(x: Array, mode: Mode) -> Array:
    """`x` in bfloat16, if the network runs in that."""
    return x.astype(mode.dtype) if mode.dtype == jnp.bfloat16 else x


def activate(x: Array, mode: Mode, activation: Callable[[Array], Array] = relu) -> Array:
    """Apply a non-linearity and list the result in `Output.features`."""
    x = _apply(activation, x, mode)
    mode.features.append(x)
    return x


def _apply(activation: Callable[[Array], Array], x: Array, mode: Mode) -> Array:
    x = x if mode.tuned else narrowed(x, mode)  # a CPU has no other bfloat16 arithmetic
    # Training keeps the activations anyway, so masks would only add to them.
    if isinstance(activation, ops.Rectifier) and mode.tuned and not mode.train:
        return ops.rectify(activation, x)
    return activation(x)


class Dropout(nn.Module):
    """Masks come from each image's own key, so they do not depend on the number of devices."""

    rate: float

    def __call__(self, x: Array, mode: Mode) -> Array:
        if not mode.train:
            return x

        layer = next(mode.draws)

        def keep(key: Array) -> Array:
            key = jax.random.fold_in(key, layer)
            return jax.random.bernoulli(key, 1 - self.rate, x.shape[1:])

        return jnp.where(jax.vmap(keep)(mode.keys), x / (1 - self.rate), 0)


def max_pool(
    x: Array, mode: Mode, window: int = 3, stride: int = 2, padding: int = 0, ceil: bool = False
) -> Array:
    """With `ceil`, a last window that overhangs the edge counts too."""
    rows, columns = (
        (padding, padding + (-(length + 2 * padding - window) % stride if ceil else 0))
        for length in x.shape[1:3]
    )
    if mode.tuned:
        return ops.max_pool(x, window, stride, (rows, columns))
    # In this form, so that it can be exported to ONNX.
    x = jnp.pad(x, ((0, 0), rows, columns, (0, 0)), constant_values=-jnp.inf)
    return nn.max_pool(x, window_shape=(window, window), strides=(stride, stride))


def global_average(x: Array) -> Array:
    return ops.widened(x).mean((1, 2))
