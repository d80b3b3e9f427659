"""A LiDAR's trajectory from its own sweeps. small_gicp does the registration."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import small_gicp
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation, RotationSpline

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.checks.checklist import run_checks
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, load_sweep
from carla_sync.dataset.sources.frames import AlignedFrames, Capture, spread
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import MAX_GAP_NS, deskew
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
# Registration starts from the last motion, which says little after a longer gap.
_LEAST_SWEEPS, _LONGEST_GAP_NS = 10, 350_000_000
# Of a long drive, calibration follows this many stretches of this many sweeps.
_STRETCHES, _STRETCH_SWEEPS = 8, 25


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


def follow_lidar(
    frames: AlignedFrames, lidar: Stream, deskewing: Deskewing, *, is_whole: bool = False
) -> list[LidarTrajectory]:
    """One trajectory for each stretch without a gap. Unless `is_whole`, a long drive is sampled."""
    captures = [
        c for c in frames.captures(lidar.name) if c.stamp_ns and c.frame_id == lidar.frame_id
    ]
    steps_ns = np.diff([capture.stamp_ns or 0 for capture in captures])
    stretches = np.split(
        np.arange(len(captures)), np.flatnonzero((steps_ns < 0) | (steps_ns > _LONGEST_GAP_NS)) + 1
    )
    if not is_whole and len(captures) > _STRETCHES * _STRETCH_SWEEPS:
        pieces = [
            p for run in stretches for p in np.array_split(run, len(run) // _STRETCH_SWEEPS or 1)
        ]
        kept = np.concatenate(spread(pieces, _STRETCHES))
        stretches = [part for run in stretches for part in _unbroken(np.intersect1d(run, kept))]
    still = TransformBuffer([], [], lidar.frame_id)

    def sweeps(stretch: Iterable[Capture]) -> Iterator[Sweep]:
        for capture in stretch:
            with suppress(BadInputError):
                yield load_sweep(capture, still, deskewing)

    long = (
        [captures[i] for i in stretch] for stretch in stretches if len(stretch) >= _LEAST_SWEEPS
    )
    found = (estimate_trajectory(sweeps(stretch), 0.8 * len(stretch)) for stretch in long)
    return [trajectory for trajectory in found if trajectory]


def supply_poses(
    frames: AlignedFrames, lidar: Stream, follow: Callable[[], Sequence[LidarTrajectory]]
) -> PoseTrack | None:
    """Gives frames that have no poses those of the LiDAR's own odometry, if it can be followed."""
    # The checks may find that the recorded poses are not this LiDAR's. The job raises any error.
    run_checks(Sensor.of(frames, lidar), Use.SWEEPS, Use.POSES)
    if frames.transform_buffer(lidar.frame_id).track or not (trajectories := follow()):
        return None
    times_ns, poses = trajectories[0]
    for own_ns, own_poses in trajectories[1:]:
        # Each has a world of its own, so nothing may be interpolated from one to the next.
        is_apart = abs(own_ns - times_ns[-1]) > MAX_GAP_NS
        times_ns, poses = (
            np.append(times_ns, own_ns[is_apart]),
            np.vstack([poses, own_poses[is_apart]]),
        )
    track = PoseTrack.of("lidar_odometry", lidar.frame_id, "LiDAR odometry", times_ns, poses)
    frames.add_poses(track)
    return track


def _unbroken(numbers: Array) -> list[Array]:
    return np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)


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
