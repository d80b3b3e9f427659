"""Whether the LiDAR, the IMU and the GNSS agree with the vehicle's poses on every axis."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from carla_sync.api import Frame
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.protocol import EARTH_RADIUS_M
from carla_sync.smoke_test.checks import (
    FAILED,
    LEAST_POINTS,
    NEAR_M,
    UNTESTED,
    Check,
    in_vehicle,
    judged,
    pose_of,
)

_LEAST_DRIVE_M = 1.0


def check_axes(frames: Sequence[Frame]) -> Iterator[Check]:
    yield from (_road(frames), _gravity(frames), _forward(frames))
    yield from (*_accelerating(frames), _turning(frames), _north(frames))


def _values(frame: Frame, stream: str, pattern: str) -> Array:
    sample = frame.sample(stream)
    return np.array([sample[pattern.format(axis)] for axis in "xyz"])


def _imu_in_world(frames: Sequence[Frame], pattern: str) -> Array:
    return np.array([pose_of(f, "imu")[:3, :3] @ _values(f, "imu", pattern) for f in frames])


def _road(frames: Sequence[Frame]) -> Check:
    name, points = "axes: LiDAR z is up", np.concatenate([in_vehicle(f) for f in frames[::5]])
    reach_m = np.linalg.norm(points[:, :2], axis=1)
    heights_m = points[(reach_m > NEAR_M) & (reach_m < 10), 2]
    if len(heights_m) < LEAST_POINTS:
        return Check(name, FAILED, f"only {len(heights_m)} points lie near the vehicle")
    road_m = np.percentile(heights_m, 25)
    return judged(name, abs(road_m) < 0.3, f"the road is at {road_m:+.2f} m (limit 0.3)")


def _gravity(frames: Sequence[Frame]) -> Check:
    x, y, z = np.median(_imu_in_world(frames, "accel_{}_m_s2"), axis=0)
    # Pulling away adds a few m/s² along the road.
    holds = abs(z - 9.81) < 0.5 and math.hypot(x, y) < 5
    return judged("axes: IMU z is up", holds, f"{x:+.2f}, {y:+.2f}, {z:+.2f} m/s² in the map")


def _steps(frames: Sequence[Frame]) -> Array:
    """Each pose of the vehicle as seen from the one before."""
    poses = np.array([pose_of(frame) for frame in frames])
    return np.linalg.inv(poses[:-1]) @ poses[1:]


def _forward(frames: Sequence[Frame]) -> Check:
    name = "axes: x is forward"
    ahead_m, left_m = _steps(frames)[:, :2, 3].sum(axis=0)
    if math.hypot(ahead_m, left_m) < _LEAST_DRIVE_M:
        return Check(name, UNTESTED, "the vehicle stood still")
    detail = f"it drove {ahead_m:.1f} m ahead and {left_m:.1f} m to the left"
    return judged(name, abs(left_m) < 0.5 * ahead_m, detail)


def _gain(measured: Array, true: Array) -> float:
    """The least-squares factor between them, which jolts between two frames barely move."""
    return float(measured @ true / (true @ true))


def _period_s(frames: Sequence[Frame]) -> Array:
    return np.diff([frame.stamps_ns["imu"] or 0 for frame in frames]) / 1e9


def _accelerating(frames: Sequence[Frame]) -> Iterator[Check]:
    poses, period_s = np.array([pose_of(frame) for frame in frames]), _period_s(frames)[:, None]
    true = np.diff(np.diff(poses[:, :3, 3], axis=0) / period_s, axis=0) / period_s[1:]
    measured = _imu_in_world(frames, "accel_{}_m_s2")[1:-1] - (0, 0, 9.81)
    for index, axis in enumerate("xy"):
        name, along = f"axes: accelerometer {axis}", poses[1:-1, :3, index]
        true_m_s2, measured_m_s2 = ((along * values).sum(axis=1) for values in (true, measured))
        if (abs(true_m_s2) > 1).sum() < 3:
            yield Check(name, UNTESTED, "the vehicle did not accelerate that way")
            continue
        # CARLA's accelerometer lags by a tick, which lowers the factor for quick changes.
        gain = _gain(measured_m_s2, true_m_s2)
        yield judged(name, 0.4 < gain < 1.6, f"{gain:+.2f} times what the poses give (0.4 to 1.6)")


def _turning(frames: Sequence[Frame]) -> Check:
    name, steps = "axes: gyroscope", _steps(frames)
    turns_deg = np.degrees(np.arctan2(steps[:, 1, 0], steps[:, 0, 0]))
    if (total_deg := abs(turns_deg).sum()) < 5:
        return Check(name, UNTESTED, "the vehicle did not turn")
    rates_deg_s = np.degrees(_imu_in_world(frames, "gyro_{}_rad_s")[:, 2])
    gain = _gain((rates_deg_s[:-1] + rates_deg_s[1:]) / 2 * _period_s(frames), turns_deg)
    detail = f"{gain:+.2f} times the poses' {total_deg:.1f} degrees of turning (0.7 to 1.3)"
    return judged(name, 0.7 < gain < 1.3, detail)


def _north(frames: Sequence[Frame]) -> Check:
    name, ends = "axes: GNSS", (frames[0], frames[-1])
    moved_m = pose_of(ends[1])[:2, 3] - pose_of(ends[0])[:2, 3]
    if np.linalg.norm(moved_m) < _LEAST_DRIVE_M:
        return Check(name, UNTESTED, "the vehicle stood still")
    fixes = [frame.sample("gnss") for frame in ends]
    first, last = np.radians([[fix["longitude_deg"], fix["latitude_deg"]] for fix in fixes])
    fixed_m = (last - first) * EARTH_RADIUS_M * np.array([math.cos(first[1]), 1])
    holds = np.linalg.norm(fixed_m - moved_m) < 0.05 * np.linalg.norm(moved_m)
    detail = "{:+.2f} m east and {:+.2f} m north, for {:+.2f} in x and {:+.2f} in y"
    return judged(name, holds, detail.format(*fixed_m, *moved_m))
