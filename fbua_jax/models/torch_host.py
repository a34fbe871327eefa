"""A user's PyTorch module as three functions of NumPy arrays: scores, and two gradients."""

import copy
import hashlib
import inspect
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fbua_jax.errors import InputError, import_extra, require
from fbua_jax.models import foreign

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
        self.name, self._module, self._softmax = name, copy.deepcopy(module).float(), False
        self._params = dict(self._module.named_parameters())
        require(self._params, f"{name} gives a module with no parameters.")
        self._device = next(iter(self._params.values())).device
        stem = next((own for own in self._params.values() if own.ndim == 4), None)
        self._channels = 3 if stem is not None and stem.shape[1] == 3 else 1
        self._mean, self._std = map(
            self._tensor, foreign.by_channel(*normalisation, self._channels)[..., None, None]
        )
        try:
            with torch.no_grad():
                self._probe = self._scores(self._tensor(foreign.probe_images(size)), None)
        except (RuntimeError, TypeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{name} fails on images of shape [8, {self._channels}, {size}, {size}]: "
                f"{foreign.one_line(error)} Check --crop and --size."
            ) from error
        scores = _array(self._probe)
        require(scores.shape[1] == classes, foreign.wrong_classes(name, scores.shape[1], classes))
        self._softmax = foreign.is_softmax(scores)
        self.initial = self._variables()

    def fingerprint(self) -> str:
        """Of its layers, the source of their classes, its weights, and what it answers."""
        kinds = {type(layer) for layer in self._module.modules()}
        files = {getattr(inspect.getmodule(kind), "__file__", None) for kind in kinds} - {None}
        parts = [repr(self._module).encode(), _array(self._probe).tobytes()]
        parts += sorted(Path(str(file)).read_bytes() for file in files)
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
        """The variables in a state dict. No code in the file is run."""
        require(file.is_file(), f"--weights {file} does not exist.")
        try:
            if file.suffix.lower() == ".safetensors":
                state = import_extra("safetensors.torch", "torch").load_file(file)
            else:
                state = torch.load(file, "cpu", weights_only=True)
            self._module.load_state_dict(state)
        except InputError:
            raise
        except Exception as error:  # each format raises its own kinds
            raise InputError(
                f"--weights {file} is not a state dict of {self.name}: {foreign.one_line(error)}"
            ) from error
        return self._variables()

    def safetensors(self, variables: Arrays) -> bytes:
        """A whole state dict, for `load_state_dict`."""
        with _ONE_AT_A_TIME:
            self._load(variables)
            state = self._module.state_dict().items()
            unshared = {name: own.cpu().contiguous().clone() for name, own in state}
        return import_extra("safetensors.torch", "torch").save(unshared)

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
            answer = self._module.train(seed is not None)(x.contiguous())
        scores = (answer[0] if isinstance(answer, tuple | list) else answer).reshape(len(x), -1)
        return scores.clamp_min(torch.finfo().tiny).log() if self._softmax else scores

    def _statistics(self) -> Arrays:
        return {name: own for name, own in self._module.named_buffers() if own.is_floating_point()}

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
    return tensor.detach().cpu().numpy().copy()
