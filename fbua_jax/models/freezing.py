"""The inference form of a model: whatever depends on its weights alone is computed once."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from fbua_jax.core.types import Cache, Model
from fbua_jax.models.layers import FOLDABLE, TRANSFORMED, affine
from fbua_jax.models.network import Network, network_of
from fbua_jax.settings import Precision, check_precision


def freeze(model: Model, precision: Precision = "float32") -> Model:
    """Fold batch norms into kernels and, on a CPU, cache kernels in Winograd's form.

    In float32 the outputs stay the same. With `bfloat16`, which is for an attack's search, so does
    the first layer, and the logits are still float32. Editing the variables afterwards drops the
    cache, and freezing again restores it.
    """
    network = network_of(model)
    frozen = replace(
        model, apply=replace(network, frozen=True, precision=check_precision(precision))
    )
    if not network.frozen:
        variables = model.variables if network.prefrozen else _folded(model.variables)
        origin = Cache(model, jax.tree.leaves(variables))
        frozen = replace(frozen, variables=variables, origin=origin)
    is_cached = model.cached and network.precision == precision
    if network.prefrozen or is_cached or not network.tuned:
        return frozen
    return frozen.with_cache(_transformed(network_of(frozen), model.micro_batch, frozen.variables))


def in_float32(model: Model) -> Model:
    """The model that figures are scored on, if this one was frozen for a search."""
    return model if getattr(model.apply, "precision", "float32") == "float32" else freeze(model)


@jax.jit
def _folded(variables: Any) -> Any:
    params, statistics = _fold(variables["params"], variables.get("batch_stats", {}))
    return {**variables, "params": params, "batch_stats": statistics}


@partial(jax.jit, static_argnums=(0, 1))
def _transformed(network: Network, micro_batch: int, variables: Any) -> Any:
    # The pass only tells each layer the shape of its input. XLA drops its arithmetic.
    images = network.blank(micro_batch)
    return network.module.apply(variables, images, network.mode(), mutable=[TRANSFORMED])[1]


def _fold(params: dict, statistics: dict) -> tuple[dict, dict]:
    if FOLDABLE in params:
        gain, offset = affine(params[FOLDABLE], *map(statistics[FOLDABLE].get, ("mean", "var")))
        return {
            "kernel": params["kernel"] * gain[..., None, None, None, :],  # under `nn.scan` too
            "bias": params.get("bias", 0) * gain + offset,
        }, {}
    params, statistics = dict(params), dict(statistics)
    for name in params.keys() & statistics.keys():
        params[name], statistics[name] = _fold(params[name], statistics[name])
    return params, statistics
