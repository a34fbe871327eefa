"""A traced ONNX graph as a Linen module, so that attacks and training treat it as any of ours."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from fbua_jax.core.types import Mode
from fbua_jax.models import ops
from fbua_jax.models.external.onnx.graph import Graph, run
from fbua_jax.models.external.onnx.operators.rounding import clamp, straight_through
from fbua_jax.models.external.onnx.session import Input
from fbua_jax.models.external.onnx.tensor import Tensor, tensor
from fbua_jax.models.external.onnx.weights import Weight
from fbua_jax.models.external.scores import GRADIENT_DRAWS, Reading
from fbua_jax.models.layers import TRANSFORMED, cached_transform

_ACTIVATIONS = {"Clip", "Elu", "Gelu", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Swish"}
_CACHED_PIXELS = 2 * 224**2
_MOST_SHARING = 16  # images that share one fetching of the weights


@dataclass(frozen=True, eq=False)
class Classifier:
    """A graph, how it takes images, and how its output becomes logits."""

    graph: Graph
    weights: Mapping[str, Weight]
    input: Input
    reading: Reading
    log_softmax: bool  # the graph was cut before its softmax, where gradients would vanish
    fingerprint: str


class OnnxModule(nn.Module):
    classifier: Classifier

    @property
    def cached_pixels(self) -> int:
        return _CACHED_PIXELS // (GRADIENT_DRAWS if self.classifier.graph.random else 1)

    @property
    def least_batch(self) -> int:
        """Enough images that their layers' results hold as many numbers as the weights."""
        graph, batch = self.classifier.graph, self.classifier.input.batch
        weights = self.classifier.weights.values()
        results = sum(
            math.prod(graph.shapes[node]) for node in {x.node for x in weights if len(x.order) > 1}
        )
        per_image = results / batch * (GRADIENT_DRAWS if graph.random else 1)
        images = sum(math.prod(x.shape) for x in weights) / max(per_image, 1)
        return max(batch, min(2 ** math.ceil(math.log2(max(images, 1))), _MOST_SHARING))

    @nn.nowrap
    def fingerprint(self) -> str:
        return self.classifier.fingerprint

    @nn.compact
    def __call__(self, images: Array, mode: Mode) -> Array:
        graph, feed, count = self.classifier.graph, self.classifier.input, len(images)
        draws = GRADIENT_DRAWS if graph.random and not mode.train else 1
        x = feed.channels(images)
        if feed.dtype == np.uint8:
            x = straight_through(jnp.round, clamp(255 * x, 0, 255))
        x = jnp.tile(x, (draws, 1, 1, 1))
        if missing := -len(x) % feed.batch:
            x = jnp.concatenate([x, jnp.repeat(x[-1:], missing, 0)])
        calls = x.reshape(-1, feed.batch, *x.shape[1:])
        values = {feed.name: Tensor.of(calls, feed.shape, feed.order, feed.dtype)}
        for name, weight in self.classifier.weights.items():
            array = self.param(name, nn.initializers.zeros, weight.stored_shape)
            values[name] = weight.tensor(array)
        keys = _keys(calls, mode) if graph.random else None
        known = run(graph, values, mode.tuned, keys, self._transformed)
        for node in graph.nodes:
            y = tensor(known[node.outputs[0]]) if node.operator in _ACTIVATIONS else None
            if y and len(y.order) > 2 and y.shape[0] == feed.batch:
                mode.features.append(lax.collapse(y.laid_out(y.order_with([0])), 0, 2)[:count])
        (output,) = graph.outputs
        scores = tensor(known[output] if isinstance(output, str) else output).laid_out()
        scores = jnp.broadcast_to(scores, (len(calls), *scores.shape[1:])).reshape(len(x), -1)
        scores = jax.nn.log_softmax(scores) if self.classifier.log_softmax else scores
        return self.classifier.reading(scores[: draws * count]).reshape(draws, count, -1).mean(0)

    @nn.nowrap
    def _transformed(self, index: int, kernel: Array, tile: int) -> Array | None:
        name = str(index)
        if self.is_mutable_collection(TRANSFORMED) and not self.is_initializing():
            self.put_variable(TRANSFORMED, name, ops.winograd.transform(kernel, tile))
        if not self.has_variable(TRANSFORMED, name):
            return None
        return cached_transform(kernel, self.get_variable(TRANSFORMED, name))


def _keys(calls: Array, mode: Mode) -> PRNGKeyArray:
    """One for each call. Outside training they come from the pixels, so each step draws afresh."""
    if mode.train:
        return mode.keys[:: calls.shape[1]]
    bits = lax.bitcast_convert_type(lax.stop_gradient(calls), np.uint32).reshape(len(calls), -1)
    odd = np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint32)[None]
    seeds = ((bits ^ (bits >> 15)) * odd).sum(1, dtype=np.uint32)
    return jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(seeds), np.arange(len(calls)))
