"""Reads a radar's scans with their range rates, the vehicle's motion, and what a LiDAR sees."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from carla_sync.alignment.pairing import only_topics
from carla_sync.calibration.doppler import Detections
from carla_sync.calibration.uncertainty import change_between
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, load_sweep
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.roles import range_rate_field
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points

_LEAST_SCANS, _MOST_SCANS, _MOST_DETECTIONS = 10, 600, 20_000
_LEAST_SPEED_M_S = 0.5
# No vehicle on tyres keeps travelling at a greater angle to its own axis.
_MOST_SLIP_RAD = math.radians(5)
# The velocity at a scan is that between the poses this long before and after it.
_HALF_STEP_NS = 100_000_000
# Obstacles are looked for in this many sweeps of a LiDAR, in columns of this width.
_SWEEPS, _COLUMN_M = 20, 0.25
# Some drivers give a target's velocity against the radar as a vector.
_VECTOR_FIELDS = (("vx", "vy"), ("v_x", "v_y"), ("velocity_x", "velocity_y"))


class VehicleMotion(NamedTuple):
    """Holds the vehicle's frame and its poses over each unbroken stretch of the drive."""

    frame_id: str
    # Each gives world from vehicle at times in nanoseconds, or raises NoPose. Their worlds differ.
    stretches: Sequence[Callable[[Array], Array]]

    @staticmethod
    def of_lidar(
        frame_id: str, trajectories: Sequence[LidarTrajectory], vehicle_from_lidar: Array
    ) -> "VehicleMotion":
        lidar_from_vehicle = inverse(vehicle_from_lidar)
        moved = [LidarTrajectory(ns, poses @ lidar_from_vehicle) for ns, poses in trajectories]
        return VehicleMotion(frame_id, [one.interpolated().at for one in moved])


class Scan(NamedTuple):
    xyz: Array
    range_rate_m_s: Array
    world_from_vehicle: Array
    # The vehicle's angular velocity in rad/s and velocity in m/s, in its own axes.
    twist: Array


def vehicle_motion(frames: AlignedFrames, radar: Stream, matching: Matching) -> VehicleMotion:
    """Finds the vehicle's poses, from the recording or else by LiDAR odometry. It also finds poses
    that tf does not connect to the radar's frame, since the radar may not be on tf yet."""
    sensors = frames.all_streams.values()
    for frame_id in (radar.frame_id, *(track.child for track in frames.poses)):
        if (tree := frames.transform_buffer(frame_id)).track:
            return VehicleMotion(tree.ego, [partial(tree.world_from, tree.ego)])
    for lidar in (sensor for sensor in sensors if sensor.role is Role.LIDAR):
        tree = frames.transform_buffer(lidar.frame_id)
        with _opened(frames, lidar, matching) as sweeps:
            found = follow_lidar(sweeps, sweeps.chosen[Role.LIDAR], Deskewing())
        sentence = (
            f"The vehicle's poses were not recorded, so they are estimated from {lidar}. The "
            "radar's yaw is then only as accurate as that LiDAR's mount on tf; `carla-sync "
            "calibrate rig` checks that mount first."
        )
        frames.warnings += [*sweeps.warnings, Note("motion-from-lidar", sentence)]
        return VehicleMotion.of_lidar(tree.ego, found, tree.mount(tree.ego, lidar.frame_id, 0))
    raise BadInputError(
        f"{frames.path} has neither the vehicle's poses nor a LiDAR to work them out from; record "
        "odometry or /tf with the radar."
    )


def read_scans(frames: AlignedFrames, radar: Stream, motion: VehicleMotion) -> list[Scan]:
    """Reads the scans in which the vehicle moves."""
    moving = []
    for capture in spread(frames.captures(radar.name), 5 * _MOST_SCANS):
        times_ns = (capture.stamp_ns or 0) + radar.offset_ns + _HALF_STEP_NS * np.arange(-1, 2)
        for poses_at in motion.stretches if capture.frame_id == radar.frame_id else ():
            with suppress(NoPose):
                poses = poses_at(times_ns)
                before, _, after = inverse(poses[1]) @ poses
                twist = change_between(before, after) / (2e-9 * _HALF_STEP_NS)
                if np.linalg.norm(twist[3:]) > _LEAST_SPEED_M_S:
                    moving.append((capture, poses[1], twist))
    moving = spread(moving, _MOST_SCANS)
    scans, rng, no_poses = [], np.random.default_rng(0), TransformBuffer([], [], radar.frame_id)
    for capture, world_from_vehicle, twist in moving:
        try:
            sweep = load_sweep(capture, no_poses, Deskewing(enabled=False))
        except BadInputError as error:
            if all(note.code != "undecodable" for note in frames.warnings):
                frames.warnings.append(
                    Note("undecodable", f"{error.sentence} Such scans are left out.")
                )
            continue
        if len(sweep.xyz):
            rates_m_s = _range_rates_m_s(sweep, radar)
            kept = rng.permutation(np.flatnonzero(abs(rates_m_s) < 1e3))
            kept = kept[: _MOST_DETECTIONS // len(moving)]
            scans.append(Scan(sweep.xyz[kept], rates_m_s[kept], world_from_vehicle, twist))
    scans = [scan for scan in scans if len(scan.xyz)]
    if len(scans) < _LEAST_SCANS:
        raise CarlaSyncError(
            f"{radar} has only {counted(len(scans), 'scan')} with detections while the vehicle is "
            "known to move; record a few seconds of driving, with the radar and the poses on one "
            "clock."
        )
    if "no-heading" not in frames.transform_buffer(radar.frame_id).choice.trust:
        _require_forward_travel(np.array([scan.twist for scan in scans]), motion.frame_id)
    return scans


def detections_of(scans: Sequence[Scan], mount: Array) -> Detections:
    """Returns the detections of all scans, as they are for a radar with this mount."""
    xyz = np.vstack([scan.xyz for scan in scans]).astype(float) @ mount[:3, :3].T
    twists = np.repeat([scan.twist for scan in scans], [len(scan.xyz) for scan in scans], axis=0)
    return Detections(
        xyz / np.linalg.norm(xyz, axis=1, keepdims=True),
        np.concatenate([scan.range_rate_m_s for scan in scans]),
        twists[:, 3:] + np.cross(twists[:, :3], mount[:3, 3]),
        twists[:, 2],
    )


def obstacles_seen(
    frames: AlignedFrames,
    matching: Matching,
    motion: VehicleMotion,
    placed_lidar: tuple[Stream, Array] | None,
) -> Array:
    """Returns the N x 2 places in the world at which a LiDAR sees something upright. That is the
    given LiDAR, or else the first that tf has on the vehicle. With neither, there are no places."""
    found = [np.zeros((0, 2))]
    with suppress(BadInputError):  # the radar may do without
        for lidar in (s for s in frames.all_streams.values() if s.role is Role.LIDAR):
            if not placed_lidar:
                tree = frames.transform_buffer(lidar.frame_id)
                if tree.connects(motion.frame_id, lidar.frame_id) and not tree.is_world(
                    lidar.frame_id
                ):
                    placed_lidar = lidar, tree.mount(motion.frame_id, lidar.frame_id, 0)
        if not placed_lidar:
            return found[0]
        lidar, vehicle_from_lidar = placed_lidar
        no_poses = TransformBuffer([], [], lidar.frame_id)
        with _opened(frames, lidar, matching) as sweeps:
            for capture in spread(sweeps.captures(sweeps.chosen[Role.LIDAR].name), _SWEEPS):
                xyz = load_sweep(capture, no_poses, Deskewing(enabled=False)).xyz
                xyz = _upright(transform_points(vehicle_from_lidar, xyz)).astype(float)
                for poses_at in motion.stretches:
                    with suppress(NoPose):
                        (pose,) = poses_at(np.array([capture.stamp_ns or 0]))
                        found.append(transform_points(pose, xyz)[:, :2])
    return np.vstack(found)


def _upright(xyz: Array) -> Array:
    """Keeps one point of each column of space in which points lie above each other, unlike the
    road's."""
    columns = np.floor(xyz[:, :2] / _COLUMN_M) @ (1, 1 << 20)
    _, firsts, numbers = np.unique(columns, return_index=True, return_inverse=True)
    is_apart = abs(xyz[:, 2] - xyz[firsts[numbers], 2]) > _COLUMN_M
    return xyz[firsts[np.unique(numbers[is_apart])]]


def _opened(
    frames: AlignedFrames, lidar: Stream, matching: Matching
) -> AbstractContextManager[AlignedFrames]:
    """Opens the same source again, for the sweeps of one LiDAR."""
    if not is_unpacked_folder(frames.path):
        matching = only_topics(frames.all_streams.values(), matching, [lidar.topic])
    return open_frames(frames.path, matching, {Role.LIDAR: lidar.name})


def _require_forward_travel(twists: Array, frame_id: str) -> None:
    """Raises unless the tf frame travels along its x axis, forwards or in reverse. Poses with no
    heading, or those of a frame that is not the vehicle's, would pass their error on to the radar.
    Sideways motion that comes from turning does not count."""
    slopes = np.linalg.lstsq(twists[:, [3, 2]], twists[:, 4:], rcond=None)[0][0]
    forward_share = abs(twists[:, 3]).sum() / np.linalg.norm(twists[:, 3:], axis=1).sum()
    if forward_share < 0.5 or math.atan(abs(slopes[0])) > _MOST_SLIP_RAD:
        raise BadInputError(
            f"By its poses, {frame_id} does not travel along its x axis; name the vehicle's frame, "
            "choose poses with a true heading, or, if the poses are right, skip this check by "
            "trusting its code, `no-heading`.",
            *map(Option, ("base_frame", "poses", "trust")),
        )


def _range_rates_m_s(sweep: Sweep, radar: Stream) -> Array:
    names = sweep.cloud.dtype.names or ()
    if (rates_m_s := sweep.field(range_rate_field(names) or "")) is not None:
        return rates_m_s.astype(float)
    for fields in _VECTOR_FIELDS:
        x_m_s, y_m_s = map(sweep.field, fields)
        if x_m_s is not None and y_m_s is not None:
            x_m, y_m, _ = sweep.xyz.T.astype(float)
            return (x_m * x_m_s + y_m * y_m_s) / np.linalg.norm(sweep.xyz, axis=1)
    raise BadInputError(
        f"{radar} has no field for the range rate among {', '.join(names)}; record the radar's "
        "detections with their measured velocity, in a field such as doppler or range_rate."
    )
