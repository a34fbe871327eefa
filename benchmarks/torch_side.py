"""The peers' side of the benchmark, with fused optimisers and denormals flushed."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from sides import Run, Task
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn.functional import cosine_similarity, cross_entropy, softplus
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import CLASSES, load_weights, twin

EPS, CANDIDATES = 16 / 255, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _InBfloat16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.model(images).float()


def model_of(task: Task, weights: list[np.ndarray]) -> nn.Module:
    size = task.images.shape[1]
    return load_weights(twin(task.model, size), size, weights).eval()


@torch.no_grad()
def logits(model: nn.Module, images: np.ndarray) -> np.ndarray:
    answers = model.eval()(_tensor(images)).numpy()
    return answers[..., 4:] if answers.ndim == 3 else answers


@torch.no_grad()
def flops(model: nn.Module, images: np.ndarray) -> int:
    """Of one image's forward pass, by direct convolution."""
    with FlopCounterMode(display=False) as counter:
        model(_tensor(images[:1]))
    return counter.get_total_flops()


def choices(
    task: Task, weights: list[np.ndarray], settings: Sequence[str]
) -> dict[str, Callable[[], Run]]:
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    # Training cannot fold its batch norms, and the libraries call a model in too many ways.
    unfit = {"training": "folded", "deepfool": "compiled", "deepfool_uap": "compiled"}
    fit = [setting for setting in settings if setting != unfit.get(task.work)]
    return {setting: partial(_prepare, task, weights, setting) for setting in fit}


def whole_cosine_uap(task: Task, weights: list[np.ndarray]) -> None:
    model, images = model_of(task, weights).requires_grad_(False), _tensor(task.images).contiguous()
    delta = torch.empty_like(images[:1]).uniform_(-EPS, EPS).requires_grad_()
    optimizer = torch.optim.Adam([delta], 0.1)
    for _ in range(5):
        for rows in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            x = images[rows]
            cosine_similarity(model(x), model((x + delta).clamp(0, 1))).mean().backward()
            optimizer.step()
            delta.data.clamp_(-EPS, EPS)


def _tensor(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def _losses(answers: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A detector's is far cheaper than the real one that our side computes."""
    if answers.ndim == 3:
        return softplus(answers).sum((1, 2))
    return cross_entropy(answers, labels.long(), reduction="none")


def configured(
    model: nn.Module, task: Task, setting: str
) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The model, images and labels as a setting has them."""
    training = task.work == "training"
    if setting in ("folded", "compiled") and not training:
        model = fuse(model)
    layout = torch.contiguous_format if setting == "eager" else torch.channels_last
    model = model.to(memory_format=layout).train(training).requires_grad_(training)
    model = model.to(DEVICE)
    if task.precision == "bfloat16":
        model = _InBfloat16(model if training else model.bfloat16())
    if setting == "compiled":
        model = torch.compile(model, options={"freezing": task.work in ("inference", "noe")})
    images = _tensor(task.images).contiguous(memory_format=layout)
    return model, images.to(DEVICE), torch.from_numpy(task.labels).to(DEVICE)


def _prepare(task: Task, weights: list[np.ndarray], setting: str) -> Run:
    model, x, y = configured(model_of(task, weights), task, setting)
    work = _WORKS[task.work](model, x, y)

    def run() -> int:
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return len(x)

    return run


def _descending(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> None:
    optimizer.zero_grad()
    loss().mean().backward()
    optimizer.step()


def _training(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return partial(_descending, optimizer, lambda: _losses(model(x), y))


def _df_uap(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable:
    delta = torch.zeros_like(x[:1], requires_grad=True)
    optimizer = torch.optim.Adam([delta], 0.1, fused=True)

    def step() -> None:
        _descending(optimizer, lambda: -_losses(model((x + delta).clamp(0, 1)), y))
        delta.data.clamp_(-EPS, EPS)

    return step


def _noe(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable:
    @torch.no_grad()
    def one_round() -> torch.Tensor:
        tried = [(x + EPS / 2 * torch.randn_like(x)).clamp(0, 1) for _ in range(CANDIDATES)]
        worst = torch.stack([_losses(model(each), y) for each in tried]).argmax(0)
        return torch.stack(tried)[worst, torch.arange(len(x))]

    return one_round


def _deepfool(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable:
    import foolbox

    attack = foolbox.attacks.L2DeepFoolAttack(steps=10)
    return partial(attack.run, foolbox.PyTorchModel(model, (0, 1)), x, y.long())


def _deepfool_uap(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable:
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    victim = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], CLASSES, clip_values=(0, 1)
    )
    inner = {"max_iter": 10, "epsilon": 0.02, "verbose": False}
    attack = UniversalPerturbation(victim, "deepfool", inner, 0, 1, EPS, verbose=False)
    return partial(attack.generate, x.numpy(force=True))


_WORKS = {
    "df_uap": _df_uap,
    "training": _training,
    "inference": lambda model, x, y: torch.no_grad()(lambda: model(x)),
    "noe": _noe,
    "deepfool": _deepfool,
    "deepfool_uap": _deepfool_uap,
}
