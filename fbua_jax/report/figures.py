"""The kinds of figure: matrices, grids of pictures or scenes, and curves with bands."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fbua_jax.evaluate.metrics import Rate

_LETTER = 0.065  # inches, at the report's font size


class Matrix(NamedTuple):
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: np.ndarray


class Picture(NamedTuple):
    pixels: np.ndarray
    low: float
    high: float
    caption: str = ""
    colours: str = "gray"


class Boxed(NamedTuple):
    pixels: np.ndarray  # [height, width], in [0, 1]
    truth: np.ndarray  # [boxes, 4]
    found: np.ndarray


class Curve(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    dashed: bool = False


def rate_curve(points: Iterable[tuple[float, Rate]]) -> Curve:
    """A curve of rates in percent, with their intervals."""
    rows = [[x, *[100 * share for share in rate[:3]]] for x, rate in points]
    return Curve._make([*zip(*rows, strict=True), False])


def change_picture(delta: Any, caption: str) -> Picture:
    """Show a change at full contrast: red brightens, blue darkens."""
    reach = float(np.abs(delta).max()) or 1
    return Picture(delta, -reach, reach, caption, "RdBu_r")


def _plane(picture: Picture) -> np.ndarray:
    """What to draw: colour as it is, and other bands side by side."""
    if picture.pixels.shape[2] == 3 and picture.colours == "gray":
        return picture.pixels.clip(0, 1)
    return np.hstack(np.unstack(picture.pixels, axis=2))


def _room(labels: Sequence[str]) -> float:
    return _LETTER * max(len(line) for label in labels for line in label.split("\n"))


def matrices(
    panels: Sequence[Matrix], across: int, cell: float, top: float, hide_zeros: bool = False
) -> Figure:
    """Heat maps with their values written in. `cell` is a cell's side in inches."""
    across = min(across, len(panels))
    bands = [panels[first : first + across] for first in range(0, len(panels), across)]
    heights = [cell * max(len(p.rows) for p in band) for band in bands]
    width = max(cell * len(p.columns) + _room(p.rows) for p in panels) + 0.4
    margin = 0.8 * max(_room(p.columns) for p in panels) + 0.55
    figure = Figure((across * width, sum(heights) + len(bands) * margin), layout="constrained")
    grid = figure.add_gridspec(len(bands), across, height_ratios=heights)
    for place, panel in enumerate(panels):
        axes = figure.add_subplot(grid[place], title=panel.title, anchor="N")
        axes.imshow(panel.values, cmap="Oranges", vmin=0, vmax=top, interpolation="none")
        axes.set_yticks(range(len(panel.rows)), panel.rows)
        axes.set_xticks(
            range(len(panel.columns)),
            panel.columns,
            rotation=50,
            ha="right",
            rotation_mode="anchor",
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        for (row, column), value in np.ndenumerate(panel.values):
            if np.isfinite(value) and (value or not hide_zeros):
                ink = "white" if value > 0.6 * top else "black"
                style: dict[str, Any] = {"ha": "center", "va": "center", "size": min(8, 32 * cell)}
                axes.text(column, row, f"{value:.0f}", color=ink, in_layout=False, **style)
    return figure


def pictures(rows: Mapping[str, Sequence[Picture]]) -> Figure:
    """A grid of pictures, each row under its name."""
    side, gap, caption = 1.05, 0.06, 0.22
    left = _room(list(rows)) + 0.2
    width = left + max(map(len, rows.values())) * (side + gap)
    height = len(rows) * (side + caption) + gap
    figure = Figure((width, height))
    for row, (name, shown) in enumerate(rows.items()):
        bottom = height - (row + 1) * (side + caption)
        figure.text(
            (left - 0.1) / width, (bottom + side / 2) / height, name, ha="right", va="center"
        )
        for column, picture in enumerate(shown):
            x = left + column * (side + gap)
            axes = figure.add_axes((x / width, bottom / height, side / width, side / height))
            limits: dict[str, Any] = {"vmin": picture.low, "vmax": picture.high}
            axes.imshow(_plane(picture), picture.colours, interpolation="none", **limits)
            axes.set_title(picture.caption, size=7, pad=3, y=1)
            axes.set_axis_off()
    return figure


def scenes(columns: Mapping[str, Sequence[Boxed]]) -> Figure:
    """The same scenes in each column, under its name."""
    shapes = [boxed.pixels.shape for boxed in next(iter(columns.values()))]
    heights = [2 * height / max(height, width) for height, width in shapes]
    figure = Figure((2.05 * len(columns), sum(heights) + 0.5), layout="constrained")
    grid = figure.add_gridspec(len(heights), len(columns), height_ratios=heights)
    for column, (name, shown) in enumerate(columns.items()):
        for row, (pixels, truth, found) in enumerate(shown):
            axes = figure.add_subplot(grid[row, column], title="" if row else name)
            axes.imshow(pixels, "gray", vmin=0, vmax=1, extent=(0, pixels.shape[1], len(pixels), 0))
            for boxes, colour, margin in (truth, "#35d461", 1.5), (found, "#ff8c1a", 0):
                for box in boxes + margin * np.array([-1, -1, 1, 1]):
                    outline = Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, lw=0.7)
                    axes.add_artist(outline).set(color=colour, in_layout=False)
            axes.set_axis_off()
    return figure


def curves(
    named: Mapping[str, Curve], x_label: str, y_label: str, log: bool = False, dense: bool = False
) -> Figure:
    """`dense` curves have too many points to mark each."""
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(0, 100))
    lines = []
    for curve in named.values():
        style = ".--" if curve.dashed else "o-"
        lines += axes.plot(curve.x, curve.y, style[dense:], markersize=4, clip_on=False)
        axes.fill_between(curve.x, curve.low, curve.high, color=lines[-1].get_color(), alpha=0.15)
    if log:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    elif not dense:
        axes.set_xticks(sorted({x for curve in named.values() for x in curve.x}))
    figure.legend(lines, list(named), loc="outside right upper", frameon=False)
    return figure
