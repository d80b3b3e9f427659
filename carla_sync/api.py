"""Aligned frames of a bag or an unpacked folder, as arrays.

with open_dataset("drive") as dataset:
    for frame in dataset:
        pixels, depth_m, indices = frame.project("rgb_front")
"""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from carla_sync.dataset.catalogue import Stream, find_stream
from carla_sync.dataset.extrinsics import read_extrinsics
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture
from carla_sync.dataset.ground_truth import Boxes, GroundTruth
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.projection import ProjectionOptions, Projector, View, lidar_of
from carla_sync.dataset.source import open_frames
from carla_sync.dataset.sweeps import Deskewing, Sweep, load_sweep, time_ns_of
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.camera_model import CameraModel as Lens
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind

__all__ = [
    "BadInputError",
    "Boxes",
    "CarlaSyncError",
    "Dataset",
    "Deskewing",
    "Frame",
    "InView",
    "Lens",
    "Matching",
    "Sweep",
    "View",
    "open_dataset",
]

PathLike = str | os.PathLike[str]


def open_dataset(
    source: PathLike,
    *,
    matching: Matching | None = None,
    extrinsics: PathLike | Sequence[PathLike] = (),
    deskewing: Deskewing | None = None,
    rectified: bool | None = None,
) -> "Dataset":
    """The options are those of `carla-sync overlay`. `matching` applies to a bag."""
    files = [extrinsics] if isinstance(extrinsics, str | os.PathLike) else extrinsics
    given = [read_extrinsics(Path(file)) for file in files]
    options = ProjectionOptions((), given, rectified, deskewing or Deskewing())
    return Dataset(open_frames(Path(source), matching), options)


class Dataset:
    """A sequence of frames. It keeps no sensor data, and serves one thread at a time."""

    def __init__(self, frames: AlignedFrames, options: ProjectionOptions) -> None:
        self._frames, self._options = frames, options
        self.streams: Mapping[str, Stream] = frames.streams
        self.reference = frames.reference
        self.cameras = [name for name, s in self.streams.items() if s.kind is Kind.IMAGE]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> "Frame":
        return Frame(self, self._frames[operator.index(index)])

    def __iter__(self) -> Iterator["Frame"]:
        return (Frame(self, frame) for frame in self._frames)

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._frames.close()

    @cached_property
    def _projector(self) -> Projector:
        """Made on first use, so that a source with no calibration still gives its arrays."""
        return Projector(self._frames, self._options)

    @cached_property
    def _truth(self) -> GroundTruth:
        return GroundTruth(self._frames)

    @cached_property
    def _lidar(self) -> Stream:
        return lidar_of(self._frames)

    @cached_property
    def _tree(self) -> TransformBuffer:
        try:
            sensor = self._lidar
        except BadInputError:  # cameras alone have poses too
            sensor = self.streams[self.reference]
        return TransformBuffer(self._frames.static_transforms, self._frames.poses, sensor.frame_id)


class Frame:
    """Streams go by name, topic or id. `camera` may be left out where there is only one."""

    def __init__(self, dataset: Dataset, frame: AlignedFrame) -> None:
        self._dataset, self._frame = dataset, frame
        self.name = frame.name
        # As recorded, by stream. An optional stream may be absent.
        self.stamps_ns = {name: capture.stamp_ns for name, capture in frame.captures.items()}

    def image(self, camera: str | None = None) -> Array:
        """H x W, or H x W x C with colour as BGR, in the recorded type. Perhaps read-only."""
        return self._capture(Kind.IMAGE, self._camera(camera)).load()

    def cloud(self, stream: str | None = None) -> Array:
        """A structured array of every field, as recorded. By default the LiDAR's."""
        return self._capture(Kind.CLOUD, stream or self._dataset._lidar.name).load()

    def sample(self, stream: str) -> dict[str, float]:
        """The matched IMU, GNSS or odometry message."""
        values = self._capture(Kind.SAMPLE, stream).load()
        return dict(zip(values.dtype.names or (), values.item(), strict=True))

    @cached_property
    def sweep(self) -> Sweep:
        """The LiDAR's valid points, de-skewed where it has point times and poses."""
        dataset = self._dataset
        capture = self._frame.captures[dataset._lidar.name]
        return load_sweep(capture, dataset._tree, dataset._options.deskewing)

    def view(self, camera: str | None = None) -> View:
        """The lens, and `camera_from_lidar` with the motion between sweep and exposure."""
        projector = self._dataset._projector
        name = self._capture(Kind.IMAGE, self._camera(camera)).stream.name
        if cause := projector.left_out.get(name):
            raise BadInputError(f"Cannot project into {name}: {cause}.")
        try:
            return projector.view(self._frame, name)
        except NoPose as error:
            raise BadInputError(f"{name} has no mount in frame {self.name}: {error}.") from None

    def project(self, camera: str | None = None) -> InView:
        """Pixels and depths of the points in view, and their indices in the flattened cloud."""
        return self.view(camera).project(self.sweep)

    def pose(self, stream: str | None = None) -> Array | None:
        """World from a stream's frame, or by default from the vehicle, at that stream's time or
        the reference's. None where the poses do not tell."""
        tree, captures = self._dataset._tree, self._frame.captures
        capture = self._capture(None, stream) if stream else captures[self._dataset.reference]
        frame_id, time_ns = capture.frame_id if stream else tree.ego, time_ns_of(capture)
        if time_ns is None or not tree.connects(frame_id, tree.ego):
            return None
        try:
            return tree.world_from(frame_id, time_ns)[0]
        except NoPose:
            return None

    def boxes(self) -> Boxes | None:
        """A recording's ground truth in the world, at the reference's time."""
        time_ns = time_ns_of(self._frame.captures[self._dataset.reference]) or 0
        return self._dataset._truth.boxes(time_ns)

    def _camera(self, camera: str | None) -> str:
        cameras = self._dataset.cameras
        if camera is None and len(cameras) != 1:
            raise BadInputError(f"Name a camera; the source has {', '.join(cameras) or 'none'}.")
        return camera or cameras[0]

    def _capture(self, kind: Kind | None, stream: str) -> Capture:
        name = find_stream(self._dataset.streams.values(), stream, kind).name
        if name not in self._frame.captures:
            raise BadInputError(f"Frame {self.name} has no {name}; test `name in frame.stamps_ns`.")
        return self._frame.captures[name]
