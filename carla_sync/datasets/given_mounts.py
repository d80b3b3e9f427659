"""Which cameras each extrinsics file is for."""

from collections.abc import Iterable, Mapping

import numpy as np

from carla_sync.datasets.extrinsics import Extrinsics
from carla_sync.datasets.frame_tree import FrameTree
from carla_sync.datasets.frames import Stream
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages.decoding.types import Kind


class GivenMounts:
    def __init__(
        self,
        streams: Mapping[str, Stream],
        cameras: Mapping[str, Stream],
        lidar: Stream,
        tree: FrameTree,
        time_ns: int,
    ) -> None:
        """`streams` are all of the source's, and `cameras` and `lidar` those in use."""
        self._streams, self._cameras, self._lidar = streams, list(cameras.values()), lidar
        self._tree, self._time_ns = tree, time_ns
        # By camera.
        self.optical_from_lidar: dict[str, Array] = {}

    def add(self, extrinsics: Extrinsics) -> list[str]:
        """Returns a note for each frame name in the file that is not ours."""
        self._refuse_other_sensors(Kind.IMAGE, self._cameras, extrinsics.camera_frame)
        self._refuse_other_sensors(Kind.CLOUD, [self._lidar], extrinsics.lidar_frame)
        named = _named(self._cameras, extrinsics.camera_frame)
        if not named and not self._share_a_mount(self._cameras):
            raise BadInputError(
                "The extrinsics do not say which camera they are for; set camera_frame in the "
                f"file, or give --camera with one of {', '.join(c.name for c in self._cameras)}."
            )
        notes = []
        for camera in named or self._cameras:
            if camera.name in self.optical_from_lidar:
                raise BadInputError(f"Two extrinsics files are for {camera.name}; give only one.")
            self.optical_from_lidar[camera.name] = extrinsics.camera_from_lidar
            frames = camera.frame_id, self._lidar.frame_id
            stated = extrinsics.camera_frame, extrinsics.lidar_frame
            notes += [
                f"The extrinsics name the frame {theirs}, and are applied to {ours}."
                for ours, theirs in zip(frames, stated, strict=True)
                if ours and theirs not in (ours, camera.name, "")
            ]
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
