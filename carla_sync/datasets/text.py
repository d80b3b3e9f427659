"""Keeps a name from a bag as plain text, wherever it is written."""

import re
from collections.abc import Iterable

_MAX_NAME_LENGTH = 120


def file_names(wanted: Iterable[str]) -> list[str]:
    """A distinct name for each, also where the file system ignores case."""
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
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
