"""Defines the `carla-sync` program, and turns expected errors into a message and an exit code."""

import errno
import logging
import os
import sys
from typing import Any

import click

from carla_sync import __version__
from carla_sync.cli.calibrate import calibrate
from carla_sync.cli.campaign import campaign
from carla_sync.cli.check import check
from carla_sync.cli.collect import collect
from carla_sync.cli.evaluate import evaluate
from carla_sync.cli.export import export
from carla_sync.cli.help import Group
from carla_sync.cli.inspect import inspect
from carla_sync.cli.overlay import overlay
from carla_sync.cli.printing import worded
from carla_sync.cli.recover import recover
from carla_sync.cli.replay import replay
from carla_sync.cli.rewrite import rewrite
from carla_sync.cli.smoke_test import smoke_test
from carla_sync.cli.unpack import unpack
from carla_sync.cli.view import view
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import NO_ROOM
from carla_sync.files.text import printable
from carla_sync.runtime import exit_on_signals, tune_for_large_buffers

# OpenCV's code for a failed allocation.
_CV_NO_MEMORY = -4


class _Program(Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            with exit_on_signals():
                return super().main(*arguments, **options)
        except Exception as error:
            if (problem := _explained(error)) is None:
                raise
        click.echo(f"Error: {worded(problem)}", err=True)
        sys.exit(problem.exit_code)


def _explained(error: Exception) -> CarlaSyncError | None:
    """Returns the error to show the user, or None for a bug, which keeps its traceback."""
    if isinstance(error, CarlaSyncError):
        return error
    if _is_out_of_memory(error):
        return CarlaSyncError(
            "The memory ran out; raise this process's limit, or use smaller images or clouds."
        )
    if not isinstance(error, OSError):
        return None
    if error.errno in NO_ROOM and not error.filename:  # a file's error would have its name
        # Python would try what is left in its buffer again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CarlaSyncError(
            f"Cannot write to standard output ({error.strerror}); free some space."
        )
    if not error.filename:
        return None
    # Even asking whether a path exists fails inside a folder that may not be entered.
    is_bad_path = error.errno in (errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP)
    kind = BadInputError if is_bad_path else CarlaSyncError
    return kind(f"Cannot use {error.filename}: {error.strerror}.")


def _is_out_of_memory(error: Exception) -> bool:
    if type(error).__module__ == "cv2":
        return getattr(error, "code", None) == _CV_NO_MEMORY or "bad_alloc" in str(error)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or str(error) == "can't start new thread"


class _PlainWarnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"Warning: {printable(record.getMessage())}"


@click.group(
    cls=_Program,
    context_settings={"help_option_names": ["-h", "--help"]},
    examples=[
        "carla-sync collect --simulator builtin --duration 5 -o run1",
        "carla-sync inspect run1",
        "carla-sync export run1 --format kitti -o kitti",
    ],
)
@click.version_option(__version__, prog_name="carla-sync")
def main() -> None:
    """Record, check, calibrate and export time-aligned sensor data.

    Run `carla-sync COMMAND --help` for a command's options and examples.
    """
    tune_for_large_buffers()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainWarnings())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


for command in (
    collect,
    campaign,
    smoke_test,
    check,
    recover,
    inspect,
    view,
    unpack,
    overlay,
    export,
    evaluate,
    replay,
    calibrate,
    rewrite,
):
    main.add_command(command)
