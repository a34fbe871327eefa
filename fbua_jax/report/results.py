"""`results.csv`: one figure a row."""

import csv
import io
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields

from fbua_jax.evaluate.metrics import Rate

CLEAN = "none"  # the attack of unchanged images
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


COLUMNS = (*[field.name for field in fields(Row)[:-1]], *Rate._fields)


def to_csv(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for row in rows:
        *labels, rate = astuple(row)
        writer.writerow([*map(_inert, labels), *[round(number, 6) for number in rate]])
    return text.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
