"""Reads the manual's sections, tables and commands."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")])
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(path):
    """Returns a page's text without its code blocks."""
    return _CODE_BLOCK.sub("", path.read_text())


def table(page, heading):
    """Returns the cells of the first table under a heading of a reference page, row by row."""
    text = prose(ROOT / "docs/reference" / page)
    section = re.search(
        rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL
    )
    lines = re.search(r"(^\|.*\n)+", section[1], re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines[2:]]


def code_words(cell):
    return re.findall(r"`([^`]+)`", cell)


def names(page, heading):
    """Returns the names in the first column of a table."""
    return {name for row in table(page, heading) for name in code_words(row[0])}


def tutorial_steps(*, with_ros):
    """Returns the shell commands of the tutorial's steps that need ROS, or of those that do not.

    The steps that install are left out, since the tests run in an installed environment.
    """
    steps = re.split(r"^## \d+\. ", (ROOT / "docs/tutorial.md").read_text(), flags=re.MULTILINE)
    return [
        commands
        for step in steps[1:]
        if not step.startswith("Install") and ("ROS" in step.partition("\n")[0]) == with_ros
        for language, commands in _CODE_BLOCK.findall(step)
        if language == "sh"
    ]
