"""`calibrate imu`, from a source to its files and its report."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from carla_sync.calibration import results
from carla_sync.calibration.drive import Drive, open_drive, scan_paths
from carla_sync.calibration.hand_eye import HandEye, Mounting, predicted, solve
from carla_sync.calibration.motions import MAX_OFFSET_S, Motions
from carla_sync.calibration.results import Output, Overlay, Report, plain
from carla_sync.calibration.sources import is_mounted
from carla_sync.dataset.extrinsics import publisher_arguments, rigid_entry
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import read_document, yaml_text
from carla_sync.geometry.transforms import Array, inverse

_FRAME = "the IMU's frame"
_MORE_MOTION = "it is left as at the start, and turns, braking and slopes would determine it"
# Scan matching and any gyroscope agree far better than this.
_MOST_TURN_ERROR_DEG_S = 3.0
_HEADING = """\
# imu_from_lidar takes a point in the LiDAR's frame to the IMU's frame, in metres. time_offset_s is
# added to the IMU's stamps to put them on the LiDAR's clock. For tf, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""


@dataclass(frozen=True)
class Options:
    lidar: str | None = None
    imu: str | None = None
    initial: Path | None = None
    # Roughly what to add to the IMU's stamps.
    offset_s: float | None = None


def run(source: Path, output: Output, options: Options, show: Callable[[float], None]) -> Report:
    given = _read_initial(options.initial) if options.initial else None
    with open_drive(source, options.lidar, options.imu) as drive:
        rough_ns = drive.imu.offset_ns - drive.lidar.offset_ns
        if options.offset_s is not None:
            rough_ns = round(options.offset_s * 1e9)
        drive = drive._replace(log=drive.log._replace(times_ns=drive.log.times_ns + rough_ns))
        motions = Motions(scan_paths(drive, show), drive.log)
    initial = _recorded(drive) if given is None else given
    result = solve(motions, np.eye(4) if initial is None else initial)
    _require_a_result(result, drive)

    start = None if initial is None else results.start_name(options.initial)
    offset_s = rough_ns / 1e9 + result.found.offset_s if result.knows_offset else None
    warnings = [*drive.warnings, *_warnings(result)]
    document = _transform_entries(result.found.imu_from_lidar, drive)
    document |= _figures(result, offset_s, start) | {"warnings": warnings}
    as_given = result.start._replace(offset_s=0.0)
    plots = (_plot(motions, mounting) for mounting in (as_given, result.found))
    output.write(_HEADING + yaml_text(document), [Overlay("motion", *plots)])
    title = (
        f"{output.path}: {drive.lidar.topic} to {drive.imu.topic}, {len(motions.time_s)} motions"
    )
    lines = [title, "", *_lines(result, offset_s, start), "", f"Overlays: {output.overlays}"]
    return Report(lines, warnings)


def _read_initial(path: Path) -> Array:
    content = read_document(path).content
    if not isinstance(content, dict) or "imu_from_lidar" not in content:
        raise BadInputError(f"{path} has no imu_from_lidar; give it as four rows of four numbers.")
    return rigid_entry(path, content, "imu_from_lidar")


def _recorded(drive: Drive) -> Array | None:
    frames = drive.imu.frame_id, drive.lidar.frame_id
    tree = TransformBuffer(drive.static_transforms, [], drive.lidar.frame_id)
    return tree.mount(*frames, 0) if is_mounted(tree, drive.imu, drive.lidar) else None


def _require_a_result(result: HandEye, drive: Drive) -> None:
    names = f"{drive.lidar.topic} and {drive.imu.topic}"
    if (error_deg_s := math.degrees(result.held_out_turn_rad_s)) > _MOST_TURN_ERROR_DEG_S:
        raise CarlaSyncError(
            f"{names} disagree on the motion by {error_deg_s:.1f} degrees a second; check that "
            "the gyroscope is in rad/s and that the LiDAR sees buildings or trees throughout, and "
            f"give --offset if the clocks are over {MAX_OFFSET_S:g} s apart."
        )
    if sum(weak.kind == "rotation" for weak in result.uncertainty.undetermined) == 3:
        raise CarlaSyncError(
            f"The motion of {names} determines no rotation; record a drive with turns and braking."
        )


def _warnings(result: HandEye) -> Iterator[str]:
    yield from results.undetermined_warnings(result.uncertainty, _FRAME, _MORE_MOTION)
    if not result.knows_offset:
        yield "The data leaves the time offset undetermined; record quicker turns."


def _transform_entries(imu_from_lidar: Array, drive: Drive) -> dict[str, Any]:
    lidar_from_imu = inverse(imu_from_lidar)
    frames = drive.lidar.frame_id or "lidar", drive.imu.frame_id or "imu"
    return {
        "imu_frame": drive.imu.frame_id,
        "lidar_frame": drive.lidar.frame_id,
        "imu_from_lidar": plain(imu_from_lidar, 9),
        "lidar_from_imu": plain(lidar_from_imu, 9),
        "static_transform_publisher": publisher_arguments(lidar_from_imu, *frames),
    }


def _figures(result: HandEye, offset_s: float | None, start: str | None) -> dict[str, Any]:
    deviations = results.deviation_entries(result.uncertainty)
    return {
        "time_offset_s": offset_s and plain(offset_s),
        "standard_deviations": deviations | {"time_offset_s": plain(result.offset_deviation_s)},
        "undetermined": results.undetermined_entries(result.uncertainty),
        "gyro_bias_rad_s": plain(result.found.gyro_bias_rad_s),
        "held_out_turn_error_deg_s": plain(math.degrees(result.held_out_turn_rad_s)),
        "held_out_acceleration_error_m_s2": plain(result.held_out_acceleration_m_s2),
        "start": start and results.comparison_entries(result.comparison, start),
    }


def _lines(result: HandEye, offset_s: float | None, start: str | None) -> Iterator[str]:
    pose = result.found.imu_from_lidar
    yield from results.transform_lines(pose, result.uncertainty, _FRAME, "The LiDAR")
    if offset_s is not None:
        deviation_ms = 1e3 * result.offset_deviation_s
        yield f"Add to the IMU's stamps: {1e3 * offset_s:.1f} +/- {deviation_ms:.1f} ms"
    yield (
        f"Held-out motions agree within {math.degrees(result.held_out_turn_rad_s):.3f} degrees/s "
        f"and {result.held_out_acceleration_m_s2:.3f} m/s²"
    )
    if start:
        yield results.verdict(result.comparison, start, "times the noise")
        if offset_s is not None and not result.comparison.improved:
            yield "The time offset holds for either transform."


def _plot(motions: Motions, mounting: Mounting) -> Array:
    figure = Figure(figsize=(12, 7), dpi=100, tight_layout=True)
    panels = figure.subplots(3, 2, sharex=True).T.ravel()
    seen, felt = predicted(motions, mounting)
    for column, panel in enumerate(panels):
        scale, label = (math.degrees(1), "turn about {}, °/s") if column < 3 else (1, "{}, m/s²")
        panel.plot(motions.time_s, scale * seen[:, column], ".", label="LiDAR")
        panel.plot(motions.time_s, scale * felt[:, column], "+", label="IMU, in the LiDAR's axes")
        panel.set_ylabel(label.format("xyz"[column % 3]))
        panel.set_xlabel("seconds" if column % 3 == 2 else "")
    panels[0].legend()
    pixels, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., 2::-1].copy()
