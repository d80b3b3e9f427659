"""`carla-sync calibrate`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import click

from carla_sync.cli.calibrate_checkerboard import board, camera
from carla_sync.cli.calibrate_options import (
    initial_option,
    number_or_nan,
    run_calibration,
    sensor_option,
    source_and_output,
)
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


@click.group(commands=[camera, board])
def calibrate() -> None:
    """Find a camera's intrinsics, the transform between two sensors, a LiDAR's beam
    errors, or a whole rig.

    Each command's options from --reference on are those of `unpack`, and apply to a bag.
    """


@calibrate.command()
@source_and_output
@sensor_option("lidar")
@sensor_option("imu")
@initial_option("Holds imu_from_lidar.")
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
    if bare and not abs(number_or_nan(bare[-1])) < 2**32:
        raise BadInputError(f"--offset takes seconds, as in -1.5; got {bare[-1]!r}.")
    job = partial(
        calibrate_imu,
        offset_ns=round(number_or_nan(bare[-1]) * 1e9) if bare else None,
        deskewing=deskewing_from(options | {"deskew": True}),
    )
    run_calibration("Matching sweeps", job, imu_lines, options, "lidar", "imu", "initial")


@calibrate.command()
@source_and_output
@sensor_option("camera")
@sensor_option("lidar")
@initial_option("Extrinsics to refine.")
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
    """Find LiDAR to camera from ordinary scenes, and on a drive find the camera's time offset.

    SOURCE is a bag or an unpacked folder. It needs no initial transform, but uses one if given.
    """
    from carla_sync.calibration.scene import calibrate_scene
    from carla_sync.cli.calibration_summary import scene_lines

    job = partial(calibrate_scene, deskewing=deskewing_from(options))
    settings = "camera", "lidar", "initial", "max_frames", "rectified"
    run_calibration("Finding edges", job, scene_lines, options, *settings)


@calibrate.command()
@source_and_output
@click.option("--lidar", required=True, metavar="NAME", help="The LiDAR to place: its id or topic.")
@click.option("--to", required=True, metavar="NAME", help="The reference LiDAR.")
@initial_option("Holds reference_from_lidar.")
@point_time_options
@matching_options
def lidar(**options: Any) -> None:
    """LiDAR to LiDAR and their time offset, from the surfaces that both see.

    SOURCE is a bag or an unpacked folder. The start may be 60 degrees and half a metre off.
    """
    from carla_sync.calibration.lidar import calibrate_lidar
    from carla_sync.cli.calibration_summary import lidar_lines

    job = partial(calibrate_lidar, deskewing=deskewing_from(options | {"deskew": True}))
    run_calibration("Matching surfaces", job, lidar_lines, options, "lidar", "to", "initial")


@calibrate.command()
@source_and_output
@sensor_option("radar")
@initial_option("Holds vehicle_from_radar.")
@matching_options
def radar(**options: Any) -> None:
    """A radar's yaw on the vehicle, from the range rates of static targets on a drive.

    SOURCE is a bag or an unpacked folder, with the vehicle's poses or a LiDAR. The radar's roll,
    pitch and position are not measured.
    """
    from carla_sync.calibration.radar import calibrate_radar
    from carla_sync.cli.calibration_summary import radar_lines

    run_calibration(
        "Fitting range rates", calibrate_radar, radar_lines, options, "radar", "initial"
    )


@calibrate.command()
@source_and_output
@sensor_option("lidar")
@point_time_options
@matching_options
def beams(**options: Any) -> None:
    """The elevation and range offsets of each ring of a spinning LiDAR, from the planes it sees.

    SOURCE is a bag or an unpacked folder, at best of a drive among buildings. `rewrite --beams`
    applies the result.
    """
    from carla_sync.calibration.beams import calibrate_beams
    from carla_sync.cli.calibration_summary import beams_lines

    job = partial(calibrate_beams, deskewing=deskewing_from(options | {"deskew": True}))
    run_calibration("Fitting planes", job, beams_lines, options, "lidar")


@calibrate.command()
@click.argument("source", type=Path)
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new folder.")
@click.option("--json", "as_json", is_flag=True, help="Print rig.json.")
@click.option("--lidar", metavar="NAME", help="The reference LiDAR.  [default: the only one]")
@sensor_model_options
@matching_options
def rig(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Every camera, LiDAR and IMU against one LiDAR, and that and each radar on the vehicle.

    SOURCE is a bag or an unpacked folder of a drive with turns and a stop. It needs no tf, but
    starts from any transforms that are recorded.
    """
    from carla_sync.calibration.rig.calibrate import calibrate_rig
    from carla_sync.calibration.rig.output import write_rig
    from carla_sync.calibration.rig.page import HEADER, rig_page, table_row
    from carla_sync.cli.calibration_summary import rewrite_options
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
    command = ""
    if not is_unpacked_folder(source) and (fixes := rewrite_options(result, output)):
        command = f"carla-sync rewrite {shlex.quote(str(source))} -o NEW {' '.join(fixes)}"
    write_rig(output, result, rig_page(result, worded, command))
    if as_json:
        click.echo(result.json_text(), nl=False)
    else:
        click.echo(printable(f"{output}: against {result.lidar}") + "\n")
        click.echo(table([table_row(part) for part in result.parts], HEADER, figures=5))
        click.echo("\n" + printable(f"Report: {output / 'report.html'}"))
        if command:
            click.echo(printable(f"To correct the bag: {command}"))
