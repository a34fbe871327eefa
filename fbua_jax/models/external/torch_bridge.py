"""A PyTorch module inside a Linen one. Only scores, gradients and weights cross over."""

from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array

from fbua_jax.core.devices import on_cpu
from fbua_jax.core.types import Mode


class TorchBridge(nn.Module):
    num_classes: int
    host: Any  # a `TorchHost`, whose module needs PyTorch to import
    micro_batch: ClassVar[int] = 32  # each call copies the weights over
    one_device: ClassVar[bool] = True  # its batch norm must see the whole batch
    prefrozen: ClassVar[bool] = True

    @nn.nowrap
    def fingerprint(self) -> str:
        return self.host.fingerprint()

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        initial = self.host.initial
        params = {n: self.param(n, lambda _, own=own: own) for n, own in initial["params"].items()}
        running = {
            name: self.variable("batch_stats", name, jnp.asarray, own)
            for name, own in initial["batch_stats"].items()
        }
        statistics = {name: own.value for name, own in running.items()}
        seed = jax.random.bits(mode.keys[0]) if mode.train else None
        scores, statistics = _scores(self.host, self.num_classes, params, statistics, x, seed)
        if mode.train:
            for name, own in running.items():
                own.value = statistics[name]
        return scores


def _call(function: Any, like: Any, params: Any, statistics: Any, *rest: Any) -> Any:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    variables = {"params": params, "batch_stats": statistics}
    if not on_cpu():
        return jax.pure_callback(function, shapes, variables, *rest, vmap_method="sequential")

    # On a CPU `pure_callback` copies large arguments on the threads that it blocks, and hangs.
    def fill(context: Any, buffers: Any, *arguments: Any) -> None:
        results = function(*jax.tree.map(np.asarray, arguments))
        jax.tree.map(lambda buffer, own: np.copyto(np.asarray(buffer), own), buffers, results)

    return buffer_callback(fill, shapes, vmap_method="sequential")(variables, *rest)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scores(host: Any, classes: int, params: Any, statistics: Any, x: Array, seed: Any) -> tuple:
    like = jax.ShapeDtypeStruct((len(x), classes), x.dtype), statistics
    return _call(host.forward, like, params, statistics, x, seed)


def _backward(host: Any, classes: int, saved: tuple, g: tuple) -> tuple:
    """Two calls, so that the compiler drops the one whose gradient is not used."""
    params, _, x, _ = saved
    by_weight = _call(host.weight_gradient, params, *saved, g[0])
    return by_weight, None, _call(host.image_gradient, x, *saved, g[0]), None


_scores.defvjp(lambda host, classes, *rest: (_scores(host, classes, *rest), rest), _backward)
