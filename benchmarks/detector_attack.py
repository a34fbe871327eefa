"""Attack an Ultralytics detector with our `hide` and with ART's PGD, and time both:
`python benchmarks/detector_attack.py --yolo best.pt --data DIR`.

Both change the same letterboxed, grey scenes within the same L-infinity budget, through the same
PyTorch module. ART follows Ultralytics' training loss, in steps of a quarter of the budget.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.object_detection import PyTorchYolo
from detector_check import ultralytics

from fbua_jax.attacks.detection import hide
from fbua_jax.core.threat import Threat
from fbua_jax.data import Dataset, Scene, Scenes, read_scenes
from fbua_jax.evaluate import detect
from fbua_jax.jobs.detection import measured
from fbua_jax.jobs.opening import open_detectors
from fbua_jax.jobs.options import AnyOptions
from fbua_jax.models.external.detectors.letterbox import Letterbox
from fbua_jax.settings import parse_eps


class TrainingLoss(torch.nn.Module):
    """What ART's own wrapper does, for grey images and for today's Ultralytics."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, network.args = network, ultralytics().cfg.get_cfg()

    def forward(self, images: torch.Tensor, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        batch = {"batch_idx": rows[:, 0], "cls": rows[:, 1], "bboxes": rows[:, 2:]}
        return {"total": self.network.loss(batch | {"img": images.expand(-1, 3, -1, -1)})[0].sum()}


def letterboxed(scene: Scene, letterbox: Letterbox) -> Scene:
    shift, gain = letterbox.undoing(np.array(scene.image.shape))
    boxes = np.c_[scene.boxes[:, :4] / gain + shift, scene.boxes[:, 4]]
    return Scene(scene.id, letterbox(scene.pixels).clip(0, 1), boxes)


def with_art(network: Any, scenes: Scenes, eps: float, steps: int) -> Scenes:
    images = np.stack([scene.image[None] for scene in scenes.items])
    truth = [{"boxes": s.boxes[:, :4], "labels": np.int64(s.boxes[:, 4])} for s in scenes.items]
    victim = PyTorchYolo(
        TrainingLoss(network), images.shape[1:], clip_values=(0, 1), attack_losses=("total",)
    )
    attack = ProjectedGradientDescent(
        victim, eps=eps, eps_step=eps / 4, max_iter=steps, batch_size=8, verbose=False
    )
    pairs = zip(scenes.items, attack.generate(images, truth), strict=True)
    return replace(scenes, items=tuple(replace(scene, image=x[0]) for scene, x in pairs))


def main(yolo: Path, data: Path, eps: str = "8/255", scenes: int = 48, steps: int = 10) -> None:
    """Print AP50, ships lost and time, on so many test scenes. Our time includes compiling."""
    load, threat = ultralytics().YOLO, Threat(parse_eps(eps))
    letterbox = Letterbox((load(yolo).overrides["imgsz"],) * 2)
    test = read_scenes(data, levels=True).split("test").sample(scenes)
    test = replace(test, items=tuple(letterboxed(scene, letterbox) for scene in test.items))
    (model,) = open_detectors(load(yolo), Dataset("", test.classes, {"test": test}), AnyOptions())
    test = model.data.test.load()

    def with_ours(steps: int) -> Scenes:
        change = detect.attacking(hide(steps), model.model, threat)
        return detect.changed(test, change, threat=threat)

    attacks: dict[str, Callable[[], Scenes]] = {"none": lambda: test}
    attacks[f"ART's PGD, {steps} steps"] = partial(
        with_art, load(yolo).model, test, threat.eps, steps
    )
    attacks |= {f"hide, {n} steps": partial(with_ours, n) for n in (steps // 2, steps)}
    clean = measured(model, test, detect.found_in(test, model.finder(0)))
    for name, attack in attacks.items():
        began = time.perf_counter()
        changed, seconds = attack(), time.perf_counter() - began
        result = measured(model, test, detect.found_in(changed, model.finder(0)))
        lost = result.lost(clean).sum() / clean.found.sum()
        print(f"{name}: AP50 {result.ap50[0, 0]:.1%}, lost {lost:.1%}, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
