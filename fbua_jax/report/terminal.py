"""The head of a report, in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from fbua_jax.report.blocks import Report, Table


def console(stderr: bool = False) -> Console:
    """Names come from the user's disk: `[red]x` and `:ship:` must stay as they are."""
    shown = Console(markup=False, emoji=False, highlight=False, stderr=stderr)
    if not shown.is_terminal:
        shown.width = 200  # a log or a pipe has no width to wrap at
    return shown


def show(report: Report) -> None:
    screen = console()
    for table in report.headline:
        screen.print(table.caption, soft_wrap=True)
        screen.print(_rich(table))
    for line in *report.summary, *report.notes:
        screen.print(line, soft_wrap=True)
    for line in report.warnings:
        screen.print(line, style="yellow", soft_wrap=True)


def _rich(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, name in enumerate(table.header):
        drawn.add_column(name, justify="left" if place < table.labels else "right", overflow="fold")
    for row in table.cells:
        drawn.add_row(*[f"{cell.text} {cell.detail}".strip() for cell in row])
    return drawn
