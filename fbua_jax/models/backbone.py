"""ResNet18's weights from photographs, as the start of the default detector."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from fbua_jax.core.types import Model
from fbua_jax.errors import InputError, require
from fbua_jax.models.layers import FOLDABLE
from fbua_jax.models.network import network_of
from fbua_jax.models.resnet_fpn import STEM
from fbua_jax.presets import BACKBONE

_REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"  # of `BACKBONE`
_FILE = "model.safetensors"
_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's
# A norm undoes a kernel's scale, so that only sets how fast it learns. All are given this length.
_KERNEL_LENGTH = 2.5


def backbone_file(source: str | os.PathLike[str] = BACKBONE) -> Path:
    """Find a ResNet18's weights: in a .safetensors file, in its folder, or for `BACKBONE` on
    the Hugging Face Hub, which is asked only once.
    """
    path = Path(source)
    if source != BACKBONE or path.exists():
        file = path / _FILE if path.is_dir() else path
        require(
            file.is_file(),
            f"--backbone takes {BACKBONE}, a ResNet18's .safetensors file, a folder with {_FILE}, "
            f"or none; there is no file '{file}'.",
        )
        return file
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.hf_hub_download(BACKBONE, _FILE, revision=_REVISION))
    except Exception as error:  # its own errors, and those of its HTTP client
        raise InputError(
            f"Cannot download {BACKBONE} from huggingface.co ({type(error).__name__}). Pass "
            f"--backbone with a copy of its {_FILE}, or --backbone none to start from random "
            "weights."
        ) from error


def read_backbone(file: Path) -> dict[str, np.ndarray]:
    """Read and check the layers that `with_backbone` uses, named as timm and torchvision do."""
    shapes: dict[str, tuple[int, ...]] = {}
    for conv, norm, kernel in _layers().values():
        shapes[f"{conv}.weight"] = kernel
        for field in "weight", "bias", "running_mean", "running_var":
            shapes[f"{norm}.{field}"] = kernel[:1]
    try:
        with safe_open(file, "numpy") as tensors:
            weights = {name: np.asarray(tensors.get_tensor(name), np.float32) for name in shapes}
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{file} is not a ResNet18 in the safetensors format: {error}.") from error
    for name, shape in shapes.items():
        require(
            weights[name].shape == shape,
            f"{file} is not a ResNet18: {name} is {list(weights[name].shape)}, not {list(shape)}.",
        )
    return weights


def _layers() -> dict[tuple[str, ...], tuple[str, str, tuple[int, ...]]]:
    """For each of our layers: the names of its convolution and its norm, and its kernel's shape."""
    layers: dict = {("stem",): ("conv1", "bn1", (STEM, 3, 7, 7))}
    for stage, block in np.ndindex(3, 2):
        ours, theirs = f"layer{stage + 1}_{block}", f"layer{stage + 1}.{block}"
        wide = STEM << stage
        inputs = wide // 2 if stage and not block else wide
        layers[ours, "conv1"] = f"{theirs}.conv1", f"{theirs}.bn1", (wide, inputs, 3, 3)
        layers[ours, "conv2"] = f"{theirs}.conv2", f"{theirs}.bn2", (wide, wide, 3, 3)
        if inputs < wide:
            shortcut = f"{theirs}.downsample"
            layers[ours, "shortcut"] = f"{shortcut}.0", f"{shortcut}.1", (wide, inputs, 1, 1)
    return layers


def with_backbone(model: Model, weights: Mapping[str, np.ndarray]) -> Model:
    """The same `resnet_fpn`, with a ResNet18's weights in its backbone.

    A narrower one takes the channels whose norms have the largest gains. Liu et al., Learning
    Efficient Convolutional Networks through Network Slimming, 2017.
    """
    variables, layers = jax.tree.map(np.array, model.variables), _layers()
    stem = variables["params"]["stem"]["kernel"].shape[-1]
    require(stem <= STEM, "A backbone is too narrow for a --width above 1.")

    def strongest(*paths: tuple[str, ...]) -> np.ndarray:
        gains = np.abs([weights[f"{layers[path][1]}.weight"] for path in paths]).sum(0)
        return np.sort(np.argsort(-gains)[: len(gains) * stem // STEM])

    def copy(path: tuple[str, ...], inputs: np.ndarray | None, outputs: np.ndarray) -> None:
        conv, norm, _ = layers[path]
        kernel = weights[f"{conv}.weight"][outputs].transpose(2, 3, 1, 0)
        scale, bias, mean, variance = (
            weights[f"{norm}.{field}"][outputs]
            for field in ("weight", "bias", "running_mean", "running_var")
        )
        if inputs is None:
            kernel, mean = _for_grey(model, kernel, mean)
        else:
            kernel = kernel[:, :, inputs]
            factor = _KERNEL_LENGTH / np.sqrt((kernel**2).sum((0, 1, 2)).mean())
            kernel, mean, variance = factor * kernel, factor * mean, factor**2 * variance
        params, statistics = variables["params"], variables["batch_stats"]
        for name in path:
            params, statistics = params[name], statistics[name]
        params |= {"kernel": kernel, FOLDABLE: {"scale": scale, "bias": bias}}
        statistics[FOLDABLE] = {"mean": mean, "var": variance}

    copy(("stem",), None, kept := strongest(("stem",)))
    for stage in 1, 2, 3:
        first, second = f"layer{stage}_0", f"layer{stage}_1"
        inputs = kept
        if stage > 1:
            kept = strongest((first, "shortcut"), (first, "conv2"), (second, "conv2"))
            copy((first, "shortcut"), inputs, kept)
        for block, read in (first, inputs), (second, kept):
            copy((block, "conv1"), read, inner := strongest((block, "conv1")))
            copy((block, "conv2"), inner, kept)
    return replace(model, variables=jax.tree.map(np.float32, variables))


def _for_grey(model: Model, kernel: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stem's kernel and its norm's mean, for one channel that is normalised as `model` does."""
    used = network_of(model).preprocessing
    offset = np.einsum("ijcf,c->f", kernel, (_MEAN - used.mean) / _STD)
    return np.einsum("ijcf,c->ijf", kernel, used.std / _STD)[:, :, None], mean + offset
