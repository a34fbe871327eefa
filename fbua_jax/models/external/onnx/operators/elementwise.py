"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fbua_jax.models import layers, ops
from fbua_jax.models.external.onnx.operators.reductions import root
from fbua_jax.models.external.onnx.operators.rounding import clamp, to_integers
from fbua_jax.models.external.onnx.tensor import Context, Tensor, Value, pointwise, tensor


def _unary(function: Callable[[Array], Array]) -> Callable[[Tensor], Tensor]:
    return lambda x: x.holding(function(x.array))


def _folding(function: Callable[[Array, Array], Array]) -> Callable[..., Tensor]:
    """An operator that combines two values or more."""
    return lambda *values: to_integers(pointwise(lambda *x: reduce(function, x), *values))


def _div(a: Tensor, b: Value) -> Tensor:
    if a.dtype.kind == "f":
        return pointwise(jnp.divide, a, b)
    # Half a step away from zero, so that an inexact quotient is not truncated to the one below.
    return to_integers(pointwise(lambda a, b: (a + jnp.sign(a) / 2) / b, a, b))


def _pow(x: Tensor, exponent: Value) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0 and exponent in range(1, 5):
        return to_integers(x.holding(x.array ** int(exponent)))
    power = pointwise(jnp.power, x, exponent)
    if x.dtype.kind == "f":
        return power
    return to_integers(power.holding(power.array * (1 + 1e-6)))


def _mod(a: Tensor, b: Value, *, fmod: int = 0) -> Tensor:
    return pointwise(jnp.fmod if fmod else jnp.mod, a, b)


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = jnp.where(x.array > 0, bool(detect_positive), bool(detect_negative))
    return x.holding(jnp.isinf(x.array) & wanted)


def _rectified(x: Tensor, rectifier: ops.Rectifier, context: Context) -> Tensor:
    return x.holding(ops.rectify(rectifier, x.array) if context.tuned else rectifier(x.array))


def _relu(x: Tensor, *, context: Context) -> Tensor:
    return _rectified(x, layers.relu, context)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01, context: Context) -> Tensor:
    if alpha < 0:  # a mask made from the result would lose the sign
        return x.holding(jax.nn.leaky_relu(x.array, alpha))
    leaky = ops.Rectifier(partial(jax.nn.leaky_relu, negative_slope=alpha), slope=alpha)
    return _rectified(x, leaky, context)


def _clip(x: Tensor, min: Any = None, max: Any = None, *, context: Context) -> Tensor:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and (low, high) == (0, 6):
        return _rectified(x, layers.relu6, context)
    return pointwise(clamp, x, low, high)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.holding(clamp(alpha * x.array + beta, 0, 1))


def _smooth(x: Tensor, function: Callable[[Array], Array], context: Context) -> Tensor:
    return x.holding(ops.recomputed(function, x.array) if context.tuned else function(x.array))


def _hard_swish(x: Tensor, *, context: Context) -> Tensor:
    return _smooth(x, lambda x: x * clamp(x / 6 + 0.5, 0, 1), context)


def _gelu(x: Tensor, *, approximate: str = "none", context: Context) -> Tensor:
    def exact(x: Array) -> Array:
        return x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))

    return _smooth(x, jax.nn.gelu if approximate == "tanh" else exact, context)


def _swish(x: Tensor, *, alpha: float = 1.0, context: Context) -> Tensor:
    return _smooth(x, lambda x: x * jax.nn.sigmoid(alpha * x), context)


def _selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return x.holding(gamma * jax.nn.elu(x.array, alpha))


def _mean(*values: Value) -> Tensor:
    return pointwise(lambda *x: reduce(jnp.add, x) / len(x), *values)


_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": jnp.abs,
    "Atan": jnp.arctan,
    "Cos": jnp.cos,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "IsNaN": jnp.isnan,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Mish": jax.nn.mish,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Reciprocal": jnp.reciprocal,
    "Sigmoid": jax.nn.sigmoid,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Sqrt": root,
    "Tanh": jnp.tanh,
}
_FOLDING: dict[str, Callable[[Array, Array], Array]] = {
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Max": jnp.maximum,
    "Min": jnp.minimum,
    "Mul": jnp.multiply,
    "Or": jnp.logical_or,
    "PRelu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "Sub": jnp.subtract,
    "Sum": jnp.add,
    "Xor": jnp.logical_xor,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _folding(function) for name, function in _FOLDING.items()},
    "Celu": lambda x, *, alpha=1.0: x.holding(jax.nn.celu(x.array, alpha)),
    "Clip": _clip,
    "Div": _div,
    "Elu": lambda x, *, alpha=1.0: x.holding(jax.nn.elu(x.array, alpha)),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Identity": tensor,
    "IsInf": _is_inf,
    "LeakyRelu": _leaky_relu,
    "Mean": _mean,
    "Mod": _mod,
    "Pow": _pow,
    "Relu": _relu,
    "Selu": _selu,
    "Swish": _swish,
    "ThresholdedRelu": lambda x, *, alpha=1.0: x.holding(jnp.where(x.array > alpha, x.array, 0)),
    "Where": lambda condition, a, b: pointwise(jnp.where, condition, a, b, typed_by=1),
}
