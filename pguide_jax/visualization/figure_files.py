"""Writing a figure as PNG, for screens, and as PDF, for papers."""

import functools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from pguide_jax.io.atomic import write_atomically

_DOTS_PER_INCH = 130


def write_figure(path: Path, figure: Figure) -> None:
    """Write `figure` to `path` with the extensions `.png` and `.pdf`, on this host."""
    for extension in ("png", "pdf"):
        _save_figure(figure, extension, path.with_suffix(f".{extension}"))


def write_figure_atomically(path: Path, figure: Figure) -> None:
    """Like `write_figure`, but create or replace each file atomically. Every host must call it."""
    for extension in ("png", "pdf"):
        write = functools.partial(_save_figure, figure, extension)
        write_atomically(path.with_suffix(f".{extension}"), write, replace=True)


def _save_figure(figure: Figure, file_format: str, path: Path) -> None:
    # Type 42 embeds TrueType fonts. Many publishers reject the default, Type 3.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(path, format=file_format, dpi=_DOTS_PER_INCH)
    figure.set_layout_engine("none")  # The next format reuses this layout, which is slow to solve.
