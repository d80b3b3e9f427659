"""Defines the `carla-sync calibrate` commands that need no checkerboard."""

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
from carla_sync.cli.help import Group, command
from carla_sync.cli.options import (
    count,
    deskewing_from,
    matching_from,
    matching_options,
    output_folder,
    point_time_options,
    sensor_model_options,
)
from carla_sync.cli.printing import progress_bar, warn, worded
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.text import printable, table


@command("carla-sync calibrate imu drive.bag -o imu.yaml")
@source_and_output
@sensor_option("lidar")
@sensor_option("imu")
@initial_option("Start from the imu_from_lidar transform in this file.")
@point_time_options
@matching_options
def imu(**options: Any) -> None:
    """Find the LiDAR-to-IMU transform and time offset.

    SOURCE is a bag or an unpacked folder of a drive with turns. If the two clocks are more than 0.5
    s apart, give --offset SECONDS with roughly what to add to the IMU's timestamps.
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


@command("carla-sync calibrate scene drive.bag --camera front -o front.yaml")
@source_and_output
@sensor_option("camera")
@sensor_option("lidar")
@initial_option("Start from the extrinsics in this file.")
@click.option(
    "--frames",
    "max_frames",
    type=count(1),
    default=24,
    show_default=True,
    metavar="N",
    help="Use at most this many pairs of an image and a LiDAR sweep.",
)
@sensor_model_options
@matching_options
def scene(**options: Any) -> None:
    """Find the LiDAR-to-camera transform without a target.

    SOURCE is a bag or an unpacked folder of ordinary scenes. No initial transform is needed, but
    one is used if there is one. On a drive, this also finds the camera's time offset.
    """
    from carla_sync.alignment.verdict import TIMING
    from carla_sync.calibration.scene import calibrate_scene
    from carla_sync.cli.calibration_summary import scene_lines
    from carla_sync.dataset.sources.folder_frames import is_unpacked_folder

    job = partial(calibrate_scene, deskewing=deskewing_from(options))
    settings = "camera", "lidar", "initial", "max_frames", "rectified"
    result = run_calibration("Finding edges", job, scene_lines, options, *settings)
    source, start = options["source"], result.start
    corrects = result.is_clear and (not start or start.improved or start.verdict == TIMING)
    if corrects and not options["as_json"] and not is_unpacked_folder(source):
        fix = "rewrite", str(source), "-o", "NEW", "--extrinsics", str(options["output"])
        click.echo(printable(f"To correct the bag: carla-sync {shlex.join(fix)}"))


@command("carla-sync calibrate lidar drive.bag --lidar left --to top -o left.yaml")
@source_and_output
@click.option(
    "--lidar", required=True, metavar="NAME", help="Calibrate this LiDAR, given by its id or topic."
)
@click.option("--to", required=True, metavar="NAME", help="Calibrate against this reference LiDAR.")
@initial_option("Start from the reference_from_lidar transform in this file.")
@point_time_options
@matching_options
def lidar(**options: Any) -> None:
    """Find the transform and time offset between two LiDARs.

    SOURCE is a bag or an unpacked folder in which both LiDARs see the same surfaces. The initial
    transform may be up to 60 degrees and half a metre off.
    """
    from carla_sync.calibration.lidar import calibrate_lidar
    from carla_sync.cli.calibration_summary import lidar_lines

    job = partial(calibrate_lidar, deskewing=deskewing_from(options | {"deskew": True}))
    run_calibration("Matching surfaces", job, lidar_lines, options, "lidar", "to", "initial")


@command("carla-sync calibrate radar drive.bag -o radar.yaml")
@source_and_output
@sensor_option("radar")
@initial_option("Start from the vehicle_from_radar transform in this file.")
@matching_options
def radar(**options: Any) -> None:
    """Find a radar's yaw on the vehicle.

    SOURCE is a bag or an unpacked folder of a drive, with the vehicle's poses or a LiDAR. The yaw
    comes from the range rates of static targets. Roll, pitch and position are not measured.
    """
    from carla_sync.calibration.radar import calibrate_radar
    from carla_sync.cli.calibration_summary import radar_lines

    run_calibration(
        "Fitting range rates", calibrate_radar, radar_lines, options, "radar", "initial"
    )


@command("carla-sync calibrate beams drive.bag -o beams.yaml")
@source_and_output
@sensor_option("lidar")
@point_time_options
@matching_options
def beams(**options: Any) -> None:
    """Find the elevation and range offsets of each LiDAR ring.

    SOURCE is a bag or an unpacked folder from a spinning LiDAR, ideally of a drive among buildings.
    Apply the result with `carla-sync rewrite --beams`.
    """
    from carla_sync.calibration.beams import calibrate_beams
    from carla_sync.cli.calibration_summary import beams_lines

    job = partial(calibrate_beams, deskewing=deskewing_from(options | {"deskew": True}))
    run_calibration("Fitting planes", job, beams_lines, options, "lidar")


@command("carla-sync calibrate rig drive.bag -o rig")
@click.argument("source", type=Path)
@output_folder
@click.option("--json", "as_json", is_flag=True, help="Print rig.json instead of the summary.")
@click.option(
    "--lidar", metavar="NAME", help="Use this LiDAR as the reference.  [default: the only one]"
)
@sensor_model_options
@matching_options
def rig(source: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Calibrate all of a vehicle's sensors from one drive.

    SOURCE is a bag or an unpacked folder of a drive with turns and a stop. Every camera, LiDAR and
    IMU is calibrated against one reference LiDAR, and that LiDAR and each radar against the
    vehicle. No tf is needed, but any recorded transforms are used as the initial guess.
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
    rewrite_command = ""
    if not is_unpacked_folder(source) and (fixes := rewrite_options(result, output)):
        rewrite_command = f"carla-sync rewrite {shlex.quote(str(source))} -o NEW {' '.join(fixes)}"
    write_rig(output, result, rig_page(result, worded, rewrite_command))
    if as_json:
        click.echo(result.json_text(), nl=False)
    else:
        click.echo(printable(f"{output}: calibrated against {result.lidar}") + "\n")
        click.echo(table([table_row(part) for part in result.parts], HEADER, figures=5))
        click.echo("\n" + printable(f"Report: {output / 'report.html'}"))
        if rewrite_command:
            click.echo(printable(f"To correct the bag: {rewrite_command}"))


calibrate = Group(
    "calibrate",
    commands=[rig, camera, board, scene, imu, lidar, radar, beams],
    help="Find intrinsics, extrinsics and time offsets from a bag.\n\n"
    "To calibrate a whole vehicle from one drive, start with `calibrate rig`. To apply a result "
    "to a bag, use `carla-sync rewrite`.",
    examples=[
        "carla-sync calibrate rig drive.bag -o rig",
        "carla-sync calibrate camera drive.bag --board 7x5 -o camera.yaml",
    ],
)
