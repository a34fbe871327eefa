"""The shape that the paper's five tables share."""

from collections.abc import Iterable, Sequence

from fbua_jax.report.blocks import Cell, Table, interval
from fbua_jax.studies.ships.outcomes import Outcomes, Series
from fbua_jax.studies.ships.published import Figures

Line = tuple[str, Series, Figures | None]  # its name, its trials, and the paper's figures


def paper_table(
    outcomes: Outcomes, name: str, caption: str, first: str, lines: Sequence[Line]
) -> Table:
    """Lay out lines as the paper does, without the columns that would be empty."""
    columns: dict[str, list[Cell | str]] = {first: [title for title, _, _ in lines]}

    def add(heading: str, cells: Iterable[Cell | str]) -> None:
        if set(column := list(cells)) - {"", Cell("–")}:
            columns[heading] = column

    add("RMS", (f"{outcomes.grey_levels(s):.1f}" if s[0].eps else "" for _, s, _ in lines))
    for metric in "precision", "recall", "success", "ap50":
        cells = (outcomes.cell(s, metric, paper=(paper or {}).get(metric)) for _, s, paper in lines)
        add(metric.replace("ap", "AP"), cells)
    add("95% interval", (interval(r) if (r := outcomes.mean(s)) else "" for _, s, _ in lines))
    add("range", (outcomes.spread(series) for _, series, _ in lines))
    add("AP", (outcomes.cell(series, "ap") for _, series, _ in lines))
    return Table(name, caption, list(columns), list(zip(*columns.values(), strict=True)))
