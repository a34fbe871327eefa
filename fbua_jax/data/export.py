"""Chips as pictures: class folders of PNGs, and a contact sheet."""

import os
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from fbua_jax.data.chips import Chips
from fbua_jax.data.dataset import Dataset
from fbua_jax.data.encoding import class_folder
from fbua_jax.data.listing import SPLITS
from fbua_jax.data.scenes import Scenes
from fbua_jax.errors import InputError, require

FONT_SIZE = 14
GAP = 4  # pixels between the chips of a sheet


def write_folders(dataset: Dataset[Chips], path: str | os.PathLike[str]) -> None:
    """Write `<split>/<class>/<id>.png` in 8 bits.

    An earlier copy with the same file names is replaced. A split's folder that holds any other
    file is refused: that file would be lost, or read back as part of the data.
    """
    root = Path(path)
    images: dict[Path, tuple[Chips, int]] = {}
    for split, chips in dataset.splits.items():
        require(
            chips.images.shape[3] in (1, 3),
            f"A PNG holds 1 or 3 channels; got {chips.images.shape[3]}. Use `encode_chips`.",
        )
        for row, (label, name) in enumerate(zip(chips.labels, chips.ids, strict=True)):
            folder = class_folder(chips.classes[label])
            file = Path(split, folder, name.replace("/", "_") + ".png")
            if file in images:
                raise InputError(f"Two chips would be written to {file}. Give each its own id.")
            images[file] = chips, row
    splits = {file.parts[0] for file in images}
    for split in sorted({*splits, *SPLITS}):
        for file in (root / split, *(root / split).rglob("*")):
            if file.is_file() and file.relative_to(root) not in images:
                raise InputError(f"{file} is not part of this data set. Write to an empty folder.")
    try:
        root.mkdir(parents=True, exist_ok=True)
        # `read` skips hidden folders, so an interrupted write leaves no half-filled split.
        with tempfile.TemporaryDirectory(prefix=".", dir=root) as staging:
            for file, (chips, row) in images.items():
                (staging / file).parent.mkdir(parents=True, exist_ok=True)
                _picture(chips.images[row]).save(staging / file)
            for split in splits:
                if (root / split).exists():
                    (root / split).rename(Path(staging, f"{split}.old"))
                Path(staging, split).rename(root / split)
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error}. Choose another folder.") from error


def contact_sheet(chips: Chips, per_class: int = 10) -> Image.Image:
    """Draw one named row for each class, of the same random chips every time.

    Three channels are shown in colour, and any other bands side by side.
    """
    if per_class < 1:
        raise InputError(f"A contact sheet needs at least 1 chip per class; got {per_class}.")
    font = ImageFont.load_default(FONT_SIZE)
    # Pillow's own font has no accents, and would draw boxes for them.
    letters = [unicodedata.normalize("NFD", name) for name in chips.classes]
    names = ["".join(c for c in name if not unicodedata.combining(c)) for name in letters]
    blank = _picture(np.zeros(chips.images.shape[1:], np.float32))
    across, down = blank.width + GAP, max(blank.height, FONT_SIZE) + GAP
    left = int(max(font.getlength(name) for name in names)) + 4 * GAP
    columns = min(per_class, int(np.bincount(chips.labels, minlength=1).max()))
    sheet = Image.new(blank.mode, (left + columns * across, GAP + len(names) * down), "white")
    for label, name in enumerate(names):
        top = GAP + label * down
        ImageDraw.Draw(sheet).text(
            (2 * GAP, top + (down - GAP) // 2), name, "black", font, anchor="lm"
        )
        # MSTAR's files circle the target several times, so even steps would repeat one azimuth.
        rows = np.random.default_rng(label).permutation(np.flatnonzero(chips.labels == label))
        for column, row in enumerate(sorted(rows[:columns])):
            sheet.paste(_picture(chips.images[row]), (left + column * across, top))
    return sheet


def scene_sheet(scenes: Scenes, side: int = 256, columns: int = 6) -> Image.Image:
    """Evenly spaced scenes, with their boxes."""
    shown, step = scenes.sample(4 * columns).items, side + GAP
    sheet = Image.new("RGB", (columns * step, -(-len(shown) // columns) * step), "white")
    for position, scene in enumerate(scene.fitted(side) for scene in shown):
        picture = _picture(scene.image[..., None]).convert("RGB")
        for box in scene.boxes:
            ImageDraw.Draw(picture).rectangle(box[:4].tolist(), outline="lime")
        sheet.paste(picture, (position % columns * step, position // columns * step))
    return sheet


def _picture(image: NDArray[np.float32]) -> Image.Image:
    levels = np.rint(image * 255).astype(np.uint8)
    return Image.fromarray(levels if image.shape[2] == 3 else np.hstack(np.unstack(levels, axis=2)))
