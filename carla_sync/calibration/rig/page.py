"""Builds the report of `calibrate rig`: what changed, where each sensor is, and pictures of it."""

from collections.abc import Callable, Iterator

import numpy as np

from carla_sync.alignment.camera_poses import corrected, distance_moved_m
from carla_sync.calibration.imu.calibrate import ImuCalibration
from carla_sync.calibration.lidar import LidarCalibration
from carla_sync.calibration.radar import RadarCalibration
from carla_sync.calibration.results import ExtrinsicCalibration, TimedCalibration, roll_pitch_yaw
from carla_sync.calibration.rig.parts import RigCalibration, RigPart
from carla_sync.calibration.rig.vehicle import VehicleCalibration
from carla_sync.calibration.scene import SceneCalibration
from carla_sync.calibration.uncertainty import ROTATION_LIMIT_DEG, change_between, jacobian
from carla_sync.errors import Note
from carla_sync.files import pages
from carla_sync.files.pages import Html
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.transforms import Array, inverse

HEADER = "sensor", "kind", "outcome", "turned deg", "+/-", "moved cm", "+/-", "add to stamps ms"
_CHANGES = ("Sensor", "Kind", "Outcome", "Rotated, °", "±", "Moved, cm", "±", "Add to stamps, ms")
_POSE = "x, m", "y, m", "z, m", "Roll, °", "Pitch, °", "Yaw, °"
_PICTURES = {
    "vehicle": "The road should lie on the orange line.",
    "camera": "The LiDAR's points are coloured by depth, and should stay inside the outlines "
    "of the objects that they hit.",
    "lidar": "From above, 50 m across. This LiDAR is orange, and should lie on the grey reference.",
    "imu": "The IMU's crosses should lie on the LiDAR's dots.",
    "radar": "The targets that stand still should lie on the orange line.",
}


def rig_page(rig: RigCalibration, worded: Callable[[Note], str], command: str) -> str:
    """Returns the report as HTML. `command` corrects the source, and is empty if there is nothing
    to correct."""
    parts = [
        pages.paragraph(
            f"Each sensor is calibrated against {rig.lidar}, and that LiDAR against the vehicle. "
            "The changes are from the recorded transforms, and each ± is the largest standard "
            "deviation of the three axes."
        ),
        pages.table(
            map(table_row, rig.parts),
            _CHANGES,
            figures=5,
            highlighted=[i for i, part in enumerate(rig.parts) if part.outcome == "undetermined"],
        ),
        *([pages.notice("info", command, "To correct the bag")] if command else []),
        *_overview(rig),
    ]
    for part in rig.parts:
        parts.append(pages.heading(f"{part.name}: {part.outcome}"))
        parts += (pages.notice("warning", worded(note)) for note in part.warnings)
        parts += _details(part, part.calibration) if part.calibration else ()
    return pages.page(f"Calibration of {rig.source}", parts)


def table_row(part: RigPart) -> list[str]:
    """Returns one sensor's row of the results table, with a cell for each column of `HEADER`."""
    figures, offset = np.full(4, np.nan), "-"
    if found := part.calibration:
        rotation_deg = found.uncertainty.rotation_deg[2 if part.kind == "radar" else slice(None)]
        figures[1::2] = rotation_deg.max(), found.uncertainty.translation_m.max()
        if part.recorded is not None:
            change = change_between(part.recorded, found.sensor_from_lidar)
            figures[::2] = np.degrees(np.linalg.norm(change[:3])), np.linalg.norm(change[3:])
            if not found.IS_PARENT:
                figures[2] = distance_moved_m(part.recorded, found.sensor_from_lidar)
        if not found.IS_PARENT and np.isfinite(figures[3]):
            figures[3] = _deviations_on_tf(found)[:3].max()
    if isinstance(found, TimedCalibration) and found.time_offset_s is not None:
        offset_ms = round(1e3 * found.time_offset_s, 1) + 0.0  # adding zero turns -0 into 0
        offset = f"{offset_ms:.1f} +/- {1e3 * (found.time_offset_deviation_s or 0):.1f}"
    cells = (
        f"{figure:.{digits}f}" if np.isfinite(figure) else "-"
        for figure, digits in zip(figures * (1, 1, 100, 100), (2, 2, 1, 1), strict=True)
    )
    return [part.name, part.kind, part.outcome, *cells, offset]


def _overview(rig: RigCalibration) -> Iterator[Html]:
    """Shows every sensor's pose in one common tf frame, so that a person can check the poses
    against the vehicle."""
    vehicle, *sensors = rig.parts
    frame, from_lidar, rows = rig.lidar_frame, np.eye(4), []
    if vehicle.calibration:
        frame, from_lidar = vehicle.frame_id, vehicle.calibration.sensor_from_lidar
        rows.append([rig.lidar, *_cells(_numbers(from_lidar))])
    for part in sensors:
        if part.calibration and part.outcome != "undetermined":
            pose, parent, _ = part.calibration.link()
            if part.kind == "radar" and parent != frame:
                continue
            pose = pose if parent == frame else from_lidar @ pose
            pose = pose @ inverse(BODY_FROM_OPTICAL) if part.kind == "camera" else pose
            cells, uncertainty = _cells(_numbers(pose)), part.calibration.uncertainty
            # With nothing recorded, a position that the drive leaves open is only a placeholder.
            is_open = uncertainty.translation_m.max() > uncertainty.translation_limit_m
            if is_open and part.recorded is None:
                cells[:3] = ["undetermined"] * 3
            rows.append([part.name, *cells])
    yield pages.heading(f"Where the sensors are in {frame}")
    yield pages.paragraph(
        "Roll, pitch and yaw are about the fixed x, y and z axes, as in URDF, so a positive pitch "
        "looks down. In this table a camera has x forward, and 0, 0, 0 looks straight ahead."
    )
    yield pages.table(rows, ("Sensor", *_POSE), figures=6)


def _on_tf(found: ExtrinsicCalibration, sensor_from_lidar: Array) -> Array:
    """Returns the position and the angles of a transform, in the direction that tf holds it."""
    return _numbers(sensor_from_lidar if found.IS_PARENT else inverse(sensor_from_lidar))


def _change_on_tf(found: ExtrinsicCalibration, start: Array, end: Array) -> Array:
    change = _on_tf(found, end) - _on_tf(found, start)
    return np.append(change[:3], (change[3:] + 180) % 360 - 180)


def _deviations_on_tf(found: ExtrinsicCalibration) -> Array:
    pose = found.sensor_from_lidar
    slopes = jacobian(lambda step: _change_on_tf(found, pose, corrected(pose, step)), np.zeros(6))
    covariance = np.nan_to_num(found.uncertainty.covariance, posinf=1.0)
    return np.asarray(np.sqrt((slopes @ covariance @ slopes.T).diagonal()))


def _details(part: RigPart, found: ExtrinsicCalibration) -> Iterator[Html]:
    pose, uncertainty = found.sensor_from_lidar, found.uncertainty
    rows = [["Result", *_cells(_on_tf(found, pose))]]
    if part.recorded is not None:
        rows.insert(0, ["Recorded", *_cells(_on_tf(found, part.recorded))])
        rows.append(["Change", *_cells(_change_on_tf(found, part.recorded, pose))])
    deviations = _deviations_on_tf(found)
    is_open = deviations > np.repeat([uncertainty.translation_limit_m, ROTATION_LIMIT_DEG], 3)
    is_open |= np.repeat([kind in uncertainty.unknown for kind in ("translation", "rotation")], 3)
    rows.append(["Standard deviation", *np.where(is_open, "undetermined", _cells(deviations))])
    _, parent, child = found.link()
    yield pages.table(rows, (f"{child} in {parent}", *_POSE), figures=6)
    together = [("Solved together with", ", ".join(part.solved_with))] if part.solved_with else []
    facts = [*_facts(found), *together, ("File", part.file)]
    yield pages.table(facts, ("Evidence", ""), figures=1)
    for overlay in found.overlays[len(found.overlays) // 2 :][:1]:
        before = "as recorded" if part.recorded is not None else "at the first guess"
        yield pages.heading(f"Frame {overlay.name}" if part.kind == "camera" else "The fit", 3)
        yield pages.paragraph(_PICTURES.get(part.kind, ""))
        yield pages.side_by_side(
            [
                pages.picture(overlay.before, f"Before: {part.name} {before}"),
                pages.picture(overlay.after, f"After: {part.name} as calibrated by itself"),
            ]
        )


def _facts(found: ExtrinsicCalibration) -> Iterator[tuple[str, str]]:
    if isinstance(found, VehicleCalibration):
        yield "Height of the LiDAR above the road", f"{found.height_above_road_m:.2f} m"
        if found.ahead_of_rear_axle_m is not None:
            yield "Distance ahead of the rear axle", f"{found.ahead_of_rear_axle_m:.2f} m"
    elif isinstance(found, SceneCalibration):
        yield "Frames used", f"{len(found.frames)} of {found.source_frames}"
        gaps = f"{found.held_out_edge_gap_px:.2f} px"
        if found.start and np.isfinite(found.start.error):
            gaps = f"{found.start.error:.2f} px before, {gaps} after"
        yield "Gap between held-out depth edges and the image's edges", gaps
    elif isinstance(found, LidarCalibration):
        yield "Frames used", str(found.frames)
        yield "Points on the reference's surfaces", f"{found.share_on_reference_surfaces:.0%}"
    elif isinstance(found, RadarCalibration):
        yield "Scans used", str(found.scans)
        yield "Detections that stand still", f"{found.static_share:.0%}"
    elif isinstance(found, ImuCalibration):
        yield "Held-out error of the angular velocity", f"{found.held_out_turn_error_deg_s:.2f} °/s"
        error_m_s2 = found.held_out_acceleration_error_m_s2
        yield "Held-out error of the acceleration", f"{error_m_s2:.3f} m/s²"


def _numbers(pose: Array) -> Array:
    return np.append(pose[:3, 3], np.degrees(roll_pitch_yaw(pose)))


def _cells(numbers: Array) -> list[str]:
    digits = np.repeat([3, 2], 3)
    return [f"{round(x, n) + 0.0:.{n}f}" for x, n in zip(numbers, digits, strict=True)]
