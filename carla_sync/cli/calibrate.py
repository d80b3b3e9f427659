"""`carla-sync calibrate`."""

import math
import re
import shlex
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from carla_sync.cli.options import (
    count,
    deskewing_from,
    matching_from,
    matching_options,
    point_time_options,
    sensor_model_options,
)
from carla_sync.cli.printing import progress_bar, warn, worded
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.text import printable, table

if TYPE_CHECKING:
    from carla_sync.calibration.checkerboard import Checkerboard
    from carla_sync.calibration.results import Calibration

_Result = TypeVar("_Result", bound="Calibration")
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_MAX_SQUARE_M = 1.0
_MAX_PLATE_M = 10.0


@click.group()
def calibrate() -> None:
    """Find a camera's intrinsics, the transform between two sensors, or a whole rig.

    Each command's options from --reference on are those of `unpack`, and apply to a bag.
    """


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
_rectified = click.option(
    "--rectified/--not-rectified",
    default=None,
    help="Take the intrinsics from P, or from K and D.  [default: P if the topic says `rect`]",
)


@calibrate.command()
@_source_and_output
@_board
@click.option("--square", metavar="METRES", help="Accepted, but intrinsics do not depend on it.")
@_sensor("camera")
@click.option(
    "--model", type=click.Choice(["pinhole", "fisheye"]), help="[default: the one that fits]"
)
@_rectified
@matching_options
def camera(**options: Any) -> None:
    """Intrinsics from views of a checkerboard, as a ROS camera_info file.

    SOURCE is a bag, an unpacked folder or a plain folder of images.
    """
    from carla_sync.calibration.intrinsics import calibrate_intrinsics
    from carla_sync.cli.calibration_summary import intrinsics_lines

    pattern = _checkerboard(options["board"], options["square"] or "0.1")
    job = partial(calibrate_intrinsics, pattern=pattern)
    _run("Finding the board", job, intrinsics_lines, options, "camera", "model", "rectified")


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
    "max_sweeps",
    type=count(1),
    default=5,
    show_default=True,
    metavar="N",
    help="The most sweeps to stack while the board is still.",
)
@_rectified
@matching_options
def board(**options: Any) -> None:
    """LiDAR to camera from views of a checkerboard, with no cropping and no first guess.

    SOURCE is a bag or an unpacked folder.
    """
    import numpy as np

    from carla_sync.calibration.board.calibrate import calibrate_board
    from carla_sync.cli.calibration_summary import board_lines

    pattern, size = _checkerboard(options["board"], options["square"]), options["board_size"]
    plate_size_m = None if size is None else np.array(_plate_size_m(size, pattern))
    job = partial(calibrate_board, pattern=pattern, plate_size_m=plate_size_m)
    settings = "camera", "lidar", "intrinsics", "initial", "max_sweeps", "rectified"
    _run("Finding the board", job, board_lines, options, *settings)


@calibrate.command()
@_source_and_output
@_sensor("lidar")
@_sensor("imu")
@_initial("Holds imu_from_lidar.")
@point_time_options
@matching_options
def imu(**options: Any) -> None:
    """LiDAR to IMU and their time offset, from a drive with turns.

    SOURCE is a bag or an unpacked folder. If the clocks are over 0.5 s apart, give
    --offset SECONDS: roughly what to add to the IMU's stamps.
    """
    from carla_sync.calibration.imu.calibrate import calibrate_imu
    from carla_sync.cli.calibration_summary import imu_lines

    bare = [text for text in options["offsets"] if "=" not in text]
    options["offsets"] = [text for text in options["offsets"] if "=" in text]
    if bare and not abs(_number(bare[-1])) < 2**32:
        raise BadInputError(f"--offset takes seconds, as in -1.5; got {bare[-1]!r}.")
    job = partial(
        calibrate_imu,
        offset_ns=round(_number(bare[-1]) * 1e9) if bare else None,
        deskewing=deskewing_from(options | {"deskew": True}),
    )
    _run("Matching sweeps", job, imu_lines, options, "lidar", "imu", "initial")


@calibrate.command()
@_source_and_output
@_sensor("camera")
@_sensor("lidar")
@_initial("Extrinsics to refine.")
@click.option(
    "--frames",
    "max_frames",
    type=count(1),
    default=24,
    show_default=True,
    metavar="N",
    help="The most frames to use.",
)
@sensor_model_options
@matching_options
def scene(**options: Any) -> None:
    """Refine LiDAR to camera from ordinary scenes, and on a drive find the camera's time offset.

    SOURCE is a bag or an unpacked folder. The start must be within about 4 degrees.
    """
    from carla_sync.calibration.scene import calibrate_scene
    from carla_sync.cli.calibration_summary import scene_lines

    job = partial(calibrate_scene, deskewing=deskewing_from(options))
    settings = "camera", "lidar", "initial", "max_frames", "rectified"
    _run("Finding edges", job, scene_lines, options, *settings)


@calibrate.command()
@_source_and_output
@click.option("--lidar", required=True, metavar="NAME", help="The LiDAR to place: its id or topic.")
@click.option("--to", required=True, metavar="NAME", help="The reference LiDAR.")
@_initial("Holds reference_from_lidar.")
@point_time_options
@matching_options
def lidar(**options: Any) -> None:
    """LiDAR to LiDAR and their time offset, from the surfaces that both see.

    SOURCE is a bag or an unpacked folder. The start may be 60 degrees and half a metre off.
    """
    from carla_sync.calibration.lidar import calibrate_lidar
    from carla_sync.cli.calibration_summary import lidar_lines

    job = partial(calibrate_lidar, deskewing=deskewing_from(options | {"deskew": True}))
    _run("Matching surfaces", job, lidar_lines, options, "lidar", "to", "initial")


@calibrate.command()
@click.argument("source", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--json", "as_json", is_flag=True, help="Print rig.json.")
@click.option("--lidar", metavar="NAME", help="The reference LiDAR.  [default: the only one]")
@sensor_model_options
@matching_options
def rig(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Every camera, LiDAR and IMU against one LiDAR, and that against the vehicle.

    SOURCE is a bag or an unpacked folder of a drive with turns and a stop. Cameras start from tf,
    which must be within about 4 degrees.
    """
    from carla_sync.calibration.rig.calibrate import calibrate_rig
    from carla_sync.calibration.rig.output import HEADER, table_row, write_rig
    from carla_sync.cli.calibration_summary import part_lines, rewrite_options
    from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
    from carla_sync.files.output import require_new_folder

    require_new_folder(output)
    with progress_bar("Calibrating", 1) as show:
        result = calibrate_rig(
            source,
            lidar=options["lidar"],
            matching=matching_from(options),
            rectified=options["rectified"],
            deskewing=deskewing_from(options),
            on_progress=show,
        )
    warn(n._replace(sentence=f"{p.name}: {n.sentence}") for p in result.parts for n in p.warnings)
    if not any(part.calibration for part in result.parts):
        raise CarlaSyncError(f"Nothing in {source} could be calibrated, for the reasons above.")
    write_rig(output, result, part_lines, worded)
    if as_json:
        click.echo(result.json_text(), nl=False)
    else:
        click.echo(printable(f"{output}: against {result.lidar}") + "\n")
        click.echo(table([table_row(part) for part in result.parts], HEADER, figures=5))
        click.echo("\n" + printable(f"Report: {output / 'report.html'}"))
        if not is_unpacked_folder(source) and (fixes := rewrite_options(result, output)):
            command = f"carla-sync rewrite {shlex.quote(str(source))} -o NEW {' '.join(fixes)}"
            click.echo(printable(f"To correct the bag: {command}"))


def _run(
    activity: str,
    job: Callable[..., _Result],
    lines: Callable[[_Result], Iterable[str]],
    options: dict[str, Any],
    *settings: str,
) -> None:
    """`settings` name the options that the job takes as they are."""
    from carla_sync.calibration.results import (
        overlays_folder,
        require_new_output,
        write_calibration,
    )

    output, matching = options["output"], matching_from(options)
    require_new_output(output)
    with progress_bar(activity, 1) as show:
        chosen = {name: options[name] for name in settings}
        result = job(options["source"], matching=matching, on_progress=show, **chosen)
    write_calibration(output, result)
    if options["as_json"]:
        click.echo(result.json_text(), nl=False)
    else:
        title, *body = lines(result)
        summary = f"{output}: {title}", "", *body, f"Overlays: {overlays_folder(output)}"
        click.echo("\n".join(map(printable, summary)))
    warn(result.warnings)


def _checkerboard(corners: str, square: str) -> "Checkerboard":
    from carla_sync.calibration.checkerboard import Checkerboard

    counts = re.fullmatch(r"([3-9]|[1-9][0-9])[xX]([3-9]|[1-9][0-9])", corners)
    if not counts:
        raise BadInputError(
            f"--board takes the inner corners each way, from 3 to 99, as in 7x5; got {corners!r}."
        )
    if not 0.001 <= (square_m := _number(square)) <= _MAX_SQUARE_M:
        raise BadInputError(f"--square takes metres, as in 0.095 for 95 mm; got {square!r}.")
    return Checkerboard(int(counts[1]), int(counts[2]), square_m)


def _plate_size_m(text: str, pattern: "Checkerboard") -> list[float]:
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
