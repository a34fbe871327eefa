"""Tables as LaTeX, for `booktabs`."""

from collections.abc import Iterable

from fbua_jax.report.blocks import Cell, Table

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after \\, a bare [ or * would be read as its argument
        "*": "{*}",
        "δ": r"$\delta$",
        "ε": r"$\epsilon$",
        "σ": r"$\sigma$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
        "†": r"\dag{}",
    }
)


def to_latex(table: Table) -> str:
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{table.caption.translate(_ESCAPES)}}}",
        rf"\label{{tab:{table.name}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _line(map(Cell, table.header)),
        r"\midrule",
        *map(_line, table.cells),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _line(cells: Iterable[Cell]) -> str:
    def written(cell: Cell) -> str:
        detail = cell.detail and rf" {{\scriptsize {cell.detail.translate(_ESCAPES)}}}"
        return cell.text.translate(_ESCAPES) + detail

    return " & ".join(map(written, cells)) + r" \\"
