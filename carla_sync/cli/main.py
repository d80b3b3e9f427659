"""The `carla-sync` program."""

import errno
import logging
from typing import Any

import click

from carla_sync import __version__
from carla_sync.cli.calibrate import calibrate
from carla_sync.cli.campaign import campaign
from carla_sync.cli.check import check
from carla_sync.cli.collect import collect
from carla_sync.cli.export import export
from carla_sync.cli.inspect import inspect
from carla_sync.cli.overlay import overlay
from carla_sync.cli.printing import worded
from carla_sync.cli.recover import recover
from carla_sync.cli.replay import replay
from carla_sync.cli.smoke_test import smoke_test
from carla_sync.cli.unpack import unpack
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.runtime import tune_for_large_buffers


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CarlaSyncError as error:
            problem = error
        except OSError as error:
            # Even asking whether a path exists fails inside a folder that may not be entered.
            if error.errno not in (errno.EACCES, errno.ENAMETOOLONG) or not error.filename:
                raise
            problem = BadInputError(f"Cannot use {error.filename}: {error.strerror}.")
        click.echo(f"Error: {worded(problem)}", err=True)
        ctx.exit(problem.exit_code)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="carla-sync")
def main() -> None:
    """Time-aligned, lossless sensor recordings."""
    tune_for_large_buffers()
    logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)


for command in (
    collect,
    campaign,
    smoke_test,
    check,
    recover,
    inspect,
    unpack,
    overlay,
    export,
    replay,
    calibrate,
):
    main.add_command(command)
