"""A PyTorch module inside a Linen one. Only scores, gradients and weights cross over."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array

from fbua_jax.core.devices import on_cpu
from fbua_jax.core.types import Mode


class TorchBridge(nn.Module):
    """Holds the module's parameters and buffers as Linen variables, and calls back to run it."""

    source: Any  # a `Probed`, whose file needs PyTorch to import

    one_device = True  # its batch norm must see the whole batch
    prefrozen = True

    @property
    def micro_batch(self) -> int:
        return self.source.micro_batch

    @nn.nowrap
    def fingerprint(self) -> str:
        return self.source.fingerprint

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        initial = self.source.variables
        params = {
            name: self.variable("params", name, jnp.asarray, array).value
            for name, array in initial["params"].items()
        }
        running = {
            name: self.variable("batch_stats", name, jnp.asarray, array)
            for name, array in initial.get("batch_stats", {}).items()
        }
        statistics = {name: variable.value for name, variable in running.items()}
        seed = jax.random.bits(mode.keys[0]) if mode.train else None
        x = self.source.channels(x)
        logits, statistics = bridged(self.source.host, params, statistics, x, seed)
        for name, array in statistics.items():
            running[name].value = array
        return logits


def host_call(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """Run `function` on NumPy arrays, from within a compiled computation."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    if not on_cpu():
        return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")

    # On a CPU `pure_callback` copies large arguments on the threads that it blocks, and hangs.
    def fill(context: Any, buffers: Any, *arguments: Any) -> None:
        results = function(*jax.tree.map(np.asarray, arguments))
        jax.tree.map(lambda buffer, x: np.copyto(np.asarray(buffer), x), buffers, results)

    return buffer_callback(fill, shapes, vmap_method="sequential")(*arguments)


def _forward(host: Any, wanted: tuple[bool, bool], variables: Any, x: Array, seed: Any) -> Any:
    like = (
        jax.ShapeDtypeStruct((len(x), host.classes), x.dtype),
        {} if seed is None else variables["batch_stats"],
        jax.ShapeDtypeStruct((), np.uint32),
    )
    return host_call(partial(host.forward, wanted), like, variables, x, seed)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def bridged(host: Any, params: Any, statistics: Any, x: Array, seed: Any) -> tuple[Array, Any]:
    """Logits, and in training the new running statistics."""
    variables = {"params": params, "batch_stats": statistics}
    return _forward(host, (False, False), variables, x, seed)[:2]


def _record(host: Any, params: Any, statistics: Any, x: Any, seed: Any) -> tuple[Any, Any]:
    """The forward pass of a gradient. PyTorch keeps its graph, and the ticket names that."""
    wanted = any(param.perturbed for param in params.values()), x.perturbed
    variables, x, seed = custom_vjp_primal_tree_values(
        ({"params": params, "batch_stats": statistics}, x, seed)
    )
    logits, statistics, ticket = _forward(host, wanted, variables, x, seed)
    pull_back = jax.tree_util.Partial(partial(_pull_back, host, wanted), variables, x, seed, ticket)
    return (logits, statistics), pull_back


def _pull_back(host: Any, wanted: tuple[bool, bool], *arguments: Any) -> Any:
    """Gradients by the weights and by the images, for cotangents [k, n, classes]."""

    def call(variables: Any, x: Array, seed: Any, ticket: Array, cotangents: Array) -> Any:
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(cotangents), *x.shape), x.dtype),
            (variables["params"] if wanted[0] else None, x if wanted[1] else None),
        )
        return host_call(
            partial(host.backward, wanted), like, variables, x, seed, ticket, cotangents
        )

    gradients = custom_vmap(call)

    @gradients.def_vmap
    def mapped(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        *saved, cotangents = arguments
        if any(jax.tree.leaves(batched[:-1])):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
            found = jax.vmap(call, axes)(*arguments)
        else:  # several cotangents for one forward pass go in one call, which then frees the graph
            flat = gradients(*saved, cotangents.reshape(-1, *cotangents.shape[2:]))
            found = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), flat)
        return found, jax.tree.map(lambda _: True, found)

    return gradients(*arguments)


def _backward(host: Any, pull_back: Callable[[Array], Any], cotangents: Any) -> tuple[Any, ...]:
    if isinstance(cotangents[0], SymbolicZero):
        return None, None, None, None
    by_weight, by_image = jax.tree.map(lambda x: x[0], pull_back(cotangents[0][None]))
    return by_weight, None, by_image, None


bridged.defvjp(_record, _backward, symbolic_zeros=True)
