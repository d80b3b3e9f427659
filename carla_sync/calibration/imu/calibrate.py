"""Implements `calibrate imu`: reads a drive, solves for the transform and builds the result."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from carla_sync.calibration.imu.drive import Drive, lidar_trajectories, open_drive
from carla_sync.calibration.imu.hand_eye import HandEyeFit, ImuParameters, predicted, solve
from carla_sync.calibration.imu.preintegration import MAX_OFFSET_S, Motions
from carla_sync.calibration.plots import as_picture, new_figure
from carla_sync.calibration.results import (
    Baseline,
    BeforeAfter,
    Rounded,
    TimedCalibration,
    recorded_transform,
    rounded,
    start_name,
    undetermined_notes,
)
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.errors import CarlaSyncError, Note, Option
from carla_sync.geometry.transforms import Array
from carla_sync.runtime import Progress

_MORE_MOTION = (
    "it keeps its initial value, or zero, until you record more turns, braking and slopes"
)
# Scan matching and any gyroscope agree far better than this.
_MOST_TURN_ERROR_DEG_S = 3.0


class ImuCalibration(TimedCalibration):
    SENSOR = DEFAULT_FRAME = "imu"
    AXES = "the IMU's frame"
    HEADING = """\
# imu_from_lidar takes a point in the LiDAR's frame to the IMU's frame, in metres. time_offset_s is
# added to the IMU's stamps to put them on the LiDAR's clock. For tf, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    motions: int = Field(exclude=True)
    gyro_bias_rad_s: Annotated[list[float], rounded(6)]
    # Root mean squares, on seconds of the drive that the fit did not see.
    held_out_turn_error_deg_s: Rounded
    held_out_acceleration_error_m_s2: Rounded
    # The initial transform, whose error is in units of the noise.
    start: Baseline | None


def calibrate_imu(
    source: Path,
    *,
    lidar: str | None = None,
    imu: str | None = None,
    initial: Path | None = None,
    offset_ns: int | None = None,
    matching: Matching | None = None,
    deskewing: Deskewing | None = None,
    known: Sequence[LidarTrajectory] = (),
    on_progress: Progress = lambda _: None,
) -> ImuCalibration:
    """Finds the transform and the time offset between a LiDAR and an IMU, by comparing the LiDAR's
    odometry with the IMU's readings. `offset_ns` is roughly what to add to the IMU's stamps.
    `known` is any of the LiDAR's odometry that the caller already has."""
    start = ImuCalibration.read_start(initial)
    needs = {Role.IMU: imu, Role.LIDAR: lidar}
    with open_drive(source, needs, matching or Matching(), offset_ns) as drive:
        trajectories = lidar_trajectories(drive, deskewing or Deskewing(), known, on_progress)
    motions = Motions(trajectories, drive.log)
    start = recorded_transform(drive.tree, drive.imu, drive.lidar) if start is None else start
    fit = solve(motions, np.eye(4) if start is None else start)
    _require_a_result(fit, drive)

    baseline = Baseline.of(start_name(initial), fit.start_errors, fit.held_out_errors)
    # A tilt can soak up an error that every second shares, and so gain on held-out ones too.
    baseline.improved &= fit.uncertainty.rules_out(fit.found.since(fit.start))
    kept = fit.found if start is None or baseline.improved else fit.start
    plots = (_plot(motions, one) for one in (fit.start._replace(offset_s=0.0), kept))
    result = ImuCalibration(
        sensor_frame=drive.imu.frame_id,
        lidar_frame=drive.lidar.frame_id,
        sensor_from_lidar=fit.found.imu_from_lidar,
        uncertainty=fit.uncertainty,
        time_offset_s=drive.rough_offset_ns / 1e9 + kept.offset_s if fit.knows_offset else None,
        time_offset_deviation_s=fit.offset_deviation_s,
        rewritten_ns=drive.imu.rewritten_ns - drive.lidar.rewritten_ns,
        motions=len(motions.time_s),
        gyro_bias_rad_s=kept.gyro_bias_rad_s.tolist(),
        held_out_turn_error_deg_s=math.degrees(fit.held_out_angular_rad_s),
        held_out_acceleration_error_m_s2=fit.held_out_acceleration_m_s2,
        start=None if start is None else baseline,
        overlays=[BeforeAfter.of("motion", *plots)],
    )
    if kept is fit.start:
        result.keep(kept.imu_from_lidar)
    weak = undetermined_notes(result.uncertainty, result.AXES, _MORE_MOTION)
    result.warnings = drive.warnings + weak
    if not fit.knows_offset:
        sentence = "The data leaves the time offset undetermined; record quicker turns."
        result.warnings.append(Note("undetermined-offset", sentence))
    return result


def _require_a_result(fit: HandEyeFit, drive: Drive) -> None:
    names = f"{drive.lidar} and {drive.imu}"
    offset = Option("offsets_ns", drive.suggested_offsets_ns or None)
    if (error_deg_s := math.degrees(fit.held_out_angular_rad_s)) > _MOST_TURN_ERROR_DEG_S:
        raise CarlaSyncError(
            f"{names} disagree on the angular velocity by {error_deg_s:.1f} degrees a second; "
            "check that the gyroscope is in rad/s and that the LiDAR sees buildings or trees "
            f"throughout, and give a time offset if the clocks are over {MAX_OFFSET_S:g} s apart.",
            offset,
        )
    if sum(weak.kind == "rotation" for weak in fit.uncertainty.undetermined) == 3:
        raise CarlaSyncError(
            f"The drive does not determine the rotation between {names}; record a drive with turns "
            "and braking."
        )
    if drive.suggested_offsets_ns and not fit.knows_offset:
        raise CarlaSyncError(
            f"The bag's receive times suggest that {names} are on different clocks, and the drive "
            "does not determine the time offset; give the offset that the receive times suggest, "
            "or an offset of 0 if the stamps are right.",
            offset,
        )


def _plot(motions: Motions, parameters: ImuParameters) -> Array:
    figure = new_figure(5.5)
    panels = figure.subplots(3, 2, sharex=True).T.ravel()
    seen, imu = predicted(motions, parameters)
    for column, panel in enumerate(panels):
        scale, label = (math.degrees(1), "about {}") if column < 3 else (1, "along {}")
        panel.plot(motions.time_s, scale * seen[:, column], ".", markersize=3, label="LiDAR")
        panel.plot(motions.time_s, scale * imu[:, column], "+", markersize=3, label="IMU")
        panel.set_ylabel(label.format(f"the LiDAR's {'xyz'[column % 3]}"))
        panel.set_xlabel("Time, s" if column % 3 == 2 else "")
    panels[0].set_title("Angular velocity, °/s")
    panels[3].set_title("Acceleration, m/s²")
    panels[2].legend()
    return as_picture(figure)
