"""Calibrates a LiDAR against the vehicle: roll and pitch from the road, and yaw from its travel.

An axle that does not steer moves straight ahead, so a LiDAR at a distance d ahead of it moves
sideways at d times the yaw rate. Whatever sideways motion remains is the LiDAR's yaw.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from carla_sync.calibration.plots import as_picture, new_figure
from carla_sync.calibration.results import (
    BeforeAfter,
    ExtrinsicCalibration,
    rounded,
    undetermined_notes,
)
from carla_sync.calibration.rig.travel import PARTS, SHARED_DEG, Travel
from carla_sync.calibration.uncertainty import Uncertainty, change_between, jackknife_covariance
from carla_sync.dataset.lidars.odometry import TOO_LITTLE_STRUCTURE, LidarTrajectory
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import CarlaSyncError, Note
from carla_sync.geometry.transforms import Array, rigid, transform_points

_LEAST_PLANES = 5
# The road that the wheels are about to be on, or just were: across, and from and to along it.
_HALF_WIDTH_M, _NEAREST_M, _FARTHEST_M = 2.0, 2.5, 15.0
_ON_ROAD_M, _LEAST_POINTS = 0.05, 30
# If a third of the points there are on the road, RANSAC misses it once in a thousand times.
_TRIALS = math.ceil(math.log(0.001) / math.log(1 - (1 / 3) ** 3))
_MOST_TILT_DEG = 40.0
# A turn is told from pitching by being this many times as fast, and at least this fast, as RMS.
_TURN_OVER_SWAY, _LEAST_TURN_RAD_S = 3.0, 0.05
# Without turns the distance from the axle is open, and is held within about this.
_AXLE_PRIOR_M, _SIDEWAYS_NOISE_M_S, _AXLE_LIMIT_M = 3.0, 0.05, 0.2


class VehicleCalibration(ExtrinsicCalibration):
    SENSOR, DEFAULT_FRAME, IS_PARENT = "vehicle", "base_link", True
    AXES = "the vehicle's frame"
    HEADING = """\
# vehicle_from_lidar takes a point in the LiDAR's frame to the vehicle's (x forward, y left, z up),
# in metres. A drive shows its rotation, but not which point of the vehicle you call its origin.
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    height_above_road_m: Annotated[float, rounded(3)]
    # None without turns.
    ahead_of_rear_axle_m: Annotated[float | None, rounded(3)]
    # None if the source has no transform to compare with.
    improved: bool | None
    steps: int = Field(exclude=True)

    def set_improved(self, improved: bool) -> None:
        self.improved = None if self.improved is None else improved


class _Estimate(NamedTuple):
    vehicle_from_lidar: Array
    height_m: float
    ahead_m: float


def calibrate_vehicle(
    trajectories: Sequence[LidarTrajectory],
    sweeps: Sequence[Sweep],
    start: Array | None,
    frames: tuple[str, str],
    *,
    poses: TransformBuffer | None = None,
    all_sweeps: int = 0,
) -> VehicleCalibration:
    """Finds the LiDAR's rotation on the vehicle. `frames` are the vehicle's and the LiDAR's. With
    no initial transform `start`, the vehicle's origin is put on the road, under the rear axle and
    in line with the LiDAR. The recorded `poses`, and the number of sweeps in the whole drive, only
    help to tell the vehicle's front from its back."""
    if not trajectories:
        raise CarlaSyncError(
            f"The drive is too short, or the LiDAR {TOO_LITTLE_STRUCTURE}; record a few seconds "
            "of driving among buildings or trees."
        )
    travel = Travel.of(trajectories, all_sweeps)
    twists, forward = travel.twists, travel.direction
    guess = np.eye(4) if start is None else start
    up = _vertical(twists, forward) if start is None else start[2, :3]
    found = (_road(sweep.xyz, forward, up) for sweep in sweeps)
    planes = np.array([plane for plane in found if plane is not None])
    if len(planes) < _LEAST_PLANES:
        raise CarlaSyncError(
            "The LiDAR sees too little of the road ahead and behind, or is tilted by over "
            f"{_MOST_TILT_DEG:g} degrees from its recorded mount; publish its approximate mount on "
            "/tf_static."
        )

    def without(part: int) -> _Estimate:
        planes_kept, twists_kept = (
            rows[np.arange(len(rows)) * PARTS // len(rows) != part] for rows in (planes, twists)
        )
        return _estimate(planes_kept, twists_kept, forward)

    best, *others = (without(part) for part in range(-1, PARTS))
    knows_axle = (
        twists[:, :3].std(axis=0).max() * _AXLE_LIMIT_M * math.sqrt(len(twists))
        > _SIDEWAYS_NOISE_M_S
        and np.std([other.ahead_m for other in others]) * math.sqrt(PARTS - 1) < _AXLE_LIMIT_M
    )
    if travel.is_in_reverse(best.ahead_m * knows_axle, start, poses, frames[0]):
        forward = -forward
        best, *others = (without(part) for part in range(-1, PARTS))
    changes = [change_between(best.vehicle_from_lidar, o.vehicle_from_lidar) for o in others]
    covariance = jackknife_covariance(changes) + math.radians(SHARED_DEG) ** 2 * np.eye(6)
    place_m = (best.ahead_m * knows_axle, 0, best.height_m) if start is None else start[:3, 3]
    result = VehicleCalibration(
        sensor_frame=frames[0],
        lidar_frame=frames[1],
        sensor_from_lidar=rigid(best.vehicle_from_lidar[:3, :3], place_m),
        uncertainty=Uncertainty(covariance, unknown=["translation"]),
        height_above_road_m=best.height_m,
        ahead_of_rear_axle_m=best.ahead_m if knows_axle else None,
        improved=None,
        steps=len(twists),
    )
    if start is not None:
        change = change_between(start, result.sensor_from_lidar)
        result.improved = result.uncertainty.rules_out(change)
        if not result.improved:
            result.keep(start)
    place = "kept as recorded" if start is not None else "taken from the road and the rear axle"
    result.warnings = [
        Note(
            "undetermined", f"A drive cannot show the vehicle's origin, so the position is {place}."
        ),
        *undetermined_notes(result.uncertainty, result.AXES, "drive further on a level road"),
    ]
    xyz = sweeps[len(sweeps) // 2].xyz
    pictures = (_picture(xyz, pose, best.height_m) for pose in (guess, best.vehicle_from_lidar))
    result.overlays = [BeforeAfter.of("road", *pictures)]
    return result


def _vertical(twists: Array, forward: Array) -> Array:
    """Returns the vertical in the LiDAR's axes, which is the axis that the vehicle turns about, or
    without a clear turn the z axis. It may point up or down."""
    across = twists[:, :3] - np.outer(twists[:, :3] @ forward, forward)
    squares, axes = np.linalg.eigh(across.T @ across)
    is_turn = squares[2] > max(_TURN_OVER_SWAY**2 * squares[1], len(twists) * _LEAST_TURN_RAD_S**2)
    return axes[:, 2] if is_turn else np.eye(3)[2]


def _road(xyz: Array, forward: Array, up: Array) -> Array | None:
    """Fits the road's plane by RANSAC and least squares. Returns its upward normal and then the
    LiDAR's height above it, or None if too little road is seen."""
    left = np.cross(up, forward)
    along_m, across_m = abs(xyz @ forward), abs(xyz @ left) / (np.linalg.norm(left) or 1)
    xyz = xyz[(across_m < _HALF_WIDTH_M) & (along_m > _NEAREST_M) & (along_m < _FARTHEST_M)]
    if len(xyz) < _LEAST_POINTS:
        return None
    rng = np.random.default_rng(0)
    xyz = rng.permutation(xyz.astype(float))[:4000]
    a, b, c = xyz[rng.integers(len(xyz), size=(3, _TRIALS))]
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-9)
    is_on = abs(xyz @ normals.T - (a * normals).sum(axis=1)) < _ON_ROAD_M
    is_on &= abs(normals @ up) > math.cos(math.radians(_MOST_TILT_DEG))
    on = is_on[:, is_on.sum(axis=0).argmax()]
    for _ in range(3):
        if on.sum() < _LEAST_POINTS:
            return None
        middle, normal = xyz[on].mean(axis=0), np.linalg.eigh(np.cov(xyz[on].T))[1][:, 0]
        on = abs((xyz - middle) @ normal) < _ON_ROAD_M
    normal *= -np.sign(normal @ middle)  # the LiDAR is above the road, whichever way up it is
    return np.append(normal, -middle @ normal)


def _estimate(planes: Array, twists: Array, forward: Array) -> _Estimate:
    up, height_m = planes[:, :3].mean(axis=0), float(np.median(planes[:, 3]))
    # The median of the planes, leaning as their mean does where they are alike.
    for _ in range(10):
        weights = 1 / np.hypot(np.linalg.norm(planes[:, :3] - up, axis=1), math.radians(0.2))
        up = weights @ planes[:, :3] / weights.sum()
    up /= np.linalg.norm(up)
    left = np.cross(up, forward) / np.linalg.norm(np.cross(up, forward))
    ahead = np.cross(left, up)
    slopes, sideways = (
        np.column_stack([twists[:, 3:] @ ahead, twists[:, :3] @ up]),
        twists[:, 3:] @ left,
    )
    prior, weights = np.diag([0, (_SIDEWAYS_NOISE_M_S / _AXLE_PRIOR_M) ** 2]), np.ones(len(twists))
    for _ in range(5):
        tangent, ahead_m = fit = np.linalg.solve(
            slopes.T * weights @ slopes + prior, slopes.T * weights @ sideways
        )
        weights = 1 / (1 + ((sideways - slopes @ fit) / (2 * _SIDEWAYS_NOISE_M_S)) ** 2)
    secant = math.hypot(1, tangent)
    ahead, ahead_m = (ahead + tangent * left) / secant, ahead_m / secant
    return _Estimate(rigid([ahead, np.cross(up, ahead), up], np.zeros(3)), height_m, ahead_m)


def _picture(xyz: Array, vehicle_from_lidar: Array, height_m: float) -> Array:
    """Draws the points near the vehicle from the right and from behind, with heights stretched."""
    x, y, z = transform_points(rigid(vehicle_from_lidar[:3, :3], (0, 0, height_m)), xyz).T
    figure = new_figure(4.5)
    views = ("From the right", "Ahead of", x, y), ("From behind", "To the right of", -y, x)
    for panel, (title, way, across_m, depth_m) in zip(figure.subplots(2), views, strict=True):
        is_near = abs(depth_m) < 2 * _HALF_WIDTH_M
        panel.plot(across_m[is_near], z[is_near], ".", markersize=1, color="dimgray")
        panel.axhline(0, color="darkorange", linewidth=1)
        panel.set(title=title, xlabel=f"{way} the LiDAR, m", ylabel="Height, m")
        panel.set(xlim=(-_FARTHEST_M, _FARTHEST_M), ylim=(-1, 2))
    return as_picture(figure)
