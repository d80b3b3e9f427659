"""An extrinsics file of any kind, as the place of one of a bag's frames in another."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from carla_sync.dataset.cameras.model import mount_in_file
from carla_sync.dataset.catalogue import Catalogue, Role, streams_named
from carla_sync.dataset.formats.extrinsics import (
    Extrinsics,
    is_like_tf,
    time_offset_ns,
    transform_from_lidar,
)
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.files.config import read_document
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.messages.cdr import frame_name

# By the word in a file's keys, the sensor that it stands for.
_ROLES = {"camera": Role.COLOUR, "imu": Role.IMU, "reference": Role.LIDAR, "vehicle": None}


class Mount(NamedTuple):
    path: Path
    moved: str
    fixed: str
    fixed_from_moved: Array
    is_vehicle: bool
    # To add to the stamps of the sensor that moves.
    offset_ns: int
    notes: list[Note]


def read_mount(path: Path, catalogue: Catalogue, frames: Collection[str]) -> Mount:
    """`frames` are those on tf."""
    content = read_document(path).content
    keys = content if isinstance(content, dict) else {}
    words = [word for word in _ROLES if f"{word}_from_lidar" in keys]
    if len(words) != 1:
        raise BadInputError(
            f"{path} needs exactly one of {', '.join(f'{word}_from_lidar' for word in _ROLES)}; "
            "give it as four rows of four numbers."
        )
    (word,), notes = words, []
    other_from_lidar = transform_from_lidar(path, keys, word)

    def frame(key: str, role: Role | None) -> str:
        stated = frame_name(str(keys.get(f"{key}_frame") or ""))
        found = _frames_meant(stated, role, catalogue, frames)
        if len(found) != 1 or "" in found:
            raise BadInputError(
                f"Which {key} {path} is for is not clear; set its {key}_frame to one of "
                f"{', '.join(sorted(found - {''})) or 'the frames in the headers'}."
            )
        if stated and stated not in found and not streams_named(catalogue.streams.values(), stated):
            sentence = f"{path} names the frame {stated}, and is applied to {min(found)}."
            notes.append(Note("other-frame", sentence))
        return found.pop()

    other, lidar = frame(word, _ROLES[word]), frame("lidar", Role.LIDAR)
    if other == lidar:
        raise BadInputError(
            f"Both sensors of {path} have the frame {lidar}, so no transform can lie between "
            "them; give each driver a frame of its own."
        )
    offset_ns = time_offset_ns(path, keys)
    if word == "camera":
        file = Extrinsics(other_from_lidar, is_like_tf=is_like_tf(path, keys))
        other_from_lidar = _as_on_tf(file, other, str(keys.get("camera_frame") or ""), catalogue)
    if word == "reference":
        return Mount(path, lidar, other, other_from_lidar, False, offset_ns, notes)
    return Mount(path, other, lidar, inverse(other_from_lidar), word == "vehicle", offset_ns, notes)


def _as_on_tf(file: Extrinsics, frame_id: str, stated: str, catalogue: Catalogue) -> Array:
    """Where a stereo pair shares the frame, the file is the first camera's unless it says."""
    cameras = [s for s in catalogue.of_role(Role.COLOUR) if s.frame_id == frame_id and s.intrinsics]
    cameras.sort(key=lambda s: bool(s.intrinsics and s.intrinsics.baseline_m.any()))
    for camera in streams_named(cameras, stated) or cameras:
        with suppress(CarlaSyncError):  # then nothing projects into it
            frames = BagFrames(catalogue, Matching(camera.topic, [camera.topic]))
            return mount_in_file(file, frames.streams[frames.reference])
    return file.camera_from_lidar


def _frames_meant(
    stated: str, role: Role | None, catalogue: Catalogue, frames: Collection[str]
) -> set[str]:
    """A frame of that name, or else a sensor's of that name, or else those of all that fit."""
    streams = catalogue.streams.values()
    if stated and (role is None or stated in {*frames, *(s.frame_id for s in streams)}):
        return {stated}
    if role is None:
        return {frame for frame in frames if stem(frame) in BODY_NAMES}
    return {s.frame_id for s in streams_named(streams, stated) or catalogue.of_role(role)}
