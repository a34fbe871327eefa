"""TFDS builders for MSTAR, SSDD and the simulated chips. They need no TensorFlow.

The first two read `manual_dir` with the same readers as every command.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from fbua_jax import data, simulate
from fbua_jax.data.prepared import require_array_record
from fbua_jax.errors import require

Examples = Iterator[tuple[int, dict[str, Any]]]
_SIDE = 128  # MSTAR's smallest chips
_SPLITS = {"all": "train", "val": "validation"}  # TFDS reserves `all`


def _features(**fields: Any) -> Any:
    # 16 bits hold 8-bit and 16-bit files exactly. TFDS shuffles, so `position` keeps the order.
    image = tfds.features.Tensor(shape=(None, None, 1), dtype=np.uint16, encoding="zlib")
    common = {"image": image, "id": tfds.features.Text(), "position": np.int64}
    return tfds.features.FeaturesDict(common | fields)


def _example(position: int, name: str, image: np.ndarray, **fields: Any) -> tuple[int, dict]:
    pixels = np.rint(image.reshape(*image.shape[:2], 1) * np.float64(65535)).astype(np.uint16)
    return position, {"image": pixels, "id": name, "position": position, **fields}


class _ChipBuilder(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=_features(label=tfds.features.ClassLabel()),
            supervised_keys=("image", "label"),
        )

    def _splits(self, splits: dict[str, data.Chips]) -> dict[str, Examples]:
        self.info.features["label"].names = list(next(iter(splits.values())).classes)
        return {_SPLITS.get(s, s): self._generate_examples(part) for s, part in splits.items()}

    def _generate_examples(self, chips: data.Chips) -> Examples:
        for row, name in enumerate(chips.ids):
            yield _example(row, name, chips.images[row], label=chips.labels[row])


class Mstar(_ChipBuilder):
    """MSTAR's standard operating condition (DARPA and AFRL), cropped to 128 px."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = "Give a folder that `fbua data` can read."

    def _split_generators(self, dl_manager: Any) -> dict[str, Examples]:
        return self._splits(data.read(dl_manager.manual_dir, crop=_SIDE, channels=1).splits)


class SimulatedSar(_ChipBuilder):
    """World 0 of the fbua-jax simulator, at 17° and 15°."""

    def _split_generators(self, dl_manager: Any) -> dict[str, Examples]:
        def chips(depression: int) -> data.Chips:
            images, labels, ids = simulate.simulate(0, depression, size=_SIDE)
            return data.Chips(images[..., None] / 255, labels, tuple(ids), simulate.CLASSES)

        return self._splits({split: chips(angle) for split, angle in simulate.DEPRESSIONS.items()})


class Ssdd(tfds.core.GeneratorBasedBuilder):
    """The SAR Ship Detection Dataset (Zhang et al., 2021)."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = Mstar.MANUAL_DOWNLOAD_INSTRUCTIONS

    def _info(self) -> Any:
        box = {"bbox": tfds.features.BBoxFeature(), "label": tfds.features.ClassLabel()}
        features = _features(objects=tfds.features.Sequence(box))
        return tfds.core.DatasetInfo(builder=self, description=self.__doc__, features=features)

    def _split_generators(self, dl_manager: Any) -> dict[str, Examples]:
        dataset = data.read_scenes(dl_manager.manual_dir)
        self.info.features["objects"]["label"].names = list(dataset.classes)
        splits = dataset.splits.items()
        return {_SPLITS.get(s, s): self._generate_examples(part) for s, part in splits}

    def _generate_examples(self, scenes: data.Scenes) -> Examples:
        for row, scene in enumerate(scenes.items):
            shares = scene.boxes[:, [1, 0, 3, 2]] / (scene.image.shape * 2)
            objects = [
                {"bbox": tfds.features.BBox(*box), "label": int(label)}
                for box, label in zip(shares.tolist(), scene.boxes[:, 4], strict=True)
            ]
            yield _example(row, scene.id, scene.pixels, objects=objects)


def prepare(name: str, folder: Path | None) -> Any:
    """Build one of the three in TFDS's folder, and return its builder."""
    require_array_record()
    builder = {kind.name: kind for kind in (Mstar, Ssdd, SimulatedSar)}[name](
        file_format="array_record"
    )
    require(
        (folder is None) == (name == SimulatedSar.name),
        "mstar and ssdd need --data DIR, and simulated_sar takes none.",
    )
    require(folder is None or folder.is_dir(), f"{folder} is not a folder.")
    require(
        not builder.is_prepared(),
        f"{name} is already prepared. To make it anew, delete {builder.data_dir}.",
    )
    config = tfds.download.DownloadConfig(manual_dir=folder, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder
