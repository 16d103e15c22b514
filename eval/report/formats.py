"""Writes tables as Markdown, CSV and LaTeX. Names are escaped, so whatever they hold stays text."""

import csv
import io
import re

from .tables import Figure, Table

LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # they would be read as options of the line break before them
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}


def markdown(tables: list[Table], cautions: list[str]) -> str:
    def text(cell: object) -> str:
        return str(cell) if isinstance(cell, Figure) else re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", _one_line(cell))

    parts = [f"**Caution.** {text(each)}" for each in cautions]
    for table in tables:
        rows = [[text(cell) for cell in row] for row in (table.header, ["---"] * len(table.header), *table.rows)]
        parts += [f"## {text(table.title)}", "\n".join(f"| {' | '.join(row)} |" for row in rows), text(table.note)]
    return "\n\n".join(parts) + "\n"


def latex(tables: list[Table], cautions: list[str]) -> str:
    def text(cell: object) -> str:
        return "".join(LATEX.get(sign, sign) for sign in _one_line(cell))

    lines = ["% Needs \\usepackage{booktabs}.", *(f"% Caution: {text(each)}" for each in cautions)]
    for table in tables:
        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table.header, *table.rows))
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{text(table.title)}. {text(table.note)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def comma_separated(tables: list[Table]) -> str:
    """Return CSV with one line for each figure, at full precision."""

    def text(cell: object) -> str:
        return re.sub(r"^(?=\s*[=+\-@])", "'", _one_line(cell))  # a spreadsheet would run it as a formula

    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(["table", "row", "column", "value", "standard_error", "low", "high", "noise"])
    for table in tables:
        for name, *cells in table.rows:
            for column, cell in zip(table.header[1:], cells, strict=True):
                if isinstance(cell, Figure):
                    interval = (*cell.interval, cell.noise) if cell.interval else ("", "", "")
                    writer.writerow([text(table.title), text(name), text(column), cell.value, cell.error, *interval])
                elif cell:
                    writer.writerow([text(table.title), text(name), text(column), text(cell), "", "", "", ""])
    return out.getvalue()


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())
