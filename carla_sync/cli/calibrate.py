"""`carla-sync calibrate`."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.progress import progress_bar
from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.calibration.pattern import Pattern
    from carla_sync.calibration.results import Output, Report

_MAX_SQUARE_M = 1.0
_MAX_PLATE_M = 10.0


@click.group()
def calibrate() -> None:
    """Find a camera's intrinsics, or the transform between two sensors."""


def source_and_output(command: Callable[..., None]) -> Callable[..., None]:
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


def print_report(report: "Report", output: "Output", as_json: bool) -> None:
    import yaml

    from carla_sync.datasets.text import printable

    if as_json:
        click.echo(json.dumps(yaml.safe_load(output.path.read_bytes()), indent=2))
    else:
        click.echo("\n".join(map(printable, report.lines)))
    for warning in report.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


_board = click.option("--board", required=True, metavar="7x5", help="Inner corners, each way.")
_camera = click.option("--camera", metavar="NAME", help="Its id or topic.  [default: the only one]")


@calibrate.command()
@source_and_output
@_board
@click.option("--square", metavar="METRES", help="Accepted, but intrinsics do not depend on it.")
@_camera
@click.option(
    "--model", type=click.Choice(["pinhole", "fisheye"]), help="[default: the one that fits]"
)
def camera(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Intrinsics from views of a checkerboard, as a ROS camera_info file.

    SOURCE is a bag, an unpacked folder or a plain folder of images.
    """
    from carla_sync.calibration import camera_job
    from carla_sync.calibration.results import Output

    pattern = _pattern(options["board"], options["square"] or "0.1")
    files = Output(output)
    with progress_bar("Finding the board", 1) as show:
        report = camera_job.run(
            source, files, pattern, camera=options["camera"], model=options["model"], show=show
        )
    print_report(report, files, as_json)


@calibrate.command()
@source_and_output
@_board
@click.option("--square", required=True, metavar="METRES", help="The side of one square.")
@click.option(
    "--board-size", metavar="0.85x0.61", help="The backing plate, in metres.  [default: measured]"
)
@_camera
@click.option("--lidar", metavar="NAME", help="Its id or topic.  [default: the only one]")
@click.option(
    "--intrinsics", type=Path, metavar="FILE", help="A camera_info file.  [default: as recorded]"
)
@click.option(
    "--initial", type=Path, metavar="FILE", help="Extrinsics to compare with.  [default: from tf]"
)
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
    from carla_sync.calibration.results import Output

    pattern = _pattern(options.pop("board"), options.pop("square"))
    size = options.pop("board_size")
    plate_size_m = None if size is None else np.array(_plate_size_m(size, pattern))
    files = Output(output)
    with progress_bar("Finding the board", 1) as show:
        chosen = board_job.Options(plate_size_m=plate_size_m, **options)
        report = board_job.run(source, files, pattern, chosen, show)
    print_report(report, files, as_json)


@calibrate.command()
@source_and_output
@click.option("--lidar", metavar="NAME", help="Its id or topic.  [default: the only one]")
@click.option("--imu", metavar="NAME", help="Its id or topic.  [default: the only one]")
@click.option(
    "--initial", type=Path, metavar="FILE", help="Holds imu_from_lidar.  [default: from tf]"
)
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
    from carla_sync.calibration.results import Output

    if not abs(options["offset_s"] or 0) < 2**32:
        raise BadInputError(f"--offset takes seconds, as in -1.5; got {options['offset_s']}.")
    files = Output(output)
    with progress_bar("Matching sweeps", 1) as show:
        report = imu_job.run(source, files, imu_job.Options(**options), show)
    print_report(report, files, as_json)


@calibrate.command()
@source_and_output
@_camera
@click.option("--lidar", metavar="NAME", help="Its id or topic.  [default: the only one]")
@click.option(
    "--initial", type=Path, metavar="FILE", help="Extrinsics to refine.  [default: from tf]"
)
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
    from carla_sync.calibration.results import Output

    files = Output(output)
    with progress_bar("Finding edges", 1) as show:
        report = scene_job.run(source, files, scene_job.Options(**options), show)
    print_report(report, files, as_json)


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
