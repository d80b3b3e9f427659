"""Defines `carla-sync calibrate camera` and `board`, which need a checkerboard."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carla_sync.cli.calibrate_options import (
    initial_option,
    number_or_nan,
    run_calibration,
    sensor_option,
    source_and_output,
)
from carla_sync.cli.help import command
from carla_sync.cli.options import (
    count,
    matching_options,
)
from carla_sync.errors import BadInputError

if TYPE_CHECKING:
    from carla_sync.calibration.checkerboard import Checkerboard

_MAX_SQUARE_M = 1.0
_MAX_PLATE_M = 10.0

_board = click.option(
    "--board",
    required=True,
    metavar="7x5",
    help="Give the number of inner corners along each side of the board.",
)
_rectified = click.option(
    "--rectified/--not-rectified",
    default=None,
    help="Take the recorded intrinsics from camera_info's P, or from K and D.  [default: P "
    "if the topic's name has `rect`]",
)


@command("carla-sync calibrate camera drive.bag --board 7x5 -o camera.yaml")
@source_and_output
@_board
@click.option(
    "--square",
    metavar="METRES",
    help="Give the side of one square in metres. Intrinsics do not depend on it.",
)
@sensor_option("camera")
@click.option(
    "--model",
    type=click.Choice(["pinhole", "fisheye"]),
    help="Fit this camera model.  [default: chosen by reprojection error]",
)
@_rectified
@matching_options
def camera(**options: Any) -> None:
    """Find a camera's intrinsics from views of a checkerboard.

    SOURCE is a bag, an unpacked folder or a plain folder of images. The result is a ROS camera_info
    file.
    """
    from carla_sync.calibration.intrinsics import calibrate_intrinsics
    from carla_sync.cli.calibration_summary import intrinsics_lines

    pattern = _checkerboard(options["board"], options["square"] or "0.1")
    job = partial(calibrate_intrinsics, pattern=pattern)
    run_calibration(
        "Finding the board", job, intrinsics_lines, options, "camera", "model", "rectified"
    )


@command("carla-sync calibrate board drive.bag --board 7x5 --square 0.1 -o front.yaml")
@source_and_output
@_board
@click.option(
    "--square", required=True, metavar="METRES", help="Give the side of one square in metres."
)
@click.option(
    "--board-size",
    metavar="0.85x0.61",
    help="Give the outer size of the board in metres, including the margin around the squares.  "
    "[default: measured by the LiDAR]",
)
@sensor_option("camera")
@sensor_option("lidar")
@click.option(
    "--intrinsics",
    type=Path,
    metavar="FILE",
    help="Use the intrinsics in this camera_info file.  [default: as recorded]",
)
@initial_option("Compare the result with the extrinsics in this file.")
@click.option(
    "--sweeps",
    "max_sweeps",
    type=count(1),
    default=5,
    show_default=True,
    metavar="N",
    help="Merge at most this many LiDAR sweeps into a denser cloud while the board is still.",
)
@_rectified
@matching_options
def board(**options: Any) -> None:
    """Find the LiDAR-to-camera transform with a checkerboard.

    SOURCE is a bag or an unpacked folder. You do not need to crop the clouds or give an initial
    guess.
    """
    import numpy as np

    from carla_sync.calibration.board.calibrate import calibrate_board
    from carla_sync.cli.calibration_summary import board_lines

    pattern, size = _checkerboard(options["board"], options["square"]), options["board_size"]
    plate_size_m = None if size is None else np.array(_plate_size_m(size, pattern))
    job = partial(calibrate_board, pattern=pattern, plate_size_m=plate_size_m)
    settings = "camera", "lidar", "intrinsics", "initial", "max_sweeps", "rectified"
    run_calibration("Finding the board", job, board_lines, options, *settings)


def _checkerboard(corners: str, square: str) -> "Checkerboard":
    from carla_sync.calibration.checkerboard import Checkerboard

    counts = re.fullmatch(r"([3-9]|[1-9][0-9])[xX]([3-9]|[1-9][0-9])", corners)
    if not counts:
        raise BadInputError(
            "--board takes the number of inner corners along each side, from 3 to 99, as in 7x5; "
            f"got {corners!r}."
        )
    if not 0.001 <= (square_m := number_or_nan(square)) <= _MAX_SQUARE_M:
        raise BadInputError(f"--square takes metres, as in 0.095 for 95 mm; got {square!r}.")
    return Checkerboard(int(counts[1]), int(counts[2]), square_m)


def _plate_size_m(text: str, pattern: "Checkerboard") -> list[float]:
    """Parses --board-size in either order, and matches its long side to the pattern's."""
    sides_m = sorted(
        map(number_or_nan, text.lower().split("x")), reverse=pattern.columns >= pattern.rows
    )
    if len(sides_m) != 2 or not all(0 < side_m <= _MAX_PLATE_M for side_m in sides_m):
        raise BadInputError(f"--board-size takes metres, as in 0.85x0.61; got {text!r}.")
    if (sides_m < 0.97 * pattern.size_m).any():
        raise BadInputError(
            "--board-size {} is smaller than the pattern, which is {:.3f} x {:.3f} m; check it, "
            "--board and --square.".format(text, *pattern.size_m)
        )
    return sides_m
