"""Checks the smoke test's frames: every sensor must agree with the vehicle's poses on each axis,
and the LiDAR and the cameras must see the same scene."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from carla_sync.api import Frame
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.results import Result
from carla_sync.simulation.protocol import EARTH_RADIUS_M

CHANNELS, RAYS_PER_RING = 32, 400

# Nearer points may lie on the vehicle.
NEAR_M = 4.0
# A pixel further off spans too much road.
_FAR_M = 40.0
_ROAD_M, _RAISED_M = 0.2, 0.5
# Data from a real server differs by up to 0.8%.
# Rays meet collision shapes, which differ most from drawn foliage.
_DEPTH_LIMITS = {"on the road": 0.015, "above it": 0.03}
_LEAST_POINTS = 200
_LEAST_DRIVE_M = 1.0


class SmokeCheck(Result):
    name: str
    result: Literal["passed", "FAILED", "untested"]
    detail: str


def judged(name: str, holds: object, detail: str) -> SmokeCheck:
    """Returns a check that has passed if `holds` is true, and has failed otherwise."""
    return SmokeCheck(name=name, result="passed" if holds else "FAILED", detail=detail)


def untested(name: str, detail: str) -> SmokeCheck:
    return SmokeCheck(name=name, result="untested", detail=detail)


def check_frames(frames: Sequence[Frame]) -> Iterator[SmokeCheck]:
    yield from (_road(frames), _gravity(frames), _forward(frames), *_accelerating(frames))
    yield from (_turning(frames), _north(frames), _turns(frames), _exposure(frames))
    yield from (_depth(frames, "depth_front"), _depth(frames, "depth_right"), _lag(frames))


def pose_of(frame: Frame, stream: str | None = None) -> Array:
    pose = frame.pose(stream)
    assert pose is not None  # a recording has a pose for every tick
    return pose


def _in_vehicle(frame: Frame) -> Array:
    return transform_points(inverse(pose_of(frame)) @ pose_of(frame, "lidar"), frame.sweep.xyz)


def _values(frame: Frame, stream: str, pattern: str) -> Array:
    sample = frame.sample(stream)
    return np.array([sample[pattern.format(axis)] for axis in "xyz"])


def _imu_in_world(frames: Sequence[Frame], pattern: str) -> Array:
    return np.array([pose_of(f, "imu")[:3, :3] @ _values(f, "imu", pattern) for f in frames])


def _road(frames: Sequence[Frame]) -> SmokeCheck:
    name, points = "axes: LiDAR z is up", np.concatenate([_in_vehicle(f) for f in frames[::5]])
    reach_m = np.linalg.norm(points[:, :2], axis=1)
    heights_m = points[(reach_m > NEAR_M) & (reach_m < 10), 2]
    if len(heights_m) < _LEAST_POINTS:
        return judged(name, False, f"only {len(heights_m)} points lie near the vehicle")
    road_m = np.percentile(heights_m, 25)
    return judged(
        name,
        abs(road_m) < 0.3,
        f"the road is at z = {road_m:+.2f} m in the vehicle's frame (limit 0.3)",
    )


def _gravity(frames: Sequence[Frame]) -> SmokeCheck:
    x, y, z = np.median(_imu_in_world(frames, "accel_{}_m_s2"), axis=0)
    # Pulling away adds a few m/s² along the road.
    holds = abs(z - 9.81) < 0.5 and math.hypot(x, y) < 5
    return judged("axes: IMU z is up", holds, f"{x:+.2f}, {y:+.2f}, {z:+.2f} m/s² in the map")


def _steps(frames: Sequence[Frame]) -> Array:
    """Returns the vehicle's motion between consecutive frames, each as a 4 x 4 pose relative to the
    pose before."""
    poses = np.array([pose_of(frame) for frame in frames])
    return np.linalg.inv(poses[:-1]) @ poses[1:]


def _forward(frames: Sequence[Frame]) -> SmokeCheck:
    name = "axes: x is forward"
    ahead_m, left_m = _steps(frames)[:, :2, 3].sum(axis=0)
    if math.hypot(ahead_m, left_m) < _LEAST_DRIVE_M:
        return untested(name, "the vehicle stood still")
    detail = f"it drove {ahead_m:.1f} m ahead and {left_m:.1f} m to the left"
    return judged(name, abs(left_m) < 0.5 * ahead_m, detail)


def _gain(measured: Array, true: Array) -> float:
    """Returns the least-squares factor from `true` to `measured`, which brief jolts barely
    change."""
    return float(measured @ true / (true @ true))


def _period_s(frames: Sequence[Frame]) -> Array:
    return np.diff([frame.stamps_ns["imu"] or 0 for frame in frames]) / 1e9


def _accelerating(frames: Sequence[Frame]) -> Iterator[SmokeCheck]:
    poses, period_s = np.array([pose_of(frame) for frame in frames]), _period_s(frames)[:, None]
    true = np.diff(np.diff(poses[:, :3, 3], axis=0) / period_s, axis=0) / period_s[1:]
    measured = _imu_in_world(frames, "accel_{}_m_s2")[1:-1] - (0, 0, 9.81)
    for index, axis in enumerate("xy"):
        name, along = f"axes: accelerometer {axis}", poses[1:-1, :3, index]
        true_m_s2, measured_m_s2 = ((along * values).sum(axis=1) for values in (true, measured))
        if (abs(true_m_s2) > 1).sum() < 3:
            yield untested(name, "the vehicle did not accelerate that way")
            continue
        # The poses are two ticks apart, and smooth quick changes.
        gain = _gain(measured_m_s2, true_m_s2)
        yield judged(
            name,
            0.4 < gain < 1.6,
            f"reads {gain:+.2f} times the vehicle's true acceleration (0.4 to 1.6 passes)",
        )


def _turning(frames: Sequence[Frame]) -> SmokeCheck:
    name, steps = "axes: gyroscope", _steps(frames)
    turns_deg = np.degrees(np.arctan2(steps[:, 1, 0], steps[:, 0, 0]))
    if (total_deg := abs(turns_deg).sum()) < 5:
        return untested(name, "the vehicle did not turn")
    rates_deg_s = np.degrees(_imu_in_world(frames, "gyro_{}_rad_s")[:, 2])
    gain = _gain((rates_deg_s[:-1] + rates_deg_s[1:]) / 2 * _period_s(frames), turns_deg)
    detail = (
        f"reads {gain:+.2f} times the vehicle's true {total_deg:.1f} degrees of turning (0.7 to "
        "1.3 passes)"
    )
    return judged(name, 0.7 < gain < 1.3, detail)


def _north(frames: Sequence[Frame]) -> SmokeCheck:
    name, ends = "axes: GNSS", (frames[0], frames[-1])
    moved_m = pose_of(ends[1])[:2, 3] - pose_of(ends[0])[:2, 3]
    if np.linalg.norm(moved_m) < _LEAST_DRIVE_M:
        return untested(name, "the vehicle stood still")
    fixes = [frame.sample("gnss") for frame in ends]
    first, last = np.radians([[fix["longitude_deg"], fix["latitude_deg"]] for fix in fixes])
    fixed_m = (last - first) * EARTH_RADIUS_M * np.array([math.cos(first[1]), 1])
    holds = np.linalg.norm(fixed_m - moved_m) < 0.05 * np.linalg.norm(moved_m)
    detail = (
        "{:+.2f} m east and {:+.2f} m north, while the vehicle moved {:+.2f} in x and {:+.2f} in y"
    )
    return judged(name, holds, detail.format(*fixed_m, *moved_m))


def _turns(frames: Sequence[Frame]) -> SmokeCheck:
    """Checks that each LiDAR sweep is a full turn. It counts the points of the lowest ring, since
    all of its rays hit the ground."""
    counts = []
    for frame in frames:
        cloud = frame.cloud()
        ring = cloud[cloud["ring"] == CHANNELS - 1]
        counts.append(np.histogram(np.arctan2(ring["y"], ring["x"]), 4, (-np.pi, np.pi))[0])
    total, least = np.median(np.sum(counts, axis=1)), np.median(np.min(counts, axis=1))
    # Compensating for motion moves some points into the next quarter.
    holds = abs(total / RAYS_PER_RING - 1) < 0.03 and least > 0.6 * RAYS_PER_RING / 4
    detail = (
        f"{total:g} of {RAYS_PER_RING} points in the lowest ring, {least:g} or more in each "
        "quadrant"
    )
    return judged("LiDAR turns", holds, detail)


def _exposure(frames: Sequence[Frame]) -> SmokeCheck:
    low, high = np.percentile(frames[-1].image("rgb"), [5, 95])
    holds = high > 30 and low < 225 and high - low > 10
    return judged("RGB exposure", holds, f"most values are from {low:.0f} to {high:.0f} of 255")


def _depth_errors(frame: Frame, camera: str, camera_at_m: Array | float = 0.0) -> Array:
    """Returns a row for each LiDAR point in view: its difference from the depth image, its depth,
    and its height, all in metres."""
    view, image = frame.view(camera), frame.image(camera)
    points = transform_points(view.camera_from_lidar, frame.sweep.xyz) - camera_at_m
    pixels, depth_m, indices = view.lens.in_view(points)
    u, v = np.clip(pixels.round().astype(int), 0, np.array(image.shape[1::-1]) - 1).T
    rows = np.column_stack([abs(image[v, u] - depth_m), depth_m, _in_vehicle(frame)[indices, 2]])
    return rows[(depth_m > NEAR_M) & (depth_m < _FAR_M)]


def _depth(frames: Sequence[Frame], camera: str) -> SmokeCheck:
    """Checks that the LiDAR agrees with a depth camera. A flat road looks the same from a mirrored
    LiDAR, so the points above the road are judged separately."""
    name = f"LiDAR against {camera}"
    error_m, depth_m, height_m = np.concatenate([_depth_errors(f, camera) for f in frames]).T
    chosen = {"on the road": height_m < _ROAD_M, "above it": height_m > _RAISED_M}
    medians = {
        label: np.median(error_m[points] / depth_m[points])
        for label, points in chosen.items()
        if points.sum() >= _LEAST_POINTS
    }
    if not medians:
        return judged(name, False, f"only {len(error_m)} points are in view")
    parts = (f"{label} {x:.2%} (limit {_DEPTH_LIMITS[label]:.1%})" for label, x in medians.items())
    detail = (
        f"median error {np.median(error_m) * 1000:.0f} mm in {len(error_m):,} points; relative to "
        "depth: "
    )
    holds = all(share < _DEPTH_LIMITS[label] for label, share in medians.items())
    return judged(name, holds, detail + ", ".join(parts))


def _lag(frames: Sequence[Frame]) -> SmokeCheck:
    """Checks that depth images are not a tick early or late. If they were, the LiDAR's points would
    fit them better with the camera's pose of the tick before or after. That error is too small for
    `_depth` to see."""
    name, camera = "images show their own tick", "depth_front"
    found: dict[int, list[Array]] = {lag: [np.empty((0, 3))] for lag in (-1, 0, 1)}
    for before, frame in itertools.pairwise(frames):
        tick_ago_m = (inverse(pose_of(frame, camera)) @ pose_of(before, camera))[:3, 3] / 2
        if np.linalg.norm(tick_ago_m) > 0.1:
            for lag, rows in found.items():
                errors = _depth_errors(frame, camera, lag * tick_ago_m)
                rows.append(errors[errors[:, 2] > _RAISED_M])
    early, own, late = (np.concatenate(rows) for rows in found.values())
    if min(len(early), len(own), len(late)) < _LEAST_POINTS:
        return untested(name, "the vehicle passed nothing at speed")
    after, now, ago = (np.mean(rows[:, 0] < 0.005 * rows[:, 1]) for rows in (early, own, late))
    detail = (
        f"{now:.0%} of LiDAR points fit the depth image; {ago:.0%} with the camera's pose of a "
        f"tick before, {after:.0%} with its pose of a tick after"
    )
    if abs(now - max(ago, after)) < 0.02:
        return untested(name, detail)
    return judged(name, now > max(ago, after), detail)
