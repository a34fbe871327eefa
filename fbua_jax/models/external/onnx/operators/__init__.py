"""The ONNX operators that we run in JAX.

Each is a function whose arguments are the operator's inputs and then its attributes, under their
ONNX names. What a signature lacks is refused. The first input is always a `Tensor`.
"""

from collections.abc import Callable
from typing import Any

from fbua_jax.models.external.onnx.operators import (
    convolution,
    draws,
    elementwise,
    indexing,
    normalisation,
    products,
    reductions,
    resizing,
    rounding,
    shapes,
)

OPERATORS: dict[str, Callable[..., Any]] = (
    convolution.OPERATORS
    | draws.OPERATORS
    | elementwise.OPERATORS
    | indexing.OPERATORS
    | normalisation.OPERATORS
    | products.OPERATORS
    | reductions.OPERATORS
    | resizing.OPERATORS
    | rounding.OPERATORS
    | shapes.OPERATORS
)
