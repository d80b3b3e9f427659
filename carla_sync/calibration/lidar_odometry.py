"""A LiDAR's trajectory from its own sweeps. small_gicp does the registration."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import small_gicp
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation, RotationSpline

from carla_sync.dataset.sweeps import Sweep
from carla_sync.geometry.trajectories import deskew
from carla_sync.geometry.transforms import Array, inverse, transform_points

# Nearer returns are the vehicle itself.
_NEAREST_M, _FARTHEST_M = 2.0, 80.0
_MOST_POINTS = 20_000
_VOXEL_M = 0.3
_NEIGHBOURS = 20
# The map is this many sweeps, which lie at least this far apart in place or in heading.
_MAP_SWEEPS, _MAP_STEP_M, _MAP_STEP_DEG = 5, 1.5, 8.0
# The last reach is short, so that moving traffic finds no partner.
_REACHES_M, _FIRST_REACHES_M = (1.0, 0.3), (5.0, 2.0, 1.0, 0.3)
_LEAST_POINTS = 300


class _ThinnedSweep(NamedTuple):
    # The mean time of its points.
    time_ns: int
    xyz: Array
    # From that time. None if the points are of one instant.
    offsets_s: Array | None


class LidarTrajectory(NamedTuple):
    times_ns: Array
    # N x 4 x 4. The world is the LiDAR's frame at the first sweep.
    world_from_lidar: Array


def estimate_trajectory(sweeps: Iterable[Sweep], least_sweeps: float) -> LidarTrajectory | None:
    """None if fewer sweeps than that have enough points to register. Those with point times are
    registered again, de-skewed by the first trajectory."""
    by_time = {scan.time_ns: scan for sweep in sweeps if (scan := _thinned(sweep))}
    if len(by_time) < least_sweeps:
        return None
    times_ns = np.array(sorted(by_time))
    scans = [by_time[time_ns] for time_ns in times_ns]
    trajectory = LidarTrajectory(times_ns, _register([scan.xyz for scan in scans]))
    if any(scan.offsets_s is not None for scan in scans):
        trajectory = LidarTrajectory(times_ns, _register(_deskewed(scans, trajectory)))
    return trajectory


def _thinned(sweep: Sweep) -> _ThinnedSweep | None:
    time_ns, xyz, offsets_s = sweep.time_ns or 0, sweep.xyz, sweep.offsets_s
    range_m = np.linalg.norm(xyz, axis=1)
    kept = np.flatnonzero((range_m > _NEAREST_M) & (range_m < _FARTHEST_M))
    if len(kept) < _LEAST_POINTS:
        return None
    kept = np.random.default_rng(0).permutation(kept)[:_MOST_POINTS]
    if offsets_s is None:
        return _ThinnedSweep(time_ns, xyz[kept], None)
    middle_s = float(offsets_s[kept].mean())
    return _ThinnedSweep(time_ns + round(middle_s * 1e9), xyz[kept], offsets_s[kept] - middle_s)


def _register(clouds: Sequence[Array]) -> Array:
    poses, mapped_at = [np.eye(4)], np.eye(4)
    mapped = deque([clouds[0]], _MAP_SWEEPS)
    target, tree = _prepared(clouds[0])
    for xyz in clouds[1:]:
        source, _ = _prepared(xyz)
        knows_speed = len(poses) > 1
        pose = poses[-1] @ inverse(poses[-2]) @ poses[-1] if knows_speed else poses[-1]
        pose[:3, :3] = Rotation.from_matrix(pose[:3, :3]).as_matrix()  # rounding would compound
        for reach_m in _REACHES_M if knows_speed else _FIRST_REACHES_M:
            pose = small_gicp.align(
                target,
                source,
                tree,
                pose,
                max_correspondence_distance=reach_m,
                rotation_epsilon=1e-3 * reach_m,
                translation_epsilon=1e-2 * reach_m,
            ).T_target_source
        poses.append(pose.copy())
        step = inverse(mapped_at) @ pose
        turn_deg = np.degrees(Rotation.from_matrix(step[:3, :3]).magnitude())
        if np.linalg.norm(step[:3, 3]) > _MAP_STEP_M or turn_deg > _MAP_STEP_DEG:
            mapped.append(transform_points(pose, xyz))
            mapped_at = poses[-1]
            target, tree = _prepared(np.vstack(mapped))
    return np.array(poses)


def _prepared(xyz: Array) -> tuple[small_gicp.PointCloud, small_gicp.KdTree]:
    return small_gicp.preprocess_points(xyz.astype(float), _VOXEL_M, _NEIGHBOURS)


def _deskewed(scans: Sequence[_ThinnedSweep], trajectory: LidarTrajectory) -> list[Array]:
    # Splines, since a sweep reaches past the first and the last pose.
    times_s = (trajectory.times_ns - trajectory.times_ns[0]) / 1e9
    turns = RotationSpline(times_s, Rotation.from_matrix(trajectory.world_from_lidar[:, :3, :3]))
    places = CubicSpline(times_s, trajectory.world_from_lidar[:, :3, 3], bc_type="natural")

    def poses(at_ns: Array) -> Array:
        at_s = (at_ns - trajectory.times_ns[0]) / 1e9
        found = np.tile(np.eye(4), (len(at_s), 1, 1))
        found[:, :3, :3], found[:, :3, 3] = turns(at_s).as_matrix(), places(at_s)
        return found

    return [
        xyz if offsets_s is None else deskew(xyz, offsets_s, time_ns, poses)
        for time_ns, xyz, offsets_s in scans
    ]
