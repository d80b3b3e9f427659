"""Formats text for files and terminals, so that a name from a bag is always treated as plain
text."""

import io
import re
from collections.abc import Iterable, Sequence

_MAX_NAME_LENGTH = 120


def file_names(wanted: Iterable[str]) -> list[str]:
    """Returns a safe and distinct file name for each text, even on a file system that ignores
    case."""
    names: list[str] = []
    for text in wanted:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[-_MAX_NAME_LENGTH:].strip("_-") or "topic"
        name, number = stem, 1
        while name.lower() in map(str.lower, names):
            number += 1
            name = f"{stem}_{number}"
        names.append(name)
    return names


def csv_cell(text: str) -> str:
    """Escapes text for a CSV cell, so that a spreadsheet does not run it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that a terminal does not obey
    them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), figures: int = 0) -> str:
    """Returns a plain-text table whose lines are never wrapped. The last `figures` columns are
    aligned right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=bool(header))
    for title in header:
        grid.add_column(Text(printable(title)))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    for column in grid.columns[len(grid.columns) - figures :]:
        column.justify = "right"
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
