"""Presents a cloud and an image that have just arrived as a source with one frame.

The monitor and the viewer project through this, so they treat a camera as `overlay` does.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.rectification import looks_rectified
from carla_sync.dataset.catalogue import Role, Stream, stream_of_type
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture
from carla_sync.dataset.transforms.bag_transforms import is_valid, transforms_in
from carla_sync.dataset.transforms.buffer import FrameChoice
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import MAX_GAP_NS
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import DecodeError, Payload, frame_name
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image

# Poses are kept for as long as tf2 keeps them.
_HISTORY_NS = 10_000_000_000


class LiveRig:
    """Keeps what has been published about the sensors: their transforms and their camera_info.
    Every message is given as its CDR bytes."""

    def __init__(self, world_frame: str | None = None) -> None:
        self._choice = FrameChoice(world=world_frame)
        # Both go by child frame, since a newer link replaces the older one, as in tf2.
        self._static: dict[str, StaticTransform] = {}
        self._moving: dict[str, tuple[str, deque[int], deque[tuple[float, ...]]]] = {}
        # Both go by image topic. A camera is as it was described with its last image.
        self._infos: dict[str, bytes] = {}
        self._cameras: dict[str, Stream] = {}

    def add_transforms(self, data: bytes, *, is_static: bool) -> None:
        payload = Payload(cdr.TF, "cdr", data)
        with suppress(DecodeError):
            for sent in transforms_in(payload, 0):
                if not is_valid(sent, payload):
                    continue
                if is_static:
                    xyz, xyzw = sent.xyz_xyzw[:3], sent.xyz_xyzw[3:]
                    self._static[sent.child] = StaticTransform(sent.parent, sent.child, xyz, xyzw)
                else:
                    self._add_pose(sent.parent, sent.child, sent.stamp_ns, sent.xyz_xyzw)

    def add_camera_info(self, image_topic: str, data: bytes) -> None:
        self._infos[image_topic] = data

    def frames(
        self, lidar: Stream, cloud_data: bytes, camera: Stream, image_data: bytes
    ) -> AlignedFrames:
        """Returns a source whose only frame holds this cloud and this image. Raises DecodeError for
        a bad message, and BadInputError if there is no calibrated camera_info."""
        cloud = decode_cloud(Payload(lidar.type, "cdr", cloud_data))
        image = decode_image(Payload(camera.type, "cdr", image_data))
        pixels = image.pixels()
        lidar = replace(lidar, frame_id=cloud.frame_id)
        camera = self._describe(camera, image.frame_id, pixels)
        tracks = [
            PoseTrack(parent, child, topics.TF, np.array(stamps_ns), np.array(poses))
            for child, (parent, stamps_ns, poses) in self._moving.items()
        ]
        return _OneFrame(
            Capture(lidar, cdr.peek_stamp_ns(cloud_data), None, lambda: cloud.points),
            Capture(camera, cdr.peek_stamp_ns(image_data), None, lambda: pixels),
            [lidar, *self._known_cameras()],
            list(self._static.values()),
            tracks,
            self._choice,
        )

    def _add_pose(self, parent: str, child: str, stamp_ns: int, pose: tuple[float, ...]) -> None:
        known = self._moving.get(child)
        # A clock that goes back, as when a bag loops, begins a new drive.
        if not known or known[0] != parent or stamp_ns < known[1][-1] - MAX_GAP_NS:
            known = self._moving[child] = parent, deque(), deque()
        _, stamps_ns, poses = known
        stamps_ns.append(stamp_ns)
        poses.append(pose)
        while stamps_ns[0] < stamp_ns - _HISTORY_NS:
            stamps_ns.popleft()
            poses.popleft()

    def _describe(self, camera: Stream, frame_id: str, pixels: Array) -> Stream:
        info_topic = topics.camera_info_beside(camera.topic)
        if camera.topic not in self._infos:
            raise BadInputError(f"Nothing has arrived on {info_topic}; publish it.")
        info = self._info(camera.topic, (pixels.shape[1], pixels.shape[0]))
        if not info.intrinsics:
            raise BadInputError(f"{info_topic} holds only zeros; calibrate the camera.")
        last = self._cameras.get(camera.topic)
        # As in a bag, the first image decides. A new calibration is judged anew.
        if last and last.intrinsics and last.intrinsics.numbers == info.intrinsics.numbers:
            verdict = last.looks_rectified
        else:
            is_photo = camera.role is Role.COLOUR
            verdict = looks_rectified(info.intrinsics, pixels) if is_photo else None
        self._cameras[camera.topic] = replace(
            camera,
            frame_id=frame_id or info.frame_id,
            intrinsics=info.intrinsics,
            looks_rectified=verdict,
        )
        return self._cameras[camera.topic]

    def _info(self, image_topic: str, size: tuple[int, int] | None = None) -> Stream:
        """Describes a camera from its camera_info alone."""
        info = Payload(cdr.CAMERA_INFO, "cdr", self._infos[image_topic]).message()
        return replace(
            stream_of_type(image_topic, cdr.IMAGE),
            frame_id=frame_name(info.header.frame_id),
            intrinsics=Intrinsics.of_message(info, size),
        )

    def _known_cameras(self) -> list[Stream]:
        """Lists every camera seen so far. They are needed because the other camera of a stereo pair
        shows which frame the baseline is measured from."""
        cameras = list(self._cameras.values())
        for topic in self._infos.keys() - self._cameras.keys():
            with suppress(DecodeError):
                cameras.append(self._info(topic))
        return cameras


class _OneFrame(AlignedFrames):
    def __init__(
        self,
        cloud: Capture,
        image: Capture,
        sensors: Sequence[Stream],
        static: Sequence[StaticTransform],
        tracks: Sequence[PoseTrack],
        choice: FrameChoice,
    ) -> None:
        super().__init__(choice)
        self._all_sensors, self._static, self._tracks = sensors, static, tracks
        image = replace(image, stream=self._with_baseline(image.stream, image.stamp_ns or 0))
        self._frame = AlignedFrame("the newest frame", {c.stream.name: c for c in (cloud, image)})
        self.reference = cloud.stream.name
        self.streams = {name: capture.stream for name, capture in self._frame.captures.items()}
        self.chosen = {Role.LIDAR: cloud.stream, Role.COLOUR: image.stream}
        self.notes, self.warnings = [], []

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> AlignedFrame:
        return [self._frame][index]

    @property
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self._static

    def _read_poses(self) -> Sequence[PoseTrack]:
        return self._tracks

    @property
    def _sensors(self) -> Sequence[Stream]:
        return self._all_sensors

    def captures(self, stream: str) -> Sequence[Capture]:
        """Returns no messages, as a live source keeps no earlier ones. Checks that compare messages
        are thus skipped."""
        return ()
