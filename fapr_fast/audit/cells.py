"""A table, and its cells as the page, a spreadsheet and LaTeX show them."""

import itertools
import math
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

LONGEST_TEXT = 120
_HEADING_WIDTH = 12
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    # In braces, these join no ligature and are no option of the line break before them.
    | {letter: f"{{{letter}}}" for letter in "-[*"}
    | {letter: f"${letter}$" for letter in "<>|"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "`": r"\textasciigrave{}"}
    | {"'": r"\textquotesingle{}", '"': r"\texttt{\char34}"}
    | {"\N{MINUS SIGN}": "$-$", "≥": r"$\geq$", "≤": r"$\leq$", "∞": r"$\infty$"}
)


class Number(NamedTuple):
    value: float | None
    spec: str = ".1f"
    bounds: tuple[float | None, float | None] | None = None  # in a column of 95% intervals

    def __str__(self) -> str:
        return number(self.value, self.spec)

    @property
    def brackets(self) -> str:
        if self.bounds is None or self.bounds[0] is None:
            return ""
        return "({} to {})".format(*(number(bound, self.spec) for bound in self.bounds))


Cell = str | int | Number
Row = dict[str, Cell]


class Table(NamedTuple):
    """Rows have the same headings. With `blocks`, the first column is shown as a line above the rows that share it."""

    rows: list[Row]
    blocks: bool = False

    @property
    def headings(self) -> list[str]:
        return list(self.rows[0])[self.blocks :]

    def is_text(self, heading: str) -> bool:
        return isinstance(self.rows[0][heading], str)

    def sections(self) -> list[tuple[str, list[Row]]]:
        grouped = itertools.groupby(self.rows, lambda row: str(next(iter(row.values()))) if self.blocks else "")
        return [(title, list(rows)) for title, rows in grouped]

    def sheet(self) -> pd.DataFrame:
        """Plain numbers, with an interval's ends in columns of their own."""

        def spread(heading: str, cell: Cell) -> dict[str, Any]:
            if not isinstance(cell, Number):
                return {heading: cell}
            ends = zip((f"{heading}, low", f"{heading}, high"), cell.bounds or (), strict=False)
            return {name: value and round(value, 6) for name, value in ((heading, cell.value), *ends)}

        return pd.DataFrame([dict(end for item in row.items() for end in spread(*item).items()) for row in self.rows])

    def latex(self) -> str:
        """A `tabular` for booktabs, to go in the user's own float."""
        sides = {heading: "l" if self.is_text(heading) else "r" for heading in self.headings}
        stacked = {heading: r"\\".join(map(_latex, textwrap.wrap(heading, _HEADING_WIDTH))) for heading in sides}
        lines = [rf"\begin{{tabular}}{{{''.join(sides.values())}}}", r"\toprule"]
        lines.append(" & ".join(rf"\shortstack[{side}]{{{stacked[name]}}}" for name, side in sides.items()) + r" \\")
        for title, rows in self.sections():
            lines.append(r"\midrule")
            if self.blocks:
                lines.append(rf"\multicolumn{{{len(sides)}}}{{l}}{{\textbf{{{_latex(title)}}}}} \\")
            lines += [" & ".join(_latex(row[heading]) for heading in sides) + r" \\" for row in rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def number(value: float | None, spec: str = ",") -> str:
    if value is None or math.isinf(value):
        return "\N{EN DASH}" if value is None else "∞"
    return format(value, spec).replace("-", "\N{MINUS SIGN}")


def points(value: float | None, spec: str = ".1f") -> Number:
    return Number(None if value is None else 100 * value, spec)


def bounded(
    interval: Mapping[str, Any], spec: str = ".1f", least: float = 0, most: float = 1, scale: int = 100
) -> Number:
    """An interval, cut to the range that its quantity can take."""
    estimate, low, high = interval["estimate"], interval["low"], interval["high"]
    bounds = (None, None) if low is None else (scale * max(low, least), scale * min(high, most))
    return Number(None if estimate is None else scale * estimate, spec, bounds)


def brief(text: str) -> str:
    """One line, without the control characters that XML and LaTeX refuse."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[: LONGEST_TEXT + 1])
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def _latex(cell: Cell) -> str:
    if isinstance(cell, Number):
        return f"{cell} {cell.brackets}".rstrip().translate(_LATEX)
    return (brief(cell) if isinstance(cell, str) else number(cell)).translate(_LATEX)
