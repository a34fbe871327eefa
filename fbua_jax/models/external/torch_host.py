"""A user's PyTorch module as three functions of NumPy arrays: scores, and two gradients."""

import hashlib
import inspect
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fbua_jax.errors import InputError, require
from fbua_jax.models.external import scores as foreign
from fbua_jax.models.external.torch_files import read_state, to_safetensors

Arrays = dict[str, Any]
_ONE_AT_A_TIME = threading.Lock()  # PyTorch has one random generator, and uses every core itself


class TorchHost:
    """Each call first loads the variables that it is given, so calls leave nothing behind."""

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        size: int,
        classes: int,
        normalisation: tuple[Sequence[float], Sequence[float]] = ((), ()),
    ) -> None:
        self.name, self._size, self._softmax = name, size, False
        self._module = module.float()
        self._params = {n: p for n, p in module.named_parameters() if p.is_floating_point()}
        require(self._params, f"{name} gives a module with no parameters.")
        self._device = next(iter(self._params.values())).device
        self.initial = self._variables()
        self._channels = self._channels_taken()
        self._mean, self._std = map(
            self._tensor, foreign.by_channel(*normalisation, self._channels)[..., None, None]
        )
        scores = self._probe(self.initial)
        require(scores.shape[1] == classes, foreign.wrong_classes(name, scores.shape[1], classes))
        self._softmax = foreign.is_softmax(scores)

    def fingerprint(self) -> str:
        """Of its layers, the source of their classes, and what it answers with fixed weights."""
        rng, kinds = np.random.default_rng(0), {type(own) for own in self._module.modules()}
        fixed = {
            kind: {
                name: np.float32(rng.random(own.shape) / 50) if own.dtype.kind == "f" else 0 * own
                for name, own in arrays.items()
            }
            for kind, arrays in self.initial.items()
        }
        files = {getattr(inspect.getmodule(kind), "__file__", None) for kind in kinds} - {None}
        parts = [re.sub("0x[0-9a-f]+", "", repr(self._module)).encode()]
        parts += [self._probe(fixed).tobytes(), *sorted(Path(str(f)).read_bytes() for f in files)]
        self._load(self.initial)
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def forward(self, variables: Arrays, images: Any, seed: Any) -> tuple[np.ndarray, Arrays]:
        """Scores and the running statistics after them. A seed means training."""
        with _ONE_AT_A_TIME, torch.no_grad():
            self._load(variables)
            scores = _array(self._scores(self._tensor(images), seed))
            return scores, {name: _array(own) for name, own in self._statistics().items()}

    def image_gradient(self, variables: Arrays, images: Any, seed: Any, g: Any) -> np.ndarray:
        x = self._tensor(images)
        return self._gradients({"x": x}, variables, x, seed, g)["x"]

    def weight_gradient(self, variables: Arrays, images: Any, seed: Any, g: Any) -> Arrays:
        return self._gradients(self._params, variables, self._tensor(images), seed, g)

    def read(self, file: Path) -> Arrays:
        """The variables in a file with a state dict."""
        state, own = read_state(file), self._module.state_dict()
        names = {name.removeprefix("module."): name for name in own}  # `DataParallel` adds it
        state = {names.get(str(n).removeprefix("module."), n): value for n, value in state.items()}
        try:
            self._module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(
                f"--weights {file} does not fit {self.name}: {foreign.one_line(error)}"
            ) from error
        return self._variables()

    def safetensors(self, variables: Arrays) -> bytes:
        """A whole state dict, for `load_state_dict`."""
        with _ONE_AT_A_TIME:
            self._load(variables)
            return to_safetensors(self._module.state_dict())

    def _channels_taken(self) -> int:
        self._module.eval()
        errors = []
        for channels in 1, 3:
            try:
                with torch.no_grad():
                    self._module(torch.zeros(2, channels, *[self._size] * 2, device=self._device))
                return channels
            except Exception as error:  # the user's code
                errors.append(foreign.one_line(error))
        raise InputError(
            f"{self.name} fails on images of {self._size} px. With one channel: {errors[0]} "
            f"With three: {errors[1]} Check --crop and --size."
        )

    def _probe(self, variables: Arrays) -> np.ndarray:
        return self.forward(variables, foreign.probe_images(self._size), None)[0]

    def _gradients(
        self, wanted: Arrays, variables: Arrays, x: torch.Tensor, seed: Any, g: Any
    ) -> Arrays:
        with _ONE_AT_A_TIME, torch.enable_grad():
            self._load(variables)
            for own in self._params.values():
                own.requires_grad_(False)
            inputs = [own.requires_grad_() for own in wanted.values()]
            scores = self._scores(x, seed)
            if not scores.requires_grad:  # a detached model: the audit reports no slope
                return {name: np.zeros(own.shape, np.float32) for name, own in wanted.items()}
            found = torch.autograd.grad(scores, inputs, self._tensor(g), materialize_grads=True)
            return dict(zip(wanted, map(_array, found), strict=True))

    def _scores(self, images: torch.Tensor, seed: Any) -> torch.Tensor:
        x = (images.permute(0, 3, 1, 2) - self._mean) / self._std
        with torch.random.fork_rng([]):
            torch.manual_seed(int(0 if seed is None else seed))  # the same dropout in each pass
            self._module.train(seed is not None)
            answer = self._module(x.contiguous())
        if isinstance(answer, Mapping):
            answer = answer.get("logits", list(answer.values()))
        scores = (answer[0] if isinstance(answer, tuple | list) else answer).reshape(len(x), -1)
        return scores.clamp_min(torch.finfo().tiny).log() if self._softmax else scores

    def _statistics(self) -> Arrays:
        """All that is not trained: running statistics, masks and tables."""
        every = *self._module.named_buffers(), *self._module.named_parameters()
        return {name: own for name, own in every if name not in self._params and own.numel()}

    def _variables(self) -> Arrays:
        groups = {"params": self._params, "batch_stats": self._statistics()}
        return {
            kind: {n: _array(own) for n, own in every.items()} for kind, every in groups.items()
        }

    @torch.no_grad()
    def _load(self, variables: Arrays) -> None:
        given = variables["params"] | variables.get("batch_stats", {})
        for name, own in (self._params | self._statistics()).items():
            own.copy_(self._tensor(given[name]))

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(array), device=self._device)


def _array(tensor: torch.Tensor) -> np.ndarray:
    array = tensor.detach().cpu().numpy()
    return array.astype(np.int32 if array.dtype == np.int64 else array.dtype)  # as JAX holds it
