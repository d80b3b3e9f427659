"""The extrinsics file: where a camera's optical frame is, seen from a LiDAR."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.config import read_document
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, quaternion_xyzw, rigid
from carla_sync.messages.cdr import frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.rig.scalars import boolean

# A matrix copied with three decimals is still a rotation.
_ROUNDING = 5e-3
LIKE_TF = "like_tf"
# A smaller time offset is within what a calibration can tell.
_LEAST_OFFSET_NS = 5_000_000


@dataclass(frozen=True, eq=False)
class Extrinsics:
    camera_from_lidar: Array
    # Empty if unknown.
    camera_frame: str = ""
    lidar_frame: str = ""
    # Whether it leads to the frame that the images name, as a link on tf does. Otherwise it leads
    # to a raw image's lens, or to the camera that P counts its baseline from. Only for a stereo
    # camera do these differ.
    is_like_tf: bool = False
    # What the calibration would add to the camera's stamps.
    offset_ns: int = 0


def publisher_arguments(parent_from_child: Array, parent: str, child: str) -> str:
    """For tf2_ros's static_transform_publisher, as typed in a shell."""
    numbers = (*parent_from_child[:3, 3], *quaternion_xyzw(parent_from_child))
    names = ("x", "y", "z", "qx", "qy", "qz", "qw")
    pose = " ".join(f"--{name} {value:.9f}" for name, value in zip(names, numbers, strict=True))
    return f"{pose} --frame-id {shlex.quote(parent)} --child-frame-id {shlex.quote(child)}"


def read_extrinsics(path: Path) -> Extrinsics:
    """Only `camera_from_lidar` is required: 4 x 4 or 3 x 4, as rows or as one list."""
    content = read_document(path).content
    if not isinstance(content, dict) or "camera_from_lidar" not in content:
        raise BadInputError(
            f"{path} has no camera_from_lidar; give it as four rows of four numbers, from the "
            "LiDAR to the camera's optical frame."
        )
    camera, lidar = (frame_name(str(content.get(f"{k}_frame") or "")) for k in ("camera", "lidar"))
    mount = transform_from_lidar(path, content, "camera")
    return Extrinsics(
        mount, camera, lidar, is_like_tf(path, content), time_offset_ns(path, content)
    )


def time_offset_ns(path: Path, content: Mapping[str, Any]) -> int:
    try:
        return round(float(content.get("time_offset_s") or 0) * 1e9)
    except (TypeError, ValueError, OverflowError):
        raise BadInputError(f"In {path}, time_offset_s is not a number; correct it.") from None


def is_like_tf(path: Path, content: Mapping[str, Any]) -> bool:
    try:
        return boolean(content.get(LIKE_TF) or False)
    except ValueError as error:
        raise BadInputError(f"In {path}, {LIKE_TF} is wrong: {error}.") from None


def transform_from_lidar(path: Path, content: dict[str, Any], sensor: str) -> Array:
    """A file may also hold the inverse, which must then agree."""
    key, inverse_key = f"{sensor}_from_lidar", f"lidar_from_{sensor}"
    sensor_from_lidar = rigid_entry(path, content, key)
    if inverse_key in content:
        there_and_back = rigid_entry(path, content, inverse_key) @ sensor_from_lidar
        if abs(there_and_back - np.eye(4)).max() > _ROUNDING:
            raise BadInputError(
                f"In {path}, {inverse_key} is not the inverse of {key}; delete {inverse_key} if "
                "you edited the other."
            )
    return sensor_from_lidar


def rigid_entry(path: Path, content: dict[str, Any], key: str) -> Array:
    entry = content[key]
    try:
        matrix = np.array(entry["data"] if isinstance(entry, dict) else entry, float).reshape(-1, 4)
    except (KeyError, TypeError, ValueError):
        matrix = np.empty((0, 4))
    if len(matrix) not in (3, 4) or not np.isfinite(matrix).all():
        raise BadInputError(f"In {path}, {key} is not a matrix; give four rows of four numbers.")
    if len(matrix) == 4 and abs(matrix[3] - (0, 0, 0, 1)).max() > _ROUNDING:
        raise BadInputError(
            f"In {path}, the last row of {key} is not 0, 0, 0, 1; write the matrix row by row."
        )
    left, scales, right = np.linalg.svd(matrix[:3, :3])
    if abs(scales - 1).max() > _ROUNDING or np.linalg.det(left @ right) < 0:
        raise BadInputError(
            f"In {path}, {key} scales or mirrors; give a rotation between right-handed frames."
        )
    return rigid(left @ right, matrix[:3, 3])


class GivenMounts:
    """Extrinsics files, each applied to the cameras that it names."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        cameras: Mapping[str, Stream],
        lidar: Stream,
        tree: TransformBuffer,
        time_ns: int,
    ) -> None:
        """`streams` are all of the source's, and `cameras` and `lidar` those in use."""
        self._streams, self._cameras, self._lidar = streams, list(cameras.values()), lidar
        self._tree, self._time_ns = tree, time_ns
        # By camera.
        self.files: dict[str, Extrinsics] = {}

    def add(self, extrinsics: Extrinsics) -> list[Note]:
        """Returns notes on what in the file is not ours, or is not applied."""
        self._refuse_other_sensors(Kind.IMAGE, self._cameras, extrinsics.camera_frame)
        self._refuse_other_sensors(Kind.CLOUD, [self._lidar], extrinsics.lidar_frame)
        named = _named(self._cameras, extrinsics.camera_frame)
        if not named and not self._share_a_mount(self._cameras):
            raise BadInputError(
                "The extrinsics do not say which camera they are for; set camera_frame in the "
                f"file, or choose one of {', '.join(c.name for c in self._cameras)}.",
                Option("cameras"),
            )
        notes = []
        for camera in named or self._cameras:
            if camera.name in self.files:
                raise BadInputError(f"Two extrinsics files are for {camera.name}; give only one.")
            self.files[camera.name] = extrinsics
            frames = camera.frame_id, self._lidar.frame_id
            stated = extrinsics.camera_frame, extrinsics.lidar_frame
            notes += [
                Note(
                    "other-frame",
                    f"The extrinsics name the frame {theirs}, and are applied to {ours}.",
                )
                for ours, theirs in zip(frames, stated, strict=True)
                if ours and theirs not in (ours, camera.name, "")
            ]
            # Whether these stamps were corrected since the calibration, only the user knows.
            if abs(extrinsics.offset_ns) >= _LEAST_OFFSET_NS and not camera.offset_ns:
                sentence = (
                    f"The extrinsics of {camera.name} also have a time offset, which is applied "
                    "only on request, when a bag is matched."
                )
                option = Option("offsets_ns", {str(camera): extrinsics.offset_ns})
                notes.append(Note("offset-not-applied", sentence, (option,)))
        return notes

    def _refuse_other_sensors(self, kind: Kind, used: list[Stream], stated: str) -> None:
        """A name that the source lacks may be another word for ours. One that it has is not."""
        meant = _named((s for s in self._streams.values() if s.kind is kind), stated)
        if meant and not _named(used, stated) and not self._share_a_mount([*meant, *used]):
            raise BadInputError(
                f"The extrinsics are for {meant[0].name}, not for "
                f"{' or '.join(stream.name for stream in used)}; give the file of the sensors in "
                "use, or correct the frame names in it."
            )

    def _share_a_mount(self, streams: Iterable[Stream]) -> bool:
        """As a colour camera and its label camera do."""
        first, *others = (stream.frame_id for stream in streams)
        try:
            return all(
                first
                and self._tree.connects(first, other)
                and np.allclose(self._tree.mount(first, other, self._time_ns), np.eye(4))
                for other in others
            )
        except NoPose:
            return False


def _named(streams: Iterable[Stream], name: str) -> list[Stream]:
    """An extrinsics file's names have lost their leading slash."""
    return [s for s in streams if name and name in (s.name, s.frame_id, s.topic.removeprefix("/"))]
