"""Prints warnings and progress, and turns a suggested setting into its command-line flag."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal

import click

from carla_sync.errors import CarlaSyncError, Note, Option
from carla_sync.files.text import printable

# The options whose flag has another name, and the nanoseconds in its unit.
_FLAGS = {
    "offsets_ns": ("--offset", 10**9),
    "threshold_ns": ("--threshold-ms", 10**6),
    "start_ns": ("--start", 10**9),
    "end_ns": ("--end", 10**9),
    "topics": ("--topic", None),
    "range_m": ("--bev-range", None),
    "cameras": ("--camera", None),
    "encodings": ("--encoding", None),
}
# The flag that turns each switch off.
_OFF = {"deskew": "--no-deskew", "rectified": "--not-rectified"}


def worded(said: CarlaSyncError | Note) -> str:
    """Returns the text of an error or a note, followed by the flags that would fix it."""
    ready = [flag for option in said.options if option.value is not None for flag in flags(option)]
    named = [flag for option in said.options if option.value is None for flag in flags(option)]
    parts = [said.sentence]
    if named:
        parts.append(f"See {', '.join(named)}.")
    if ready:
        parts.append(f"Try: {' '.join(ready)}")
    return "\n".join(map(printable, " ".join(parts).split("\n")))


def flags(option: Option) -> list[str]:
    """Formats a recommended setting as command-line flags, such as `--threshold-ms 50`, quoted for
    a shell and with no rounding."""
    flag, unit_ns = _FLAGS.get(option.name, (f"--{option.name.replace('_', '-')}", None))

    def text(value: str | int) -> str:
        return f"{(Decimal(value) / unit_ns).normalize():f}" if unit_ns else str(value)

    if option.value is None:
        return [flag]
    if option.name in _OFF:
        return [flag if option.value else _OFF[option.name]]
    if isinstance(option.value, Mapping):
        return [f"{flag} {shlex.quote(f'{key}={text(v)}')}" for key, v in option.value.items()]
    return [f"{flag} {shlex.quote(text(option.value))}"]


def warn(notes: Iterable[Note]) -> None:
    for note in notes:
        click.echo(f"Warning: {worded(note)}", err=True)


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar on a terminal, and yields a function that takes the amount done."""
    if not sys.stderr.isatty():  # a script need not wait for rich to load
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.update(task, completed=done)
