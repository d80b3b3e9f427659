"""Reads extrinsics files, which give the transform from a LiDAR to a camera's optical frame."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.formats.other_calibrators import (
    KIT_LINKS,
    KITTI_RIG,
    KittiRig,
    read_content,
)
from carla_sync.dataset.time_offsets import TimeOffset, named_in_file
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import LinkTree, StaticTransform
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, quaternion_xyzw, rigid
from carla_sync.messages.cdr import frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.rig.scalars import boolean

# A matrix copied with three decimals is still a rotation.
_ROUNDING = 5e-3
LIKE_TF = "like_tf"
# What `rewrite` had added to the sensor's stamps, against the LiDAR's, when it was calibrated.
REWRITTEN = "rewritten_offset_s"
# This maps the word in a file's keys to the sensor that it stands for.
ROLES = {"camera": Role.COLOUR, "imu": Role.IMU, "reference": Role.LIDAR, "vehicle": None}
# Stamps plus an offset must stay within 64 bits.
_MOST_OFFSET_S = 4e9


@dataclass(frozen=True, eq=False)
class Extrinsics:
    """Holds the content of an extrinsics file: the transform from a LiDAR to a camera."""

    camera_from_lidar: Array
    # Empty if unknown.
    camera_frame: str = ""
    lidar_frame: str = ""
    # Whether it leads to the frame that the images name, as a link on tf does. Otherwise it leads
    # to a raw image's lens, or to the camera that P counts its baseline from. Only for a stereo
    # camera do these differ.
    is_like_tf: bool = False
    # Set if the file serves all of KITTI's cameras, and `camera_from_lidar` leads to the first.
    kitti_rig: KittiRig | None = None
    # A file that gives links for tf sets this instead of `camera_from_lidar`. It maps each parent
    # and child frame to the child's pose in the parent.
    kit_links: Mapping[tuple[str, str], Array] | None = None


def publisher_arguments(parent_from_child: Array, parent: str, child: str) -> str:
    """Returns the shell arguments that make static_transform_publisher publish a transform."""
    numbers = (*parent_from_child[:3, 3], *quaternion_xyzw(parent_from_child))
    names = ("x", "y", "z", "qx", "qy", "qz", "qw")
    pose = " ".join(f"--{name} {value:.9f}" for name, value in zip(names, numbers, strict=True))
    return f"{pose} --frame-id {shlex.quote(parent)} --child-frame-id {shlex.quote(child)}"


def read_extrinsics(path: Path) -> Extrinsics:
    """Reads an extrinsics file, ours or another tool's. Ours needs only `camera_from_lidar`, which
    is 4 x 4 or 3 x 4, as rows or as one list."""
    content = read_content(path)
    if KIT_LINKS in content:
        return Extrinsics(np.eye(4), kit_links=content[KIT_LINKS])
    if "camera_from_lidar" not in content:
        raise BadInputError(
            f"{path} has no camera_from_lidar; give it as four rows of four numbers, from the "
            "LiDAR to the camera's optical frame. Files from KITTI, from Autoware "
            "and from direct_visual_lidar_calibration are read as they are."
        )
    try:
        is_like_tf = boolean(content.get(LIKE_TF) or False)
    except ValueError as error:
        raise BadInputError(f"In {path}, {LIKE_TF} is wrong: {error}.") from None
    frames = frame_in(content, "camera"), frame_in(content, "lidar")
    mount = transform_from_lidar(path, content, "camera")
    return Extrinsics(mount, *frames, is_like_tf, content.get(KITTI_RIG))


def read_start(path: Path | None) -> Extrinsics | None:
    """Reads the initial guess for a camera's calibration, if a file is given."""
    start = read_extrinsics(path) if path else None
    if start and start.kit_links:
        raise BadInputError(
            f"{path} describes a whole sensor kit; put it on the bag's tf with `carla-sync "
            "rewrite`, and calibrate the copy."
        )
    return start


def read_time_offsets(paths: Iterable[Path], chosen: Sequence[str] = ()) -> tuple[TimeOffset, ...]:
    """Reads the time offset from each extrinsics file that has one. `chosen` are the sensors that
    the user named."""
    found = []
    for path in paths:
        content = read_content(path)
        word = next((word for word in ROLES if f"{word}_from_lidar" in content), "vehicle")
        if content.get("time_offset_s") is None or (role := ROLES[word]) is None:
            continue
        try:
            offset_s = float(content["time_offset_s"]) + float(content.get(REWRITTEN) or 0)
        except (TypeError, ValueError, OverflowError):
            offset_s = np.nan
        if not abs(offset_s) < _MOST_OFFSET_S:
            raise BadInputError(f"In {path}, time_offset_s is not a number of seconds; correct it.")
        # Between two LiDARs, it is the one that is not the reference that moves.
        names = ("lidar", word) if word == "reference" else (word, "lidar")
        sensor, lidar = (frame_in(content, name) for name in names)
        found.append(TimeOffset(path, round(offset_s * 1e9), role, sensor, lidar, chosen))
    return tuple(found)


def frame_in(content: Mapping[str, Any], sensor: str) -> str:
    """Returns the frame that an extrinsics file names for a sensor, or "" if it names none."""
    return frame_name(str(content.get(f"{sensor}_frame") or ""))


def transform_from_lidar(
    path: Path, content: dict[str, Any], sensor: str, other: str = "lidar"
) -> Array:
    """Reads the transform `<sensor>_from_<other>` from a file's content. If the file also holds the
    inverse, the two must agree."""
    key, inverse_key = f"{sensor}_from_{other}", f"{other}_from_{sensor}"
    sensor_from_lidar = rigid_entry(path, content, key)
    if inverse_key in content:
        there_and_back = rigid_entry(path, content, inverse_key) @ sensor_from_lidar
        if abs(there_and_back - np.eye(4)).max() > _ROUNDING:
            raise BadInputError(
                f"In {path}, {inverse_key} is not the inverse of {key}; delete {inverse_key} if "
                f"you edited {key}."
            )
    return sensor_from_lidar


def rigid_entry(path: Path, content: dict[str, Any], key: str) -> Array:
    """Reads a matrix as a 4 x 4 rigid transform. Raises BadInputError if it is not one."""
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
            f"In {path}, {key} scales or mirrors points; give a rotation between right-handed "
            "frames."
        )
    return rigid(left @ right, matrix[:3, 3])


class GivenMounts:
    """Assigns each extrinsics file to the cameras that it is for."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        cameras: Mapping[str, Stream],
        lidar: Stream,
        tree: TransformBuffer,
        time_ns: int,
    ) -> None:
        """Prepares to take extrinsics files through `add`. `streams` are all the sensors of the bag
        or folder, and `cameras` and `lidar` are the ones in use."""
        self._streams, self._cameras, self._lidar = streams, list(cameras.values()), lidar
        self._tree, self._time_ns = tree, time_ns
        # By camera.
        self.files: dict[str, Extrinsics] = {}

    def add(self, extrinsics: Extrinsics) -> list[Note]:
        """Assigns a file to its cameras, and returns a note on each tf frame in the file that
        differs from the sensor's `frame_id`."""
        if extrinsics.kit_links:
            return [note for one in self._of_kit(extrinsics.kit_links) for note in self.add(one)]
        self._refuse_other_sensors(Kind.IMAGE, self._cameras, extrinsics.camera_frame)
        self._refuse_other_sensors(Kind.CLOUD, [self._lidar], extrinsics.lidar_frame)
        named = named_in_file(self._cameras, extrinsics.camera_frame)
        if not named and not extrinsics.kitti_rig and not self._share_a_mount(self._cameras):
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
            stated = extrinsics.camera_frame, extrinsics.lidar_frame
            notes += [
                Note(
                    "other-frame",
                    f"The extrinsics file is for the frame {theirs}, but the sensor's frame_id is "
                    f"{ours.frame_id}; the file is applied to that sensor anyway.",
                )
                for ours, theirs in zip((camera, self._lidar), stated, strict=True)
                if ours.frame_id and theirs and not named_in_file([ours], theirs)
            ]
        return notes

    def _of_kit(self, links: Mapping[tuple[str, str], Array]) -> list[Extrinsics]:
        """Returns each camera's extrinsics from an Autoware sensor kit. The kit places the sensors'
        housings, and tf has the links from those to the sensors' own frames."""
        placed, lidar, at_ns = {child for _, child in links}, self._lidar.frame_id, self._time_ns
        recorded = {
            (link.parent, link.child): link.at(np.array([at_ns]))[0]
            for link in self._tree.links.recorded
            if link.is_fixed and link.child not in placed
        }
        static = [
            StaticTransform(*names, tuple(pose[:3, 3]), tuple(quaternion_xyzw(pose)))
            for names, pose in {**links, **recorded}.items()
        ]
        tree, found = LinkTree(static, []), []
        for camera in self._cameras:
            if any(link.child in placed for link, _ in tree.routes(lidar).get(camera.frame_id, ())):
                (mount,) = tree.between(camera.frame_id, lidar, np.array([at_ns]))
                found.append(Extrinsics(mount, camera.name, is_like_tf=True))
        if not found:
            raise BadInputError(
                "None of the frames in the Autoware sensor kit's file, "
                f"{', '.join(sorted(placed))}, is on a chain of transforms from {lidar} to a "
                "camera; record /tf_static, which links them to the sensors' own frames."
            )
        return found

    def _refuse_other_sensors(self, kind: Kind, used: list[Stream], stated: str) -> None:
        """Raises BadInputError if an extrinsics file is for a sensor that was recorded but is not
        the one in use. A name that matches no recorded sensor is allowed, since it may be another
        name for the one in use."""
        meant = named_in_file((s for s in self._streams.values() if s.kind is kind), stated)
        if meant and not named_in_file(used, stated) and not self._share_a_mount([*meant, *used]):
            raise BadInputError(
                f"The extrinsics are for {meant[0].name}, not for "
                f"{' or '.join(stream.name for stream in used)}; give the file of the sensors in "
                "use, or correct the frame names in it."
            )

    def _share_a_mount(self, streams: Iterable[Stream]) -> bool:
        """Says whether the streams all have the same pose, as a colour and a label camera do."""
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
