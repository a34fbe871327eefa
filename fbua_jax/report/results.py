"""`results.csv`: one figure a row."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from fbua_jax.evaluate.metrics import Rate

CLEAN = "none"  # the attack of unchanged images
WORST_CASE = "worst_case"  # the attack of a rung's headline figure
MEAN = "mean"  # the attack of the natural rung's headline figure
FAILED = "never moved"  # the condition of an attack that left its start as it was


@dataclass(frozen=True, kw_only=True)
class Row:
    study: str
    dataset: str
    attack: str = CLEAN
    substitute: str = ""
    victim: str = ""
    defence: str = ""
    norm: str = ""
    eps: float | None = None
    seed: int | None = None
    fold: int | None = None
    condition: str = ""
    metric: str
    rate: Rate
    rung: str = ""

    def as_dict(self) -> dict[str, Any]:
        """The row by column."""
        figures = {name: round(number, 6) for name, number in self.rate._asdict().items()}
        return {name: figures[name] if name in figures else getattr(self, name) for name in COLUMNS}


COLUMNS = (*[field.name for field in fields(Row)[:-2]], *Rate._fields, "rung")


def to_csv(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows(map(_inert, row.as_dict().values()) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
