"""Formats each kind of calibration result for the terminal: a title, then the other lines."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from scipy.spatial.transform import Rotation

from carla_sync.calibration.intrinsics import PARAMETERS, IntrinsicCalibration
from carla_sync.calibration.results import Baseline, ExtrinsicCalibration, TimedCalibration
from carla_sync.calibration.uncertainty import ROTATION_LIMIT_DEG
from carla_sync.calibration.views import LeftOutFrames, brief
from carla_sync.cli.printing import flags
from carla_sync.errors import Option
from carla_sync.files.text import counted, table

if TYPE_CHECKING:  # each kind loads its own libraries
    from carla_sync.calibration.beams import BeamCalibration
    from carla_sync.calibration.board.calibrate import BoardCalibration
    from carla_sync.calibration.imu.calibrate import ImuCalibration
    from carla_sync.calibration.lidar import LidarCalibration
    from carla_sync.calibration.radar import RadarCalibration
    from carla_sync.calibration.rig.parts import RigCalibration
    from carla_sync.calibration.scene import SceneCalibration

_WITHIN_CHANCE = ", a difference that is not significant"


def intrinsics_lines(result: IntrinsicCalibration) -> Iterator[str]:
    camera = result.camera
    yield f"{camera.model}, {camera.width}x{camera.height}, {len(result.views)} views"
    for name, value in zip(PARAMETERS, camera.k[(0, 1, 0, 1), (0, 1, 2, 2)], strict=True):
        spread = f"+/- {getattr(result.standard_deviations, name):.2f} px"
        yield f"{name} {value:.2f} {'(undetermined)' if name in result.undetermined else spread}"
    yield f"RMS error: {result.rms_px:.3f} px; on held-out views, {result.held_out_rms_px:.3f} px"
    rows = [(n, f"{e.rms_px:.3f}", f"{e.held_out_rms_px:.3f}") for n, e in result.views.items()]
    yield from _views(result, table(rows, ("view", "RMS px", "held out"), figures=2))
    yield from _against(result.start, "px")


def board_lines(result: BoardCalibration) -> Iterator[str]:
    yield from _transform(result, f"{len(result.views)} views")
    yield (
        f"Held-out board centres: camera and LiDAR are {100 * result.held_out_centre_error_m:.2f} "
        "cm apart on average"
    )
    yield "Board size, as the LiDAR measures it: {:.3f} x {:.3f} m".format(*result.plate_size_m)
    figures = {
        name: (100 * e.centre_error_m, 100 * e.held_out_centre_error_m, e.normal_error_deg)
        for name, e in result.views.items()
    }
    rows = [(name, *(f"{figure:.2f}" for figure in row)) for name, row in figures.items()]
    yield from _views(result, table(rows, ("view", "centre cm", "held out", "normal deg"), 3))
    if result.start and any(n.code in ("square-size", "large-error") for n in result.warnings):
        # A wrong size of square moves every board, and so makes a right transform look wrong.
        yield f"Keep {result.start.source} until you have dealt with the warnings."
    else:
        yield from _against(result.start, "cm", scale=100)


def imu_lines(result: ImuCalibration) -> Iterator[str]:
    yield from _transform(result, f"{result.motions} motion samples")
    yield from _time_offset(result, "IMU")
    yield (
        "On held-out data, the LiDAR and the IMU agree within "
        f"{result.held_out_turn_error_deg_s:.3f} degrees/s and "
        f"{result.held_out_acceleration_error_m_s2:.3f} m/s²"
    )
    yield from _against(result.start, "times the noise", is_kept=True)


def lidar_lines(result: LidarCalibration) -> Iterator[str]:
    yield from _transform(result, counted(result.frames, "frame"))
    yield from _time_offset(result, "LiDAR")
    yield (
        f"{result.share_on_reference_surfaces:.0%} of this LiDAR's points lie on surfaces that the "
        "reference LiDAR sees"
    )
    yield from _against(result.start, "% of points off those surfaces", scale=100, is_kept=True)


def radar_lines(result: RadarCalibration) -> Iterator[str]:
    yield f"{result.lidar_frame or 'the radar'} to {result.sensor_frame}, {result.scans} scans"
    yield (
        f"Yaw: {result.yaw_deg:.2f} +/- {result.uncertainty.rotation_deg[2]:.2f} degrees in ROS's "
        "axes, where left is positive. A CARLA rig's yaw has the opposite sign."
    )
    yield (
        f"{result.static_share:.0%} of the targets stand still, and their range rates imply "
        f"{result.speed_scale:.3f} times the vehicle's speed. A positive range rate means "
        f"{result.positive_range_rate}."
    )
    if result.improved:
        yield f"This rotates the initial transform by {result.yaw_change_deg:.2f} degrees."
    elif result.improved is not None:
        yield "The drive agrees with the initial transform, so the output file keeps it unchanged."
    if result.improved is not None:
        yield "Only the yaw is measured. The roll, pitch and position stay as they were."


def beams_lines(result: BeamCalibration) -> Iterator[str]:
    rings = len(result.range_offset_m)
    sweeps = counted(result.sweeps, "sweep")
    yield f"{result.lidar}, {rings} rings, {result.planes:,} planes in {sweeps}"
    yield (
        f"Held-out planes are {100 * result.held_out_thickness_m:.2f} cm thick with the fitted "
        f"offsets, and {100 * result.held_out_thickness_before_m:.2f} cm without."
    )
    if result.improved:
        yield (
            f"The largest offsets are {max(map(abs, result.elevation_offset_deg)):.3f} degrees "
            f"and {100 * max(map(abs, result.range_offset_m)):.1f} cm."
        )
    else:
        yield "The improvement is not significant, so the output file's offsets are all zero."


def rewrite_options(rig: RigCalibration, folder: Path) -> list[str]:
    """Returns the options for `carla-sync rewrite` that apply the result of `calibrate rig`: at
    most one --extrinsics file for each tf frame, and --offset for other sensors' time offsets."""
    options, placed = [], set()
    for part in rig.parts:
        is_changed = part.fits_on_tf and part.outcome in ("corrected", "found")
        # A radar that is right on the vehicle must not follow the LiDAR to a new place.
        is_changed |= part.kind == "radar" and rig.parts[0].outcome != "kept"
        if part.file and is_changed and part.frame_id not in placed:
            options.append(f"--extrinsics {shlex.quote(str(folder / part.file))}")
            placed.add(part.frame_id)
            continue  # the file brings its time offset
        found = part.calibration
        if not isinstance(found, TimedCalibration) or found.time_offset_s is None:
            continue
        # Without an offset of its own, a sensor would get that of the file for its frame.
        if is_changed or abs(found.time_offset_s) > 3 * (found.time_offset_deviation_s or 0):
            offset_ns = round(found.time_offset_s * 1e4) * 10**5
            options += flags(Option("offsets_ns", {part.topic: offset_ns}))
    return options


def scene_lines(result: SceneCalibration) -> Iterator[str]:
    start = result.start
    yield from _transform(result, f"{len(result.frames)} of {result.source_frames} frames")
    yield from _time_offset(result, "camera")
    gap = f"Gap between LiDAR and image edges (held out): {result.held_out_edge_gap_px:.2f} px"
    if start and math.isfinite(start.error):
        gap += f" after fitting, {start.error:.2f} px with the initial transform"
        gap += "" if result.time_offset_s is None else " and the new time offset"
        gap += _WITHIN_CHANCE if start.error_after < start.error and not start.improved else ""
    yield gap
    if len(result.frames) < result.source_frames:
        yield (
            "The other frames were over the --frames limit, showed no edges, or had no vehicle "
            "pose just before or after them."
        )
    if result.searched_all_orientations:
        yield "The camera's rotation was found by a search of all orientations."
    if start is None:
        return
    yield f"Verdict on the initial calibration: {start.verdict}. {start.reason}"
    scores = (
        f"edge agreement {result.held_out_agreement:.1f} against {start.agreement:.1f}; "
        "higher is better, and chance gives 0"
    )
    if not result.is_clear:
        yield f"The best fit is not significant ({scores}), so {start.source} is kept."
    elif not start.improved:
        yield f"No fit is significantly better than {start.source}, so it is kept ({scores})."
    else:
        kept = "" if result.translation_refined else " The initial translation is kept."
        yield f"This improves on {start.source} ({scores}).{kept}"


def _transform(result: ExtrinsicCalibration, data: str) -> Iterator[str]:
    """Yields the summary's first line, and then the LiDAR's pose in the other sensor's axes with
    its uncertainty."""
    pose, uncertainty = result.sensor_from_lidar, result.uncertainty

    def spread(deviation: float, limit: float) -> str:
        return f"+/- {deviation:.4f}" if deviation <= limit else "(undetermined)"

    yield f"{result.lidar_frame or 'the LiDAR'} to {result.sensor_frame or result.AXES}, {data}"
    shifts = (spread(d, uncertainty.translation_limit_m) for d in uncertainty.translation_m)
    place = (f"{x} {m:.4f} {shift}" for x, m, shift in zip("xyz", pose[:3, 3], shifts, strict=True))
    yield f"The LiDAR in {result.AXES}, m: {', '.join(place)}"
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
    yield "Rotation, quaternion x y z w: " + " ".join(f"{part:.5f}" for part in quaternion)
    turns = (spread(d, ROTATION_LIMIT_DEG) for d in uncertainty.rotation_deg)
    yield "  degrees: " + ", ".join(f"about {x} {t}" for x, t in zip("xyz", turns, strict=True))


def _time_offset(result: TimedCalibration, sensor: str) -> Iterator[str]:
    offset_s, deviation_s = result.time_offset_s, result.time_offset_deviation_s
    if offset_s is not None and deviation_s is not None:
        yield f"Add to the {sensor}'s stamps: {1e3 * offset_s:.1f} +/- {1e3 * deviation_s:.1f} ms"


def _views(result: LeftOutFrames, errors: str) -> Iterator[str]:
    yield from ("", *errors.splitlines(), "")
    yield from (f"Left out, as {why}: {brief(names)}" for why, names in result.left_out.items())


def _against(
    start: Baseline | None, unit: str, scale: float = 1.0, *, is_kept: bool = False
) -> Iterator[str]:
    """Yields a line that compares the fit's error with the initial calibration's. `scale` converts
    the errors to `unit`. `is_kept` says that the output file keeps the initial transform if the fit
    is no better. Its time offset is still the measured one."""
    if start is None:
        return
    before, after = (f"{error * scale:.2f} {unit}" for error in (start.error, start.error_after))
    if start.improved:
        yield f"This improves on {start.source}: the error falls from {before} to {after}."
    else:
        caveat = _WITHIN_CHANCE if start.error_after < start.error else ""
        advice = "the output file keeps that transform" if is_kept else "keep the initial values"
        yield f"This is no better than {start.source} ({after} against {before}{caveat}); {advice}."
