"""Time each feature on a small input and on ten times the usual one, by command and from Python:
`python benchmarks/features.py --chips DIR --scenes DIR --detector FILE`.

The classifier is a very small network, so that the time is that of our own code.
"""

import contextlib
import io
import os
import shutil
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sides
import tyro

_SIDE = 48


class Feature(NamedTuple):
    call: str
    usual: int  # images: those of MSTAR's or SSDD's split, or an audit's default sample
    flags: dict[str, Any]
    on_scenes: bool = False


def _on_chips(call: str, usual: int, **flags: Any) -> Feature:
    return Feature(call, usual, {"crop": _SIDE, **flags})


FEATURES = {
    "universal": _on_chips("audit", 2425, only=["controls", "query", "white_box"]),
    "autoattack": _on_chips("audit", 100, only=["per_image"]),
    "corruptions": _on_chips("audit", 1000, only=["natural"]),
    "certificates": _on_chips("audit", 200, only=["certified"], eps="1/255"),
    "hardening": _on_chips("harden", 2747, only=["clean"], epochs=2),
    "detection": Feature("audit", 232, {"only": ["clean"]}, on_scenes=True),
    "training_set": Feature("harden", 100, {"defence": "fgsm"}, on_scenes=True),
}


def main(
    chips: Path, scenes: Path, detector: Path, features: tuple[str, ...] = tuple(FEATURES)
) -> None:
    """Print a Markdown table of seconds and peak GiB. Each run is a new process, with no cache.

    Args:
        chips: Class folders with no split. They are resized to 48 px, and repeated as needed.
        scenes: SSDD in YOLO's layout. Its scenes are repeated too.
        detector: An ONNX file.
        features: The rows to run.
    """
    print("| Feature | Images | Command | Python |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with sides.process() as run:
            classifier, images, labels = run(_small_classifier, chips, folder)
        for title in features:
            feature = FEATURES[title]
            for count in feature.usual // 10, feature.usual * 10:
                counts = {"train": count, "test": min(count, feature.usual // 10)}
                if feature.call == "audit":
                    counts = {"train": feature.usual, "test": count}
                if feature.on_scenes:
                    model, data = detector, _scenes(scenes, counts, folder / f"{title}{count}")
                else:
                    model, data = classifier, _chips(images, labels, counts, folder / "chips.npz")
                cells = []
                for way in _by_command, _from_python:
                    with tempfile.TemporaryDirectory() as out, sides.process() as run:
                        cells.append(run(_measured, partial(way, feature, model, data), Path(out)))
                print(f"| {title} | {count:,} | {' | '.join(cells)} |", flush=True)


def _measured(work: Any, out: Path) -> str:
    os.environ["XDG_CACHE_HOME"] = str(out / "cache")
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work(out / "run")
    return f"{time.perf_counter() - began:.0f} s, {sides.peak_memory():.1f} GiB"


def _by_command(feature: Feature, model: Path, data: Path, out: Path) -> None:
    from fbua_jax.cli import main

    flags = {"model": model, "data": data, "out": out, **feature.flags}
    words = [word for key, value in flags.items() for word in (f"--{key}", *np.ravel(value))]
    main([feature.call, *map(str, words)])


def _from_python(feature: Feature, model: Path, data: Path, out: Path) -> None:
    import fbua_jax

    fbua_jax.split_cores()
    getattr(fbua_jax, feature.call)(model, data, out=out, **feature.flags)


def _small_classifier(source: Path, folder: Path) -> tuple[Path, np.ndarray, np.ndarray]:
    """Train a network in PyTorch, and give its ONNX file and the chips."""
    import torch
    from torch import nn

    from fbua_jax import data

    chips = data.read(source, resize=_SIDE).split("all")
    images, labels = np.asarray(chips.images), np.asarray(chips.labels)
    x, y = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels).long()
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    module = nn.Sequential(*layers, nn.LazyLinear(len(chips.classes)))
    module(x[:1])
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for rows in torch.randint(len(x), (1000, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
    file, free = folder / "small.onnx", [{0: torch.export.Dim("n")}]
    torch.onnx.export(
        module.eval(), (x[:2],), file, dynamic_shapes=free, external_data=False, verbose=False
    )
    return file, images, labels


def _chips(images: np.ndarray, labels: np.ndarray, counts: dict[str, int], file: Path) -> Path:
    """Draw chips for each split, with a little noise, so that no two are equal."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in counts.items():
        rows = rng.integers(len(images), size=count)
        noisy = 255 * images[rows] + rng.normal(0, 2, (count, *images.shape[1:]))
        arrays |= {f"x_{split}": np.uint8(noisy.clip(0, 255)), f"y_{split}": labels[rows]}
    np.savez(file, **arrays)
    return file


def _scenes(source: Path, counts: dict[str, int], folder: Path) -> Path:
    for split, count in zip(("train", "val"), counts.values(), strict=True):
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
            files = cycle(sorted((source / kind / split).iterdir()))
            for number, file in enumerate(islice(files, count)):
                shutil.copy(file, folder / kind / split / f"{split}{number}{file.suffix}")
    return folder


if __name__ == "__main__":
    tyro.cli(main)
