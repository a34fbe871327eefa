"""The arithmetic of a network, counted from its traced code, and so alike on every backend."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from fbua_jax.models.network import Network


@lru_cache(maxsize=64)
def multiply_adds(network: Network) -> int:
    """Those of one image's convolutions and matrix products, each done in the direct way."""
    plain = replace(network, tuned=False)
    image = jax.ShapeDtypeStruct((1, *network.shape), "float32")
    return _counted(jax.make_jaxpr(lambda v, x: plain(v, x).logits)(plain.shapes(), image).jaxpr)


def _counted(jaxpr: Any) -> int:
    return sum(
        _own(step)
        + step.params.get("length", 1) * sum(map(_counted, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


def _own(step: Any) -> int:
    """The values that a step gives, times the products that are summed for each."""
    if step.primitive.name not in ("conv_general_dilated", "dot_general"):
        return 0
    right, numbers = step.invars[1].aval, step.params["dimension_numbers"]
    summed = numbers[0][1] if step.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return step.outvars[0].aval.size * math.prod(right.shape[axis] for axis in summed)
