"""`carla-sync calibrate`."""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.printing import progress_bar
from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.calibration.pattern import Pattern
    from carla_sync.calibration.results import Report

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_MAX_SQUARE_M = 1.0
_MAX_PLATE_M = 10.0


@click.group()
def calibrate() -> None:
    """Find a camera's intrinsics, or the transform between two sensors."""


def _source_and_output(command: Callable[..., None]) -> Callable[..., None]:
    """What every calibration takes: `source`, `output` and `as_json`."""
    for add in (
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
        click.option(
            "-o", "--output", required=True, type=Path, metavar="FILE", help="A new file."
        ),
        click.argument("source", type=Path),
    ):
        command = add(command)
    return command


def _sensor(name: str) -> _Decorator:
    return click.option(
        f"--{name}", metavar="NAME", help="Its id or topic.  [default: the only one]"
    )


def _initial(means: str) -> _Decorator:
    return click.option("--initial", type=Path, metavar="FILE", help=f"{means}  [default: from tf]")


_board = click.option("--board", required=True, metavar="7x5", help="Inner corners, each way.")


@calibrate.command()
@_source_and_output
@_board
@click.option("--square", metavar="METRES", help="Accepted, but intrinsics do not depend on it.")
@_sensor("camera")
@click.option(
    "--model", type=click.Choice(["pinhole", "fisheye"]), help="[default: the one that fits]"
)
def camera(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Intrinsics from views of a checkerboard, as a ROS camera_info file.

    SOURCE is a bag, an unpacked folder or a plain folder of images.
    """
    from carla_sync.calibration import camera_job

    pattern = _pattern(options.pop("board"), options.pop("square") or "0.1")
    job = partial(camera_job.run, source, pattern=pattern, **options)
    _run("Finding the board", job, output, as_json)


@calibrate.command()
@_source_and_output
@_board
@click.option("--square", required=True, metavar="METRES", help="The side of one square.")
@click.option(
    "--board-size", metavar="0.85x0.61", help="The backing plate, in metres.  [default: measured]"
)
@_sensor("camera")
@_sensor("lidar")
@click.option(
    "--intrinsics", type=Path, metavar="FILE", help="A camera_info file.  [default: as recorded]"
)
@_initial("Extrinsics to compare with.")
@click.option(
    "--sweeps",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    metavar="N",
    help="The most sweeps to stack while the board is still.",
)
def board(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """LiDAR to camera from views of a checkerboard, with no cropping and no first guess.

    SOURCE is a bag or an unpacked folder.
    """
    import numpy as np

    from carla_sync.calibration import board_job

    pattern = _pattern(options.pop("board"), options.pop("square"))
    size = options.pop("board_size")
    plate_size_m = None if size is None else np.array(_plate_size_m(size, pattern))
    chosen = board_job.Options(plate_size_m=plate_size_m, **options)
    job = partial(board_job.run, source, pattern=pattern, options=chosen)
    _run("Finding the board", job, output, as_json)


@calibrate.command()
@_source_and_output
@_sensor("lidar")
@_sensor("imu")
@_initial("Holds imu_from_lidar.")
@click.option(
    "--offset",
    "offset_s",
    type=float,
    metavar="SECONDS",
    help="Roughly what to add to the IMU's stamps, if that is over 0.5 s.",
)
def imu(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """LiDAR to IMU and their time offset, from a drive with turns.

    SOURCE is a bag or an unpacked folder.
    """
    from carla_sync.calibration import imu_job

    if not abs(options["offset_s"] or 0) < 2**32:
        raise BadInputError(f"--offset takes seconds, as in -1.5; got {options['offset_s']}.")
    job = partial(imu_job.run, source, options=imu_job.Options(**options))
    _run("Matching sweeps", job, output, as_json)


@calibrate.command()
@_source_and_output
@_sensor("camera")
@_sensor("lidar")
@_initial("Extrinsics to refine.")
@click.option(
    "--frames",
    type=click.IntRange(1),
    default=24,
    show_default=True,
    metavar="N",
    help="The most frames to use.",
)
def scene(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Refine LiDAR to camera from ordinary scenes, and on a drive find the camera's time offset.

    SOURCE is a bag or an unpacked folder. The start must be within about 4 degrees.
    """
    from carla_sync.calibration import scene_job

    job = partial(scene_job.run, source, options=scene_job.Options(**options))
    _run("Finding edges", job, output, as_json)


def _run(activity: str, job: Callable[..., "Report"], path: Path, as_json: bool) -> None:
    import yaml

    from carla_sync.calibration.results import Output
    from carla_sync.files.text import printable

    output = Output(path)
    with progress_bar(activity, 1) as show:
        report = job(output=output, show=show)
    if as_json:
        click.echo(json.dumps(yaml.safe_load(path.read_bytes()), indent=2))
    else:
        click.echo("\n".join(map(printable, report.lines)))
    for warning in report.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def _pattern(corners: str, square: str) -> "Pattern":
    from carla_sync.calibration.pattern import Pattern

    counts = re.fullmatch(r"([3-9]|[1-9][0-9])[xX]([3-9]|[1-9][0-9])", corners)
    if not counts:
        raise BadInputError(
            f"--board takes the inner corners each way, from 3 to 99, as in 7x5; got {corners!r}."
        )
    if not 0.001 <= (square_m := _number(square)) <= _MAX_SQUARE_M:
        raise BadInputError(f"--square takes metres, as in 0.095 for 95 mm; got {square!r}.")
    return Pattern(int(counts[1]), int(counts[2]), square_m)


def _plate_size_m(text: str, pattern: "Pattern") -> list[float]:
    """In either order: the long side goes with the pattern's."""
    sides_m = sorted(map(_number, text.lower().split("x")), reverse=pattern.columns >= pattern.rows)
    if len(sides_m) != 2 or not all(0 < side_m <= _MAX_PLATE_M for side_m in sides_m):
        raise BadInputError(f"--board-size takes metres, as in 0.85x0.61; got {text!r}.")
    if (sides_m < 0.97 * pattern.size_m).any():
        raise BadInputError(
            "--board-size {} is smaller than the pattern, which is {:.3f} x {:.3f} m; check it, "
            "--board and --square.".format(text, *pattern.size_m)
        )
    return sides_m


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
