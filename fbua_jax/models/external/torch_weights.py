"""A PyTorch module's tensors as the variables of a `Model`, and back."""

import weakref
from typing import Any

import numpy as np
import torch

type Arrays = dict[str, Any]

_ALIGNMENT = 64  # bytes; JAX on a CPU uses such an array where it lies


class Weights:
    """Keeps a module's tensors equal to the variables of each call, copying only what differs."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.params = {
            name: param
            for name, param in module.named_parameters()
            if param.is_floating_point() or param.is_complex()
        }
        self._snapshots = weakref.WeakValueDictionary[int, np.ndarray]()  # by address
        self._held: dict[str, tuple[np.ndarray, int]] = {}  # a parameter's snapshot and version

    def statistics(self) -> dict[str, torch.Tensor]:
        """All that is not trained: running statistics, masks and tables."""
        return {
            name: tensor
            for name, tensor in (*self._module.named_buffers(), *self._module.named_parameters())
            if name not in self.params and tensor.numel()
            if tensor.layout == torch.strided and not tensor.is_quantized
        }

    def variables(self) -> Arrays:
        """A snapshot of the module as it is. A complex parameter becomes pairs of reals."""
        params = {name: as_array(as_real(param)) for name, param in self.params.items()}
        statistics = {name: as_array(tensor) for name, tensor in self.statistics().items()}
        return self.snapshot({"params": params, "batch_stats": statistics})

    def snapshot(self, variables: Arrays) -> Arrays:
        """A read-only copy, which `load` knows by its address and so need not read twice."""
        return {
            kind: {name: self._pinned(np.asarray(array)) for name, array in arrays.items()}
            for kind, arrays in variables.items()
            if arrays or kind == "params"
        }

    @torch.no_grad()
    def load(self, variables: Arrays) -> bool:
        """Give the module these values, and return whether any changed."""
        changed = False
        for name, tensor in self.statistics().items():
            changed |= _assign(tensor, np.asarray(variables["batch_stats"][name]))
        for name, param in self.params.items():
            array = np.asarray(variables["params"][name])
            snapshot = self._snapshots.get(array.ctypes.data) if array.flags.c_contiguous else None
            held, version = self._held.pop(name, (None, None))
            if snapshot is None or snapshot is not held or version != param._version:
                changed |= _assign(as_real(param), array)
            if snapshot is not None:
                self._held[name] = snapshot, param._version
        return changed

    def _pinned(self, array: np.ndarray) -> np.ndarray:
        memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        pinned = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        pinned[...] = array
        pinned.flags.writeable = memory.flags.writeable = False
        self._snapshots[pinned.ctypes.data] = pinned
        return pinned


def _assign(tensor: torch.Tensor, array: np.ndarray) -> bool:
    if np.array_equal(as_array(tensor), array):
        return False
    tensor.copy_(torch.tensor(array))
    return True


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The values as JAX holds them. On a CPU this may be a view."""
    array = tensor.numpy(force=True)
    return array.astype(np.int32) if array.dtype == np.int64 else array
