"""What a report is made of. All text in these is plain, never markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fbua_jax.evaluate.metrics import Rate
from fbua_jax.report.results import Row


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""  # shown smaller: an interval, or the published figure
    shade: float | None = None  # a rate in [0, 1]


@dataclass(frozen=True)
class Table:
    name: str  # of its file
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    labels: int = 1  # leading columns that hold names, not figures

    @property
    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    draw: Callable[[], Any]  # returns a Matplotlib figure


Block = str | Table | Plot


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Report:
    title: str
    summary: Sequence[str]
    warnings: Sequence[str]
    headline: Sequence[Table]  # also printed in the terminal
    sections: Sequence[Section]
    notes: Sequence[str]


class Finding(NamedTuple):
    """What one study adds to `results.csv` and to the page."""

    rows: list[Row]
    blocks: list[Block]


def percent(rate: Rate | None, paper: float | None = None) -> Cell:
    """Show a rate in percent, with the published one in brackets."""
    if rate is None:
        return Cell("–")
    return Cell(f"{100 * rate.value:.1f}", "" if paper is None else f"({paper:.1f})", rate.value)


def interval(rate: Rate) -> str:
    return f"{100 * rate.low:.1f}–{100 * rate.high:.1f}"
