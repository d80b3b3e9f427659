"""Runs each kind of calibration against one LiDAR, and then solves the results together. A sensor
that fails does not stop the others."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from carla_sync.alignment.pairing import only_topics, open_pairs
from carla_sync.bags.bag import Bag
from carla_sync.calibration.imu.calibrate import calibrate_imu
from carla_sync.calibration.lidar import calibrate_lidar
from carla_sync.calibration.radar import calibrate_radar
from carla_sync.calibration.radar_scans import VehicleMotion
from carla_sync.calibration.results import (
    ExtrinsicCalibration,
    TimedCalibration,
    recorded_transform,
)
from carla_sync.calibration.rig.adjustment import Link, Member
from carla_sync.calibration.rig.camera_links import LinkedCamera, camera_links
from carla_sync.calibration.rig.parts import RigCalibration, RigPart, SensorKind
from carla_sync.calibration.rig.together import JointCalibration
from carla_sync.calibration.rig.vehicle import VehicleCalibration, calibrate_vehicle
from carla_sync.calibration.scene import calibrate_scene
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, find_stream, one_stream
from carla_sync.dataset.formats.extrinsics import Extrinsics
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar, supply_poses
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.files.text import file_names
from carla_sync.runtime import Progress

_KINDS: dict[Role, SensorKind] = {
    Role.COLOUR: "camera",
    Role.LIDAR: "lidar",
    Role.IMU: "imu",
    Role.RADAR: "radar",
}
_ROAD_SWEEPS = 30
# In town, a vehicle moves under 3 cm in this time.
_NEGLIGIBLE_S = 0.002


def calibrate_rig(
    source: Path,
    *,
    lidar: str | None = None,
    matching: Matching | None = None,
    rectified: bool | None = None,
    deskewing: Deskewing | None = None,
    on_progress: Progress = lambda _: None,
) -> RigCalibration:
    """Calibrates every sensor against the reference LiDAR `lidar`, and that LiDAR against the
    vehicle. With `matching.topics`, only those sensors are calibrated."""
    matching, deskewing = matching or Matching(), deskewing or Deskewing()
    streams = _streams(source, matching)
    reference = one_stream(streams, Role.LIDAR, lidar or matching.reference)
    wanted = [find_stream(streams, name) for name in matching.topics]
    wanted = wanted or [stream for stream in streams if not stream.origin]
    sensors = [s for s in wanted if s.role in _KINDS and s.name != reference.name]

    def only(*others: Stream) -> Matching:
        if is_unpacked_folder(source):
            return matching
        return only_topics(streams, matching, [s.topic for s in (reference, *others)])

    with open_frames(source, only(), {Role.LIDAR: reference.name}) as frames:
        reference = frames.chosen[Role.LIDAR]
        follow = cache(partial(follow_lidar, frames, reference, deskewing))
        tree = frames.transform_buffer(reference.frame_id)
        body = Stream("vehicle", reference.kind, frame_id=_vehicle_frame(tree))
        names = file_names(stream.name for stream in (body, *sensors))
        parts = [
            RigPart(
                name=name, kind=_KINDS.get(s.role, "vehicle"), topic=s.topic, frame_id=s.frame_id
            )
            for name, s in zip(names, (body, *sensors), strict=True)
        ]
        for done, (part, stream) in enumerate(zip(parts, (body, *sensors), strict=True)):
            on_progress(done / len(parts))
            if part.kind == "radar":  # it needs the vehicle's final frame
                continue
            is_lidar = part.kind == "lidar"
            ends = (reference, stream) if is_lidar else (stream, reference)
            with suppress(BadInputError):  # its own calibration names the cause
                part.recorded = recorded_transform(tree, *ends)
            if stream is body:
                part.settle(partial(_vehicle, frames, reference, part, deskewing, follow))
                continue
            job: Callable[..., ExtrinsicCalibration]
            if is_lidar:
                job = partial(calibrate_lidar, lidar=stream.name, to=reference.name)
            elif part.kind == "imu":
                job = partial(calibrate_imu, imu=stream.name, lidar=reference.name)
                with suppress(BadInputError):  # its own calibration names the cause
                    job = partial(job, known=follow())
            else:
                job = partial(calibrate_scene, camera=stream.name, lidar=reference.name)
                job = partial(job, rectified=rectified, follow=follow)
            part.settle(partial(job, source, matching=only(stream), deskewing=deskewing))

        joint = JointCalibration(parts, reference.frame_id)
        if parts[0].calibration:
            with suppress(BadInputError):  # poses that cannot be read say nothing of the vehicle
                joint.add_poses(frames.transform_buffer(body.frame_id), follow(), streams)
        cameras = {
            stream: member
            for stream, part in zip(sensors, parts[1:], strict=True)
            if (member := joint.placed_camera(part))
        }
        links: list[Link] = []
        if len(cameras) > 1:
            together = only(*cameras)
            if not is_unpacked_folder(source):
                together = replace(together, optional=[camera.topic for camera in cameras])
            options = ProjectionOptions(rectified=rectified, deskewing=deskewing)
            try:
                with open_pairs(source, together, {Role.LIDAR: reference.name}) as paired:
                    supply_poses(paired, paired.chosen[Role.LIDAR], follow)
                    links = _camera_links(paired, cameras, options)
            except CarlaSyncError as error:
                sentence = f"The cameras are not refined against each other. {error.sentence}"
                for part in filter(joint.placed_camera, parts):
                    part.warnings.append(Note("solved-alone", sentence, error.options))
        joint.solve(links)
        for part in parts:
            if isinstance(part.calibration, TimedCalibration):
                _keep_sound_stamps(part.calibration)
        for part, stream in zip(parts[1:], sensors, strict=True):
            if part.kind == "radar":
                alone = matching
                if not is_unpacked_folder(source):
                    alone = only_topics(streams, matching, [stream.topic])
                job = partial(calibrate_radar, source, radar=stream.name, matching=alone)
                if placed := parts[0].calibration:
                    job = partial(job, placed_lidar=(reference, placed.sensor_from_lidar))
                with suppress(BadInputError):
                    part.recorded = recorded_transform(tree, body, stream)
                part.settle(partial(job, motion=_motion_for_radars(frames, parts[0], follow)))
    return RigCalibration(
        source=str(source),
        lidar=str(reference),
        lidar_frame=reference.frame_id or reference.name,
        parts=parts,
    )


def _keep_sound_stamps(found: TimedCalibration) -> None:
    """Sets a tiny time offset to zero, unless it exceeds three standard deviations. Adding such
    noise would part the stamps of sensors that are triggered together."""
    offset_s, deviation_s = found.time_offset_s, found.time_offset_deviation_s
    if offset_s and deviation_s and abs(offset_s) < min(3 * deviation_s, _NEGLIGIBLE_S):
        found.time_offset_s, found.time_offset_deviation_s = 0.0, math.hypot(deviation_s, offset_s)


def _streams(source: Path, matching: Matching) -> list[Stream]:
    if is_unpacked_folder(source):
        with open_frames(source, matching) as frames:
            return list(frames.streams.values())
    with Bag(source) as bag:
        return list(Catalogue(bag).streams.values())


def _vehicle_frame(tree: TransformBuffer) -> str:
    """Returns the vehicle's frame id. With no mounts on tf, the vehicle's poses may still name
    it."""
    if tree.choice.base or stem(tree.ego) in BODY_NAMES:
        return tree.ego
    known = {*tree.links.frames, *(track.child for track in tree.unconnected_odometry)}
    named = [frame for frame in known if stem(frame) in BODY_NAMES]
    return named[0] if len(named) == 1 else VehicleCalibration.DEFAULT_FRAME


def _motion_for_radars(
    frames: AlignedFrames, vehicle: RigPart, follow: Callable[[], Sequence[LidarTrajectory]]
) -> VehicleMotion | None:
    """Returns the vehicle's trajectory from LiDAR odometry, or None to use the recorded poses.

    The recorded poses are used if they are of the vehicle's own frame, or if the LiDAR could not be
    calibrated against the vehicle. Poses of a sensor's frame are avoided, because converting them
    needs that sensor's mount, which this calibration may just have changed.
    """
    has_poses = any(track.child == vehicle.frame_id for track in frames.poses)
    if has_poses or not vehicle.calibration:
        return None
    return VehicleMotion.of_lidar(vehicle.frame_id, follow(), vehicle.calibration.sensor_from_lidar)


def _camera_links(
    frames: AlignedFrames, cameras: dict[Stream, Member], options: ProjectionOptions
) -> list[Link]:
    linked = []
    for stream, member in cameras.items():
        fitted = Extrinsics(member.estimate.sensor_from_lidar, stream.name, is_like_tf=True)
        projector = Projector(frames, replace(options, cameras=[stream.name], extrinsics=[fitted]))
        linked.append(LinkedCamera(member, frames, projector, stream.name))
    return list(camera_links(linked))


def _vehicle(
    frames: AlignedFrames,
    lidar: Stream,
    part: RigPart,
    deskewing: Deskewing,
    follow: Callable[[], Sequence[LidarTrajectory]],
) -> VehicleCalibration:
    """Calibrates the LiDAR against the vehicle. Its motion comes from its own odometry, as
    converting recorded poses to its frame needs the very mount that is being calibrated."""
    if lidar.frame_id == part.frame_id:
        raise BadInputError(
            f"The clouds of {lidar} are in the vehicle's frame already, so the LiDAR has no mount "
            "to calibrate."
        )
    reader = SweepReader(frames, lidar, deskewing)
    chosen = spread(list(range(len(frames))), _ROAD_SWEEPS)
    sweeps = [reader.load(frames[index].captures[lidar.name]) for index in chosen]
    poses, ends = None, (part.frame_id, lidar.frame_id)
    with suppress(BadInputError):  # poses that cannot be read say nothing of the vehicle
        poses = frames.transform_buffer(part.frame_id)
    return calibrate_vehicle(
        follow(), sweeps, part.recorded, ends, poses=poses, all_sweeps=len(frames)
    )
