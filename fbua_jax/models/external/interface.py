"""What every model from outside JAX is given, and what opening one returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fbua_jax.core.types import Model
from fbua_jax.settings import Preprocessing, Size, sides


@dataclass(frozen=True)
class Feeding:
    """How images reach a model from elsewhere."""

    preprocessing: Preprocessing  # its shape is the images'; its own mean and std stay 0 and 1
    size: Size | None = None  # enlarge to this after δ is added; with None, never stretch
    mean: tuple[float, ...] = ()  # one value, or one for each of the model's channels
    std: tuple[float, ...] = ()

    @property
    def sides(self) -> tuple[int, int]:
        """The height and width that the model gets."""
        return sides(self.size or self.preprocessing.size)


@dataclass(frozen=True, eq=False)
class External:
    """An opened ONNX file, PyTorch module or function."""

    fingerprint: str  # changes when the weights, code or feeding do
    predict: Callable[[np.ndarray], np.ndarray]  # [n, h, w, c] to logits; judges every figure
    model: Model | None  # differentiable, unfrozen and trainable
    no_gradient: str = ""  # why `model` is None, as a phrase for the report
    random: bool = False  # two calls on the same images differ
    notes: tuple[str, ...] = ()  # sentences for the report
    # The same model with trained variables. This one is untouched.
    with_variables: Callable[[Any], External] | None = None
    # A new model of the kind that was given, and its files by name.
    export: Callable[[], tuple[Any, dict[str, bytes]]] | None = None
