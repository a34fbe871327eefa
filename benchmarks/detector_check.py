"""Compare our clean AP50 of other people's detectors with that of their makers' own code:
`python benchmarks/detector_check.py --data DIR --yolo best.pt --torchvision package.module:build`.

The makers' boxes are scored by pycocotools. Ultralytics is needed for `--yolo`.
"""

import io
import os
import pkgutil
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import tyro
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.io import decode_image

import fbua_jax
from fbua_jax.data import Scenes, read_scenes

type Predict = Callable[[Path], np.ndarray]  # rows of corners and score
_AS_IN_VAL = {"conf": 0.001, "iou": 0.7}  # `predict` and `export` default to fewer boxes


def coco_ap50(folder: Path, scenes: Scenes, predict: Predict) -> float:
    def entry(image: int, box: np.ndarray) -> dict[str, Any]:
        bbox = [*box[:2].tolist(), *(box[2:4] - box[:2]).tolist()]
        return {"image_id": image, "category_id": 1, "bbox": bbox, "area": bbox[2] * bbox[3]}

    ships = [entry(n, box) for n, scene in enumerate(scenes.items) for box in scene.boxes]
    found = [
        entry(n, row) | {"score": float(row[4])}
        for n, name in enumerate(scenes.ids)
        for row in predict(folder / name)
    ]
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "images": [{"id": n} for n in range(len(scenes))],
            "categories": [{"id": 1}],
            "annotations": [ship | {"id": n, "iscrowd": 0} for n, ship in enumerate(ships, 1)],
        }
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[1]


def ultralytics() -> Any:
    """Import it with its analytics and downloads off."""
    os.environ["YOLO_OFFLINE"] = "True"
    import ultralytics

    ultralytics.settings.update({"sync": False})
    return ultralytics


def yolo_forms(weights: Path, folder: Path) -> dict[str, tuple[Any, Predict]]:
    """The module and its two exports, each as we open it and as Ultralytics runs it."""
    load, copy = ultralytics().YOLO, shutil.copy(weights, folder)

    def predictor(source: Path) -> Predict:
        model = load(source, task="detect")
        return lambda file: model.predict(file, **_AS_IN_VAL, verbose=False)[0].boxes.data.numpy()

    forms = {"module": (load(weights), predictor(weights))}
    for name, options in {"ONNX": {}, "ONNX with NMS": {"nms": True, **_AS_IN_VAL}}.items():
        made = load(copy).export(format="onnx", simplify=False, **options)
        file = Path(made).rename(folder / f"{len(forms)}.onnx")
        forms[name] = file, predictor(file)
    return forms


def torchvision_form(module: torch.nn.Module) -> tuple[Any, Predict]:
    @torch.no_grad()
    def predict(file: Path) -> np.ndarray:
        (found,) = module.eval()([decode_image(file, "RGB") / 255])
        return np.c_[found["boxes"], found["scores"]]

    return module, predict


def main(data: Path, yolo: Path | None = None, torchvision: str | None = None) -> None:
    """Print both figures for each form. The data must have one class."""
    scenes = read_scenes(data, levels=True).split("test")
    with TemporaryDirectory() as folder:
        forms = yolo_forms(yolo, Path(folder)) if yolo else {}
        if torchvision:
            sys.path.append("")  # the module may lie in the current folder, as for `fbua`
            forms["torchvision"] = torchvision_form(pkgutil.resolve_name(torchvision)())
        for name, (model, predict) in forms.items():
            ours = fbua_jax.audit(model, data, only="clean").summary["models"][0]["clean"]["value"]
            theirs = coco_ap50(data, scenes, predict)
            print(f"{name}: ours {ours:.2%}, its maker's {theirs:.2%}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
