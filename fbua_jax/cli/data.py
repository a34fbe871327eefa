"""`fbua data`: what a folder of chips or scenes holds."""

import json
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from fbua_jax.cli.options import Data
from fbua_jax.data import Chips, Dataset, contact_sheet, read, read_scenes, scene_sheet
from fbua_jax.data.detection import holds_scenes
from fbua_jax.data.files import root_of
from fbua_jax.data.pixels import show_channels
from fbua_jax.errors import InputError, require
from fbua_jax.settings import given


def run(options: Data) -> None:
    if options.sheet and options.sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet must be a .png file, such as sheet.png; got {options.sheet}.")
    root = root_of(options.path)  # which lists its files once for both calls
    shared: dict[str, Any] = {"scale": options.scale, "classes": options.classes or None}
    fit = given(
        crop=options.crop, resize=options.resize, pad=options.pad, channels=options.channels
    )
    dataset: Dataset[Any]
    if detection := holds_scenes(root):
        require(
            not fit.keys() - {"crop"},
            f"--resize, --pad and --channels apply to chips, but {options.path} holds scenes.",
        )
        dataset = read_scenes(root, unlabelled=options.unlabelled, **shared)
    else:
        dataset = read(root, filter=options.filter, condition=options.condition, **fit, **shared)
    if options.sheet:
        _save_sheet(dataset, options.sheet)
    if options.json:
        print(json.dumps(_summary(dataset), indent=2))
    else:
        _show(_summary(dataset), "boxes" if detection else "chips")


def _summary(dataset: Dataset) -> dict[str, Any]:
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
    images = next(iter(dataset.splits.values()))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        (contact_sheet(images) if isinstance(images, Chips) else scene_sheet(images)).save(file)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error}. Choose another --sheet.") from error
