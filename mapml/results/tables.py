"""One table, shown as text in a terminal and as HTML in a notebook."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

_MOST_ROWS = 40


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    footer: Sequence[Sequence[Any]] = ()  # rows that are never cut

    def text(self) -> str:
        lines = [list(self.header), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)]).rstrip()
            for line in lines
        ]
        return "\n".join([self.title, *aligned, *(textwrap.fill(note, 100) for note in self.notes)])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row(cells, "td") for cells in self._cells())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep MathJax from reading a dollar sign in a column's name as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><caption>{html.escape(self.title)}</caption>'
            f"<thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )

    def _cells(self) -> list[list[str]]:
        rows = list(self.rows)
        if len(rows) > _MOST_ROWS:
            hidden = len(rows) - _MOST_ROWS + 1
            rows[_MOST_ROWS - 11 : -10] = [[f"({hidden} more)", *[""] * (len(self.header) - 1)]]
        return [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in (*rows, *self.footer)]


class Tabular:
    """A result that prints as its table."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


def number(value: Any, error: Any = math.nan, digits: int = 5) -> str:
    """`value` to a few digits, or as many as it takes to show a change of the size of `error`."""
    if value is None:
        return ""
    if 0 < error < abs(value) < math.inf and error > 1e-11 * abs(value):
        digits = max(digits, 2 + math.ceil(math.log10(abs(value) / error)))
    return f"{float(value):.{digits}g}"
