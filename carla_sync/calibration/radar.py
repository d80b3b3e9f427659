"""Implements `calibrate radar`, which finds a radar's yaw on the vehicle from a drive."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from carla_sync.calibration import doppler
from carla_sync.calibration.doppler import Detections, DopplerFit
from carla_sync.calibration.plots import residual_plots
from carla_sync.calibration.radar_scans import Scan, VehicleMotion, read_scans, vehicle_motion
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
    is_improvement,
)
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.lidars.planes import thinned
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.runtime import Progress

_LEAST_STATIC, _LEAST_STATIC_SHARE = 100, 0.2
# How far the radar may be from a position that was measured, and from none at all.
_POSITION_PRIOR_M, _NO_POSITION_PRIOR_M = 0.3, 3.0
# This is the yaw error that one drive cannot average out, such as the tyres' slip.
_SHARED_DEG = 0.05
# Noise exceeds this many standard deviations once in a hundred times.
_SIGNIFICANT = NormalDist().inv_cdf(0.995)
# Maps of the static targets are compared in cells of this size, over this many parts of the drive.
_CELL_M, _MAP_PARTS = 1.0, 8
# It takes this much confidence to rule out one of the mounts that explain the same range rates.
_CONFIDENCE = 0.999
# An initial yaw that was judged by eye is right within this.
_ROUGH_YAW_RAD = math.radians(30)
_UPSIDE_DOWN = np.diag([1.0, -1, -1, 1])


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


class _Candidate(NamedTuple):
    """Holds one of the four mounts that explain the same range rates: the radar may face either of
    two opposite ways, and be either way up."""

    fit: DopplerFit
    is_reversed: bool
    is_upside_down: bool
    # In each part of the drive, how many cells the static targets fill. The right mount puts the
    # scans on top of each other, and so fills the fewest.
    cells: Array

    @property
    def yaw_change_rad(self) -> float:
        return abs(math.remainder(self.fit.yaw_rad + math.pi * self.is_reversed, math.tau))

    def beats(self, other: "_Candidate") -> bool:
        """Says whether the data rules out the other mount in favour of this one.

        The right mount gives a sharper map of the static targets, or a more plausible position for
        the radar. Cornering reveals that position, and a mount that is the wrong way up mirrors it.
        """
        own, others = (
            np.sum((one.fit.values[3:] / _POSITION_PRIOR_M) ** 2) for one in (self, other)
        )
        is_nearer = others > 4 * own and others - own > -2 * math.log(1 - _CONFIDENCE)
        return bool(is_nearer) or is_improvement(other.cells, self.cells, _CONFIDENCE)


def calibrate_radar(
    source: Path,
    *,
    radar: str | None = None,
    initial: Path | None = None,
    matching: Matching | None = None,
    motion: VehicleMotion | None = None,
    on_progress: Progress = lambda _: None,
) -> RadarCalibration:
    """Finds a radar's yaw from the range rates of static targets. The vehicle's `motion` is its
    trajectory, which by default comes from the recorded poses, or else from LiDAR odometry."""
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
    prior_m = _NO_POSITION_PRIOR_M if start is None else _POSITION_PRIOR_M
    candidates = [
        c for is_flipped in (False, True) for c in _candidates(scans, guess, prior_m, is_flipped)
    ]
    detections, fit = _detections(scans, guess), candidates[0].fit
    _require_static_targets(fit, len(detections.rays), stream)
    is_reversed = _chosen(candidates, stream, has_start=start is not None).is_reversed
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


def _detections(scans: Sequence[Scan], mount: Array) -> Detections:
    xyz = np.vstack([scan.xyz for scan in scans]).astype(float) @ mount[:3, :3].T
    twists = np.repeat([scan.twist for scan in scans], [len(scan.xyz) for scan in scans], axis=0)
    return Detections(
        xyz / np.linalg.norm(xyz, axis=1, keepdims=True),
        np.concatenate([scan.range_rate_m_s for scan in scans]),
        twists[:, 3:] + np.cross(twists[:, :3], mount[:3, 3]),
        twists[:, 2],
    )


def _candidates(
    scans: Sequence[Scan], guess: Array, prior_m: float, is_upside_down: bool
) -> list[_Candidate]:
    guess = guess @ _UPSIDE_DOWN if is_upside_down else guess
    detections = _detections(scans, guess)
    fit = doppler.first_fit(detections, prior_m)

    # Both ways up are judged on the same targets, so moving ones stay in.
    def cells(mount: Array) -> Array:
        placed = [transform_points(scan.world_from_vehicle @ mount, scan.xyz) for scan in scans]
        parts = np.array_split(np.arange(len(scans)), _MAP_PARTS)
        maps = (np.vstack([placed[at] for at in part]) for part in parts)
        return np.log([len(thinned(xyz, _CELL_M)) for xyz in maps])

    return [
        _Candidate(
            fit, is_reversed, is_upside_down, cells(fit.mount(guess, is_reversed=is_reversed))
        )
        for is_reversed in (False, True)
    ]


def _require_static_targets(fit: DopplerFit, detections: int, radar: Stream) -> None:
    is_enough = fit.static_share >= max(_LEAST_STATIC_SHARE, _LEAST_STATIC / detections)
    if not (is_enough and doppler.LEAST_SCALE < fit.scale < doppler.MOST_SCALE):
        raise CarlaSyncError(
            f"Too few range rates (Doppler velocities) of {radar} fit the vehicle's velocity; "
            "check that they are in m/s and not ego-motion compensated, that the driver keeps "
            "static targets, and that the radar and the poses share a clock."
        )


def _chosen(candidates: Sequence[_Candidate], radar: Stream, *, has_start: bool) -> _Candidate:
    """Chooses among the mounts that explain the range rates, or raises if it cannot. Where the
    targets' positions do not decide, the initial transform does."""
    left = [one for one in candidates if not any(other.beats(one) for other in candidates)]
    left.sort(key=lambda one: one.yaw_change_rad)
    upright = [one for one in left if not one.is_upside_down]
    if not upright or (
        has_start and upright[0].yaw_change_rad - left[0].yaw_change_rad > _ROUGH_YAW_RAD
    ):
        raise CarlaSyncError(
            f"The targets of {radar} move as if it were upside down, or as if its y axis pointed "
            "right; give an initial transform with its roll and its rough yaw, or correct the "
            "driver.",
            Option("initial"),
        )
    if len(upright) > 1 and not (has_start and upright[0].yaw_change_rad < 2 * _ROUGH_YAW_RAD):
        raise CarlaSyncError(
            f"The drive does not show which sign the range rates of {radar} have, so it may face "
            "either of two opposite ways; give an initial transform that is within 60 degrees.",
            Option("initial"),
        )
    return upright[0]
