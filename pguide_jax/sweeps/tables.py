"""Tables of text cells, formatted as Markdown and as LaTeX."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_LATEX_REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # After the `\\` that ends a row, LaTeX reads `[` and `*` as arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


class BoldText(str):
    """The text of a cell that is printed in bold."""


class Table(NamedTuple):
    """Unescaped text in rows of equal length.

    Attributes:
        header: The title of each column.
        rows: The cells of each row.
        text_column_count: The number of leading columns that are not right-aligned in LaTeX.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int

    def format_markdown(self) -> str:
        """Return a table in GitHub's Markdown."""
        header, *rows = self._format_cells(escape_markdown, "**%s**")
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))

    def format_latex(self, comments: Sequence[str]) -> str:
        """Return a `tabular` for the booktabs package, below one comment line for each comment."""
        header, *rows = (
            " & ".join(row) + r" \\" for row in self._format_cells(_escape_latex, r"\textbf{%s}")
        )
        alignment = ("l" * self.text_column_count).ljust(len(self.header), "r")
        lines = [
            *(f"% {' '.join(comment.split())}" for comment in comments),
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        return [
            [
                bold_template % escape(cell) if isinstance(cell, BoldText) else escape(cell)
                for cell in row
            ]
            for row in (self.header, *self.rows)
        ]


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX_REPLACEMENTS)
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would form a dash.
