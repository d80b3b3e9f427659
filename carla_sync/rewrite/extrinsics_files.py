"""Reads an extrinsics file of any kind as the pose of one of a bag's tf frames in another."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from carla_sync.dataset.cameras.model import camera_model_of, mount_in_file
from carla_sync.dataset.catalogue import SENSOR_KINDS, Catalogue, Role, streams_named
from carla_sync.dataset.formats.extrinsics import (
    ROLES,
    Extrinsics,
    frame_in,
    read_extrinsics,
    read_time_offsets,
    transform_from_lidar,
)
from carla_sync.dataset.formats.other_calibrators import KITTI_RIG, read_content
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.time_offsets import named_in_file, offsets_in_bag
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.geometry.transforms import Array, inverse

_KINDS = (*(f"{word}_from_lidar" for word in ROLES), "vehicle_from_radar")


class Mount(NamedTuple):
    """Holds the pose that a file gives to the frame `moved`, relative to the frame `fixed`."""

    path: Path
    moved: str
    fixed: str
    fixed_from_moved: Array
    is_vehicle: bool
    notes: list[Note]


def read_mounts(path: Path, catalogue: Catalogue, frames: Collection[str]) -> list[Mount]:
    """Reads the sensor poses in an extrinsics file: one pose, or for a KITTI calibration file one
    for each camera. `frames` are the bag's tf frames."""
    keys = read_content(path)
    cameras = sorted({stream.frame_id for stream in catalogue.of_role(Role.COLOUR)})
    named = [{"camera_frame": frame} for frame in cameras if KITTI_RIG in keys]
    return [_mount(path, keys | names, catalogue, frames) for names in named or [{}]]


def _mount(
    path: Path, keys: dict[str, Any], catalogue: Catalogue, frames: Collection[str]
) -> Mount:
    kinds = [key for key in _KINDS if key in keys]
    if len(kinds) != 1:
        raise BadInputError(
            f"{path} needs exactly one of {', '.join(_KINDS)}; give it as four rows of four "
            "numbers."
        )
    (word, source), notes = kinds[0].split("_from_"), []
    other_from_lidar = transform_from_lidar(path, keys, word, source)

    def frame(key: str, role: Role | None) -> str:
        stated = frame_in(keys, key)
        found = _frames_meant(stated, role, catalogue, frames)
        if len(found) != 1 or "" in found:
            raise BadInputError(
                f"Cannot tell which {key} {path} is for; set its {key}_frame to one of "
                f"{', '.join(sorted(found - {''})) or 'the frames in the headers'}."
            )
        if stated and stated not in found and not streams_named(catalogue.streams.values(), stated):
            sentence = (
                f"{path} is for the frame {stated}, but the sensor's frame_id is {min(found)}; "
                "the file is applied to that sensor anyway."
            )
            notes.append(Note("other-frame", sentence))
        return found.pop()

    other, lidar = frame(word, ROLES[word]), frame(source, Role(source))
    if other == lidar:
        raise BadInputError(
            f"Both sensors of {path} have the frame {lidar}, so no transform can lie between "
            "them; give each driver a frame of its own."
        )
    for sensor in catalogue.of_role(Role.IMU) if word == "vehicle" else ():
        if sensor.frame_id == other:
            sentence = (
                f"{sensor} has the frame {other}, so {path} also sets that sensor's transform to "
                f"{lidar}."
            )
            notes.append(Note("shared-frame", sentence))
    if word == "camera":
        other_from_lidar = _as_on_tf(read_extrinsics(path), other, catalogue)
    if word == "reference" or source == "radar":
        return Mount(path, lidar, other, other_from_lidar, False, notes)
    return Mount(path, other, lidar, inverse(other_from_lidar), word == "vehicle", notes)


def _as_on_tf(file: Extrinsics, frame_id: str, catalogue: Catalogue) -> Array:
    """Returns a file's camera_from_lidar as tf should hold it. If a stereo pair shares the frame,
    the file applies to the first camera unless it names another."""
    cameras = [s for s in catalogue.of_role(Role.COLOUR) if s.frame_id == frame_id and s.intrinsics]
    cameras.sort(key=lambda s: bool(s.intrinsics and s.intrinsics.baseline_m.any()))
    for camera in streams_named(cameras, file.camera_frame) or cameras:
        try:
            frames = BagFrames(catalogue, Matching(camera.topic, [camera.topic]))
            camera_model_of(stream := frames.streams[frames.reference])
        except CarlaSyncError:  # then nothing projects into it
            continue
        return mount_in_file(file, stream)
    return file.camera_from_lidar


def _frames_meant(
    stated: str, role: Role | None, catalogue: Catalogue, frames: Collection[str]
) -> set[str]:
    """Returns the frames that a name in a file could mean: the frame with that name, or else the
    frame of the sensor with that name, or else the frames of all sensors with this role."""
    streams = catalogue.streams.values()
    if stated and (role is None or stated in {*frames, *(s.frame_id for s in streams)}):
        return {stated}
    if role is None:
        return {frame for frame in frames if stem(frame) in BODY_NAMES}
    return {s.frame_id for s in streams_named(streams, stated) or catalogue.of_role(role)}


def stamp_offsets_ns(
    mounts: Sequence[Mount], catalogue: Catalogue, given_ns: Mapping[str, int]
) -> tuple[dict[str, int], list[Note]]:
    """Returns the files' time offsets that have not yet been applied, by topic, with notes."""
    sensors, files = catalogue.of_kind(*SENSOR_KINDS), []
    for mount in mounts:
        for file in read_time_offsets([mount.path]):
            # A stereo pair may share the frame, and then the file's own name for it says more.
            own = [sensor for sensor in sensors if sensor.frame_id == mount.moved]
            if not own:
                raise BadInputError(
                    f"No sensor has the frame {mount.moved}, so the time offset in {mount.path} "
                    "cannot be applied; name the sensor's own frame in the file."
                )
            name = file.sensor if named_in_file(own, file.sensor) else mount.moved
            files.append(file._replace(sensor=name, lidar=mount.fixed))
    found_ns, notes = offsets_in_bag(files, catalogue, sensors, given_ns)
    return {s.topic: found_ns[s.name] for s in sensors if found_ns.get(s.name)}, notes
