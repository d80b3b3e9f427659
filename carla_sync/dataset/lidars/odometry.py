"""Estimates a LiDAR's trajectory from its own sweeps. small_gicp does the registration."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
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
from carla_sync.errors import BadInputError, Note
from carla_sync.files.text import counted
from carla_sync.geometry.trajectories import MAX_GAP_NS, Trajectory, deskew
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw, rigid, transform_points

# Nearer returns are the vehicle itself.
_NEAREST_M, _FARTHEST_M = 2.0, 80.0
_MOST_POINTS = 20_000
_VOXEL_M = 0.3
_NEIGHBOURS = 20
# The local map holds this many sweeps, at least this far apart in position or in heading.
_MAP_SWEEPS, _MAP_STEP_M, _MAP_STEP_DEG = 5, 1.5, 8.0
# These are ICP's correspondence distances. The last is short, so that moving traffic is ignored.
_REACHES_M, _FIRST_REACHES_M = (1.0, 0.3), (5.0, 2.0, 1.0, 0.3)
_LEAST_POINTS = 300
# Registration starts from the last motion, which says little after a longer gap.
_LEAST_SWEEPS, _LONGEST_GAP_NS = 10, 350_000_000
# Of a long drive, calibration follows this many stretches of this many sweeps.
_STRETCHES, _STRETCH_SWEEPS = 8, 25
# A sweep shows a motion if this share of its surfaces face that motion within 45 degrees. The
# false normals along the edges of a bare tunnel make up half as much.
_LEAST_FACING_SHARE = 0.03
# The reason for which a LiDAR's motion can be unknown, as the end of a sentence.
TOO_LITTLE_STRUCTURE = (
    "sees too few surfaces for LiDAR odometry, as on an empty plain or in a tunnel"
)


class _ThinnedSweep(NamedTuple):
    # The mean time of its points.
    time_ns: int
    xyz: Array
    # These count from `time_ns`, and are None if the points are of one instant.
    offsets_s: Array | None


class _Prepared(NamedTuple):
    """Holds a cloud that is ready for registration. It is large, so few are kept at a time."""

    time_ns: int
    xyz: Array
    cloud: small_gicp.PointCloud
    tree: small_gicp.KdTree

    @staticmethod
    def of(time_ns: int, xyz: Array) -> "_Prepared":
        cloud, tree = small_gicp.preprocess_points(xyz.astype(float), _VOXEL_M, _NEIGHBOURS)
        return _Prepared(time_ns, xyz, cloud, tree)


class LidarTrajectory(NamedTuple):
    """Holds a LiDAR's estimated pose at each of N sweeps."""

    times_ns: Array
    # N x 4 x 4. The world is the LiDAR's frame at the first sweep.
    world_from_lidar: Array

    def interpolated(self) -> Trajectory:
        poses = self.world_from_lidar
        return Trajectory(self.times_ns, np.hstack([poses[:, :3, 3], quaternion_xyzw(poses)]))


def follow_lidar(
    frames: AlignedFrames, lidar: Stream, deskewing: Deskewing, *, is_whole: bool = False
) -> list[LidarTrajectory]:
    """Runs LiDAR odometry, and returns a trajectory for each stretch that has no gap and enough
    structure to register. It adds a warning to `frames` about the sweeps that get no pose. Unless
    `is_whole` is set, only parts of a long drive are used."""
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

    long = [[captures[i] for i in run] for run in stretches if len(run) >= _LEAST_SWEEPS]
    found = [own for run in long for own in estimate_trajectories(sweeps(run), 0.8 * len(run))]
    if unknown := sum(map(len, long)) - sum(len(own.times_ns) for own in found):
        sentence = (
            f"There is no pose for {counted(unknown, 'sweep')}, because at those times {lidar} "
            f"{TOO_LITTLE_STRUCTURE}."
        )
        frames.warnings.append(Note("unknown-motion", sentence))
    return found


def supply_poses(
    frames: AlignedFrames, lidar: Stream, follow: Callable[[], Sequence[LidarTrajectory]]
) -> PoseTrack | None:
    """Adds poses from LiDAR odometry to a source that has none, and returns them. Returns None if
    it already has poses, or if the odometry finds none."""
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


def estimate_trajectories(sweeps: Iterable[Sweep], least_sweeps: float) -> list[LidarTrajectory]:
    """Returns a trajectory for each run of sweeps whose surfaces constrain every direction of
    motion, and none if fewer than `least_sweeps` have enough points. Sweeps with point times are
    registered again, after the first trajectory has de-skewed them."""
    by_time = {scan.time_ns: scan for sweep in sweeps if (scan := _thinned(sweep))}
    if len(by_time) < least_sweeps:
        return []
    prepared = (_Prepared.of(time_ns, by_time[time_ns].xyz) for time_ns in sorted(by_time))
    runs = (_register(run) for is_shown, run in groupby(prepared, _shows_motion) if is_shown)
    found = [run for run in runs if len(run.times_ns) >= min(least_sweeps, _LEAST_SWEEPS)]
    if all(scan.offsets_s is None for scan in by_time.values()):
        return found
    return [_register(_deskewed([by_time[ns] for ns in run.times_ns], run)) for run in found]


def _shows_motion(sweep: _Prepared) -> bool:
    """Says whether a sweep's surfaces constrain every direction of motion. If they do not, the
    pattern of the rays, which travels with the LiDAR, makes it seem to stand still."""
    xyz, normals = sweep.cloud.points()[:, :3], sweep.cloud.normals()[:, :3]
    arms = xyz / np.sqrt((xyz**2).sum(axis=1).mean())
    slopes = np.hstack([np.cross(arms, normals), normals])
    for motion in np.linalg.eigh(slopes.T @ slopes)[1].T:
        moves = np.cross(motion[:3], arms) + motion[3:]
        if np.mean(2 * (slopes @ motion) ** 2 > (moves**2).sum(axis=1)) < _LEAST_FACING_SHARE:
            return False
    return True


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


def _register(sweeps: Iterator[_Prepared]) -> LidarTrajectory:
    first_ns, first_xyz, target, tree = next(sweeps)
    times_ns, poses, mapped_at = [first_ns], [np.eye(4)], np.eye(4)
    mapped = deque([first_xyz], _MAP_SWEEPS)
    for time_ns, xyz, source, _ in sweeps:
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
        times_ns.append(time_ns)
        poses.append(pose.copy())
        step = inverse(mapped_at) @ pose
        rotation_deg = np.degrees(Rotation.from_matrix(step[:3, :3]).magnitude())
        if np.linalg.norm(step[:3, 3]) > _MAP_STEP_M or rotation_deg > _MAP_STEP_DEG:
            mapped.append(transform_points(pose, xyz))
            mapped_at = poses[-1]
            *_, target, tree = _Prepared.of(time_ns, np.vstack(mapped))
    return LidarTrajectory(np.array(times_ns), np.array(poses))


def _deskewed(scans: Sequence[_ThinnedSweep], trajectory: LidarTrajectory) -> Iterator[_Prepared]:
    # Splines, since a sweep reaches past the first and the last pose.
    times_s = (trajectory.times_ns - trajectory.times_ns[0]) / 1e9
    rotations = RotationSpline(
        times_s, Rotation.from_matrix(trajectory.world_from_lidar[:, :3, :3])
    )
    positions = CubicSpline(times_s, trajectory.world_from_lidar[:, :3, 3], bc_type="natural")

    def poses(at_ns: Array) -> Array:
        at_s = (at_ns - trajectory.times_ns[0]) / 1e9
        return rigid(rotations(at_s).as_matrix(), positions(at_s))

    for time_ns, xyz, offsets_s in scans:
        still = xyz if offsets_s is None else deskew(xyz, offsets_s, time_ns, poses)
        yield _Prepared.of(time_ns, still)
