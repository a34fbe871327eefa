"""What a report is made of. All text in these is plain, never markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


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
class Figure:
    name: str  # of its files
    caption: str
    draw: Callable[[], Any]  # returns a Matplotlib figure


Block = str | Table | Figure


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
