"""The inference form of a model: whatever depends on its weights alone is computed once."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from fbua_jax.core.types import Mode, Model
from fbua_jax.models.layers import FOLDABLE, TRANSFORMED, affine
from fbua_jax.models.network import Network, network_of


def freeze(model: Model) -> Model:
    """The same outputs, with batch norms folded in and, on a CPU, kernels in Winograd's form.

    Change weights before freezing: afterwards a kernel may be held in two forms.
    """
    network = network_of(model)
    if network.frozen:
        return model
    variables = model.variables
    if not network.prefrozen:
        variables = _frozen(network, model.micro_batch, variables)
    return replace(model, variables=variables, apply=replace(network, frozen=True))


@partial(jax.jit, static_argnums=(0, 1))
def _frozen(network: Network, micro_batch: int, variables: Any) -> Any:
    params, statistics = _fold(variables["params"], variables.get("batch_stats", {}))
    variables = {**variables, "params": params, "batch_stats": statistics}
    if not network.tuned:
        return variables
    # The pass only tells each layer the shape of its input. XLA drops its arithmetic.
    _, made = network.module.apply(
        variables, network.blank(micro_batch), Mode(), mutable=[TRANSFORMED]
    )
    return {**variables, **made}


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
