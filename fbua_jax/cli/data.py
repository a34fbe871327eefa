"""`fbua data`: what a folder of chips or scenes holds."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from fbua_jax.errors import InputError, require
from fbua_jax.settings import Condition, Filter, Unlabelled, given

if TYPE_CHECKING:
    from fbua_jax.data import Dataset

Sides = Annotated[tuple[int, ...] | None, tyro.conf.arg(metavar="H [W]")]


@dataclass(frozen=True)
class Data:
    """Show what a folder of images holds: counts, brightness, files left out and duplicates."""

    path: tyro.conf.Positional[str]
    """Class folders, a release of MSTAR, an .npz file, labelled scenes, or tfds:NAME."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON instead of a table."""
    crop: Sides = None
    """Keep the centre of each chip: a side, or a height and a width. By default 88."""
    resize: Sides = None
    """Instead, resample each whole chip to this size."""
    pad: Sides = None
    """Instead, centre each chip on black of this size."""
    filter: Filter = "bilinear"
    """Pillow's filter, for --resize."""
    channels: int | None = None
    """1 for grey or luminance, 3 for colour. By default as many as the files hold."""
    scale: float | None = None
    """Raw magnitude that maps to white. By default 65535 for 16-bit files, 1 for floats, and a
    level set chip by chip for raw MSTAR files."""
    classes: tuple[str, ...] = ()
    """Classes to read, in order. By default all of them, sorted by name."""
    condition: Condition = "standard"
    """Which chips of MSTAR's releases are the test split."""
    unlabelled: Unlabelled | None = None
    """Whether a scene with no label file is empty sea, or is skipped. By default it is empty, but
    if most scenes of a folder have none, you must choose."""
    sheet: Path | None = None
    """Write a contact sheet of the first split to this .png file."""

    def run(self) -> None:
        from fbua_jax.data import read, read_scenes
        from fbua_jax.data.detection import holds_scenes
        from fbua_jax.data.files import root_of

        if self.sheet and self.sheet.suffix.lower() != ".png":
            raise InputError(f"--sheet must be a .png file, such as sheet.png; got {self.sheet}.")
        root = root_of(self.path)  # which lists its files once for both calls
        options: dict[str, Any] = {"scale": self.scale, "classes": self.classes or None}
        fit = given(crop=self.crop, resize=self.resize, pad=self.pad, channels=self.channels)
        dataset: Dataset[Any]
        if detection := holds_scenes(root):
            require(
                not fit.keys() - {"crop"},
                f"--resize, --pad and --channels apply to chips, but {self.path} holds scenes.",
            )
            dataset = read_scenes(root, unlabelled=self.unlabelled, **options)
        else:
            dataset = read(root, filter=self.filter, condition=self.condition, **fit, **options)
        if self.sheet:
            _save_sheet(dataset, self.sheet)
        if self.json:
            print(json.dumps(_summary(dataset), indent=2))
        else:
            _show(_summary(dataset), "boxes" if detection else "chips")


def _summary(dataset: Dataset) -> dict[str, Any]:
    from fbua_jax.data import Chips

    first = next(iter(dataset.splits.values()))
    splits = {}
    for split, chips in dataset.splits.items():
        labels, means = chips.brightness()
        by_class = {name: means[labels == i] for i, name in enumerate(chips.classes)}
        present = {name: values for name, values in by_class.items() if len(values)}
        splits[split] = {
            "images": len(chips),
            "classes": {name: len(values) for name, values in present.items()},
            "brightness": {
                name: round(float(values.mean()), 6) for name, values in present.items()
            },
        }
    return {
        "name": dataset.name,
        "classes": dataset.classes,
        "shape": first.images.shape[1:] if isinstance(first, Chips) else None,
        "splits": splits,
        "duplicates": dataset.duplicates,
        "conflicts": dataset.conflicts,
        "notes": dataset.notes,
    }


def _show(summary: dict[str, Any], counted: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from fbua_jax.data.pixels import show_channels

    table = Table(box=box.SIMPLE, show_footer=True)
    table.add_column("class", "total", overflow="fold")
    for name, split in summary["splits"].items():
        table.add_column(
            f"{name}\n{counted}", f"{sum(split['classes'].values()):,}", justify="right"
        )
        table.add_column("mean\nof 255", justify="right")
    for name in summary["classes"]:
        cells = [name]
        for split in summary["splits"].values():
            count, mean = split["classes"].get(name, 0), split["brightness"].get(name)
            cells += [f"{count:,}", f"{255 * mean:.1f}" if count else "-"]
        table.add_row(*cells)

    # The reports' console would import JAX. Names such as `[red]x` must stay as they are.
    width = None if sys.stdout.isatty() else 200
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(summary["name"], style="bold")
    console.print(table)
    if counted == "boxes":
        images = [f"{split['images']:,} {name}" for name, split in summary["splits"].items()]
        console.print(f"Images: {', '.join(images)}.")
    else:
        rows, columns, channels = summary["shape"]
        console.print(f"Chips as read: {rows} × {columns} px, {show_channels(channels)}.")
    for note in summary["notes"]:
        console.print(note, soft_wrap=True)
    if len(summary["splits"]) > 1 and not summary["duplicates"]:
        console.print("No duplicates across splits.")


def _save_sheet(dataset: Dataset, file: Path) -> None:
    from fbua_jax.data import Chips, contact_sheet, scene_sheet

    images = next(iter(dataset.splits.values()))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        (contact_sheet(images) if isinstance(images, Chips) else scene_sheet(images)).save(file)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error}. Choose another --sheet.") from error
