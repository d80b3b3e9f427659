"""Implements `calibrate radar`, which finds a radar's yaw on the vehicle from a drive."""

import math
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from carla_sync.calibration import doppler
from carla_sync.calibration.doppler import DopplerFit
from carla_sync.calibration.plots import residual_plots
from carla_sync.calibration.radar_mounts import (
    NO_POSITION_PRIOR_M,
    POSITION_PRIOR_M,
    choose_mount,
    fit_candidates,
)
from carla_sync.calibration.radar_scans import (
    VehicleMotion,
    detections_of,
    obstacles_seen,
    read_scans,
    vehicle_motion,
)
from carla_sync.calibration.results import (
    ExtrinsicCalibration,
    Rounded,
    recorded_transform,
    rounded,
)
from carla_sync.calibration.uncertainty import (
    ROTATION_LIMIT_DEG,
    Uncertainty,
    change_between,
)
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.geometry.transforms import Array
from carla_sync.runtime import Progress

_LEAST_STATIC, _LEAST_STATIC_SHARE = 100, 0.2
# This is the yaw error that one drive cannot average out, such as the tyres' slip.
_SHARED_DEG = 0.05
# Noise exceeds this many standard deviations once in a hundred times.
_SIGNIFICANT = NormalDist().inv_cdf(0.995)


class RadarCalibration(ExtrinsicCalibration):
    SENSOR, OTHER, DEFAULT_FRAME, IS_PARENT = "vehicle", "radar", "base_link", True
    AXES = "the vehicle's frame"
    HEADING = """\
# vehicle_from_radar takes a point in the radar's frame to the vehicle's (x forward, y left, z up),
# in metres. Only its yaw was measured. For tf:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    yaw_deg: Annotated[float, rounded(4)]
    # The change from the initial transform, or None if there was none.
    yaw_change_deg: Annotated[float | None, rounded(4)]
    improved: bool | None
    # Which way a target moves if its range rate is positive.
    positive_range_rate: Literal["receding", "approaching"]
    # The speed that the radar measures, over that of the poses.
    speed_scale: Rounded
    static_share: Rounded
    scans: int = Field(serialization_alias="scans_used")


def calibrate_radar(
    source: Path,
    *,
    radar: str | None = None,
    initial: Path | None = None,
    matching: Matching | None = None,
    motion: VehicleMotion | None = None,
    placed_lidar: tuple[Stream, Array] | None = None,
    on_progress: Progress = lambda _: None,
) -> RadarCalibration:
    """Finds a radar's yaw from the range rates of static targets. The vehicle's `motion` is its
    trajectory, which by default comes from the recorded poses, or else from LiDAR odometry.
    `placed_lidar` is a LiDAR with its vehicle_from_lidar, to use in place of those on tf."""
    start, matching = RadarCalibration.read_start(initial), matching or Matching()
    with open_frames(source, matching, {Role.RADAR: radar}) as frames:
        stream = frames.chosen[Role.RADAR]
        motion = motion or vehicle_motion(frames, stream, matching)
        if stream.frame_id == motion.frame_id:
            raise BadInputError(
                f"The points of {stream} are in {motion.frame_id}, the tf frame of the vehicle's "
                "poses, so there is no mount to calibrate; give the radar a frame of its own."
            )
        if start is None:
            vehicle = Stream("vehicle", stream.kind, frame_id=motion.frame_id)
            start = recorded_transform(frames.transform_buffer(stream.frame_id), vehicle, stream)
        scans, warnings = read_scans(frames, stream, motion), list(frames.warnings)
        on_progress(0.5)
        guess = np.eye(4) if start is None else start
        prior_m = NO_POSITION_PRIOR_M if start is None else POSITION_PRIOR_M
        candidates = fit_candidates(scans, guess, prior_m)
        detections, fit = detections_of(scans, guess), candidates[0].fit
        _require_static_targets(fit, len(detections.rays), stream)
        obstacles = partial(obstacles_seen, frames, matching, motion, placed_lidar)
        chosen, mirrored = choose_mount(
            candidates, scans, obstacles, stream, has_start=start is not None
        )
    is_reversed = chosen.is_reversed
    yaw_rad, _, scale = np.sqrt(doppler.covariance_of(detections, fit, prior_m).diagonal()[:3])
    deviation_rad = math.hypot(yaw_rad, math.radians(_SHARED_DEG))
    if not math.degrees(deviation_rad) <= ROTATION_LIMIT_DEG:
        raise CarlaSyncError(
            f"The drive leaves the yaw of {stream} uncertain by {math.degrees(deviation_rad):.1f} "
            "degrees; record a longer one, with straight stretches past things that stand still."
        )
    # In a narrow view the scale and the yaw are hard to tell apart, so the vehicle's speed is
    # believed unless the radar contradicts it.
    best = fit
    if abs(fit.scale - 1) < _SIGNIFICANT * scale:
        best = doppler.refined(detections, fit, prior_m, fixes_scale=True)[0]
    mount = best.mount(guess, is_reversed=is_reversed)
    if start is not None:
        mount[:3, 3] = start[:3, 3]
    change_rad = change_between(guess, mount)[2]
    is_kept = start is not None and abs(change_rad) < _SIGNIFICANT * deviation_rad
    if is_kept:
        mount, deviation_rad = guess, math.hypot(deviation_rad, change_rad)
    if mirrored:
        doubt = f"The drive does not show whether {stream} is upside down or has y to the right"
        gap_rad = max(abs(math.remainder(m.yaw_rad - chosen.yaw_rad, math.tau)) for m in mirrored)
        # The mirror image of a wrong yaw would hardly be the initial one by chance.
        deviation_rad = math.hypot(deviation_rad, 0 if is_kept else gap_rad)
        if math.degrees(deviation_rad) > ROTATION_LIMIT_DEG:
            raise CarlaSyncError(
                f"{doubt}, which would change its yaw by {math.degrees(gap_rad):.1f} degrees; "
                "record a drive with a turn."
            )
        warnings.append(Note("undetermined", f"{doubt}; record a drive with a turn to check that."))
    if start is None:
        sentence = (
            "The radar's roll, pitch and position are undetermined, so measure them: x and y are "
            "rough estimates from cornering, and the rest is zero."
        )
        warnings.append(Note("undetermined", sentence))
    shown = detections.where(slice(None, None, len(detections.rays) // 5000 + 1))
    before = np.array([math.pi * is_reversed, 0, 1, 0, 0])
    plots = residual_plots(
        "range_rates",
        ("detection, in order of time", "range rate minus a static target's, m/s"),
        np.arange(len(shown.rays)),
        *(doppler.residuals(shown, values)[0] for values in (before, best.values)),
    )
    return RadarCalibration(
        sensor_frame=motion.frame_id,
        lidar_frame=stream.frame_id,
        sensor_from_lidar=mount,
        uncertainty=Uncertainty(
            np.diag([np.inf, np.inf, deviation_rad**2, 0, 0, 0]), unknown=["translation"]
        ),
        yaw_deg=math.degrees(math.atan2(mount[1, 0], mount[0, 0])),
        yaw_change_deg=None if start is None else math.degrees(change_rad * (not is_kept)),
        improved=None if start is None else not is_kept,
        positive_range_rate="approaching" if is_reversed else "receding",
        speed_scale=fit.scale,
        static_share=fit.static_share,
        scans=len(scans),
        warnings=warnings,
        overlays=[plots],
    )


def _require_static_targets(fit: DopplerFit, detections: int, radar: Stream) -> None:
    is_enough = fit.static_share >= max(_LEAST_STATIC_SHARE, _LEAST_STATIC / detections)
    if not (is_enough and doppler.LEAST_SCALE < fit.scale < doppler.MOST_SCALE):
        raise CarlaSyncError(
            f"Too few range rates (Doppler velocities) of {radar} fit the vehicle's velocity; "
            "check that they are in m/s and not ego-motion compensated, that the driver keeps "
            "static targets, and that the radar and the poses share a clock."
        )
