"""A PyTorch module as a forward and a backward pass on NumPy arrays."""

import itertools
import threading
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbua_jax.errors import InputError
from fbua_jax.models.external import scores
from fbua_jax.models.external.plugin import make_plugin
from fbua_jax.models.external.torch_module import (
    LastActivation,
    fixed_shape,
    owned_module,
    private_copy,
    seeded,
    unwrapped,
)
from fbua_jax.models.external.torch_weights import Arrays, Weights, as_array, as_real

ONE_AT_A_TIME = threading.RLock()  # PyTorch has one random generator, and uses every core itself
# A backward pass may never come, so the graphs that wait for one are bounded.
_MOST_GRAPHS = 32
_MOST_PIXELS = 64 * 224**2


class _Graph(NamedTuple):
    """A forward pass that waits for its backward pass."""

    logits: Tensor
    inputs: dict[str | None, Tensor]  # parameters by name, and the images under None
    pixels: int


class TorchHost:
    """Runs a module that it owns, on normalised images [n, h, w, c].

    Each call brings its variables, so results depend on nothing that an earlier call left. The
    graph of a forward pass is kept for its backward pass, which makes it again if it has gone.
    """

    def __init__(self, name: str, module: torch.nn.Module, classes: int) -> None:
        self.name, self.module, self.classes = name, module, classes
        self.weights = Weights(module)
        self.reading = scores.Reading()  # these two are set once the module has been probed
        self.random = False
        tensors = itertools.chain(module.parameters(), module.buffers())
        self.device = next(tensors, torch.empty(0)).device
        self._required = {name: param.requires_grad for name, param in module.named_parameters()}
        self._inner = unwrapped(module)
        self._batch = fixed_shape(self._inner)[0]
        self._training: bool | None = None
        self._by_weight: bool | None = None  # whether the parameters require gradients
        self._graphs: dict[int, _Graph] = {}
        self._tickets = itertools.count(1)

    def predict(self, variables: Arrays, images: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Logits from the module's own output. Without a seed, any random draws are fresh."""
        with ONE_AT_A_TIME, torch.no_grad():
            self.load(variables)
            output = self.output(
                self._tensor(images), next(self._tickets) if seed is None else seed
            )
            return self.reading(as_array(output).copy())

    def forward(
        self, wanted: tuple[bool, bool], variables: Arrays, images: Any, seed: Any
    ) -> tuple[np.ndarray, Arrays, np.ndarray]:
        """Logits, new running statistics, and a ticket for `backward`.

        `wanted` says whether gradients by the weights and by the images will be asked for. A seed
        means training.
        """
        with ONE_AT_A_TIME:
            ticket = next(self._tickets) % 2**32
            graph = self._record(wanted, variables, images, seed, ticket)
            if any(wanted):
                self._keep(ticket, graph)
            running = self.weights.statistics() if seed is not None else {}
            statistics = {name: as_array(tensor).copy() for name, tensor in running.items()}
            return as_array(graph.logits).copy(), statistics, np.array(ticket, np.uint32)

    def backward(
        self,
        wanted: tuple[bool, bool],
        variables: Arrays,
        images: Any,
        seed: Any,
        ticket: Any,
        cotangents: Any,
    ) -> tuple[Arrays | None, np.ndarray | None]:
        """Gradients by the weights and by the images, for `cotangents` [k, n, classes]."""
        with ONE_AT_A_TIME:
            found = None
            if graph := self._graphs.pop(int(ticket), None):
                with suppress(RuntimeError):  # a later pass wrote to a tensor that this one saved
                    found = self._gradients(graph, cotangents)
            if found is None:
                graph = self._record(wanted, variables, images, seed, int(ticket))
                found = self._gradients(graph, cotangents)
        by_image = found.pop(None, None)
        return found if wanted[0] else None, by_image

    def load(self, variables: Arrays) -> None:
        if self.weights.load(variables):
            self._graphs.clear()

    def export(self, variables: Arrays) -> torch.nn.Module:
        """A new module with these variables, in evaluation mode."""
        with ONE_AT_A_TIME:
            self.load(variables)
            self._set_training(False)
            module = self._another()
        for name, param in module.named_parameters():
            param.requires_grad_(self._required[name])
        return module

    def _another(self) -> torch.nn.Module:
        try:
            return private_copy(self.name, self.module)
        except InputError:  # only a named module gets this far, and it can be built again
            module = owned_module(make_plugin(self.name, self.classes))
            module.load_state_dict(self.module.state_dict())
            return module.eval()

    def _set_training(self, training: bool) -> None:
        if training != self._training:
            with suppress(NotImplementedError):  # an exported program has one mode
                self.module.train(training)
            self._training = training

    def output(self, images: Tensor, seed: int, training: bool = False) -> Tensor:
        """The module's scores [n, outputs], as it gives them."""
        self._set_training(training)
        x = images.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        with seeded(seed, self.device):
            if self._batch is None:
                return self._call(x)
            rows = torch.arange(len(x) + -len(x) % self._batch).clamp_max(len(x) - 1)
            return torch.cat([self._call(x[part]) for part in rows.split(self._batch)])[: len(x)]

    def _call(self, x: Tensor) -> Tensor:
        found = torch.as_tensor(scores.pick_scores(self.name, self._inner(x), self.classes))
        return scores.as_rows(self.name, found, len(x), self.classes).float()

    def _record(
        self, wanted: tuple[bool, bool], variables: Arrays, images: Any, seed: Any, ticket: int
    ) -> _Graph:
        by_weight, by_image = wanted
        self.load(variables)
        if any(wanted) and by_weight != self._by_weight:
            self._graphs.clear()
            self._by_weight = by_weight
            for param in self.weights.params.values():
                param.requires_grad_(by_weight)
        x, training = self._tensor(images).requires_grad_(by_image), seed is not None
        draws = scores.GRADIENT_DRAWS if self.random and by_image and not training else 1
        # The ticket seeds the draws, so they are fresh, and yet can be made again.
        seeds = [int(seed)] if training else [(ticket + (i << 28)) % 2**32 for i in range(draws)]
        with torch.set_grad_enabled(any(wanted)):
            logits = torch.stack([self._logits(x, seed, training) for seed in seeds]).mean(0)
        inputs: dict[str | None, Tensor] = {None: x} if by_image else {}
        inputs.update(self.weights.params.items() if by_weight else ())
        return _Graph(logits, inputs, draws * x[..., 0].numel())

    def _logits(self, images: Tensor, seed: int, training: bool) -> Tensor:
        last = LastActivation(self.reading.activation)
        with last if self.reading.activation else nullcontext():
            output = self.output(images, seed, training)
        if (logits := last.logits(output)) is None:
            return self.reading(output, torch)
        return scores.Reading(None, self.reading.single)(logits, torch)

    def _keep(self, ticket: int, graph: _Graph) -> None:
        graphs = self._graphs
        while graphs and (
            len(graphs) >= _MOST_GRAPHS
            or graph.pixels + sum(kept.pixels for kept in graphs.values()) > _MOST_PIXELS
        ):
            del graphs[next(iter(graphs))]
        graphs[ticket] = graph

    def _gradients(self, graph: _Graph, cotangents: Any) -> dict[Any, np.ndarray]:
        inputs, rows = list(graph.inputs.values()), []
        for i, cotangent in enumerate(self._tensor(cotangents), 1):
            if graph.logits.requires_grad:
                more = i < len(cotangents)
                row = torch.autograd.grad(
                    graph.logits, inputs, cotangent, retain_graph=more, materialize_grads=True
                )
            else:
                row = tuple(map(torch.zeros_like, inputs))
            rows.append([as_array(as_real(gradient)) for gradient in row])
        return {
            name: np.stack(column) if len(column) > 1 else column[0][None]
            for name, *column in zip(graph.inputs, *rows, strict=True)
        }

    def _tensor(self, array: Any) -> Tensor:
        return torch.tensor(np.asarray(array), dtype=torch.float32, device=self.device)
