"""A report as files: one self-contained page, with its figures as PDF and tables as LaTeX."""

import base64
import io
from typing import Any

import jinja2
import matplotlib

from fbua_jax.report.blocks import Plot, Report, Table
from fbua_jax.report.latex import to_latex

_DPI = 130
_STYLE: Any = {
    "font.size": 8,
    "text.parse_math": False,  # a class may be called $x$
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render(report: Report) -> dict[str, bytes | str]:
    """File contents by relative path."""
    blocks = [*report.headline, *[b for section in report.sections for b in section.blocks]]
    files: dict[str, bytes | str] = {}
    pictures = {}
    for block in blocks:
        if isinstance(block, Table):
            files[f"tables/{block.name}.tex"] = to_latex(block)
        elif isinstance(block, Plot):
            png, pdf, inches = _draw(block)
            files |= {f"figures/{block.name}.png": png, f"figures/{block.name}.pdf": pdf}
            pictures[block.name] = {"data": base64.b64encode(png).decode(), "inches": inches}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    files["report.html"] = templates.get_template("page.html").render(
        report=report, pictures=pictures
    )
    return files


def _draw(block: Plot) -> tuple[bytes, bytes, float]:
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = block.draw()
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is the slow part, and it is done
        figure.savefig(pdf, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue(), figure.get_figwidth()
