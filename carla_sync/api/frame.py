"""Gives access to one synchronised frame's sensor data, calibration and ground truth, read on
demand."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from carla_sync.api.source import Source
from carla_sync.dataset.cameras.model import camera_model_of
from carla_sync.dataset.cameras.occlusion import hidden_from
from carla_sync.dataset.cameras.projection import (
    View,
    why_no_poses,
)
from carla_sync.dataset.catalogue import Role, find_stream
from carla_sync.dataset.class_labels import ClassLabels
from carla_sync.dataset.futures import Future, future_at
from carla_sync.dataset.ground_truth import Boxes, TrafficLights
from carla_sync.dataset.lidars.merged_sweeps import MergedSweeps, merge_sweeps
from carla_sync.dataset.lidars.sweeps import Sweep, time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrame, Capture
from carla_sync.dataset.split import (
    Side,
)
from carla_sync.errors import BadInputError, Option
from carla_sync.export.nuscenes.annotations import count_points
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.maps.vector_map import VectorMap
from carla_sync.messages.kinds import Kind

if TYPE_CHECKING:
    from carla_sync.api.dataset import Dataset


class Boxes2D(NamedTuple):
    """Holds the boxes of N objects in one image, each drawn around the visible pixels."""

    ids: Sequence[int]
    classes: Sequence[str]
    # N x 4: left, top, right and bottom edges, so `image[top:bottom, left:right]` is the object.
    xyxy: Array
    visibility: Array


class SensorBoxes(NamedTuple):
    """Holds the 3D boxes of N objects in a sensor's frame, at the time of its image or sweep."""

    ids: Sequence[int]
    classes: Sequence[str]
    # N x 4 x 4. A box has x along its length and z up, and its origin at its centre.
    sensor_from_box: Array
    # N x 3: length, width and height.
    size_m: Array
    # This is the velocity relative to the ground, expressed in the sensor's axes.
    velocity_m_s: Array
    is_parked: Array
    lidar_points: Array | None


class Frame:
    """Holds one set of sensor messages that were synchronised by timestamp. Name a stream by its
    name, topic or id. You can leave out `camera` if there is only one."""

    def __init__(self, dataset: "Dataset", path: Path, index: int) -> None:
        self._dataset, self._path, self._index = dataset, path, index
        self.name, self.run = self._frame.name, path.name
        # These are the recorded stamps of each stream. An optional stream may be absent.
        self.stamps_ns = {name: capture.stamp_ns for name, capture in self._frame.captures.items()}

    @property
    def split(self) -> Side | None:
        """Returns "train" or "val", or None for a frame in the gap between the two."""
        return self._dataset._side(self._path, self._index)

    def image(self, camera: str | None = None) -> Array:
        """Returns the image as H x W, or H x W x C with colour as BGR, in the recorded type. The
        array may be read-only."""
        return self._capture(Kind.IMAGE, self._camera(camera)).load()

    def class_ids(self, camera: str | None = None) -> Array:
        """Returns a semantic camera's H x W class ids, also where they were recorded as colours."""
        streams = self._source.frames.streams.values()
        semantic = [stream for stream in streams if stream.role is Role.LABELS]
        if camera is None and len(semantic) != 1:
            names = ", ".join(stream.name for stream in semantic) or "none"
            raise BadInputError(f"Pass the name of a semantic camera; the source has {names}.")
        name = find_stream(semantic, camera or semantic[0].name, Kind.IMAGE).name
        ids = ClassLabels(self._source.frames.sidecar).of_image(self.image(name))
        if ids.ndim != 2:
            raise BadInputError(
                f"The colours of {name} are not CARLA's palette; read the colours with "
                "`frame.image` instead."
            )
        return ids

    def cloud(self, stream: str | None = None) -> Array:
        """Returns a cloud as recorded, as a structured array. The default is the LiDAR's."""
        return self._capture(Kind.CLOUD, stream or self._source.lidar.name).load()

    def sample(self, stream: str) -> dict[str, float]:
        """Returns the fields of this frame's IMU, GNSS or odometry message."""
        values = self._capture(Kind.SAMPLE, stream).load()
        return dict(zip(values.dtype.names or (), values.item(), strict=True))

    @cached_property
    def sweep(self) -> Sweep:
        """Returns the LiDAR's valid points, de-skewed if the cloud has per-point times and the
        vehicle's poses are known."""
        source = self._source
        return source.sweeps.load(self._frame.captures[source.lidar.name])

    def merged_sweeps(self, count: int = 10) -> MergedSweeps:
        """Returns this sweep and those before it, up to `count` in all, in this sweep's
        coordinates."""
        if not isinstance(count, Integral) or count < 1:
            raise BadInputError(f"count takes a whole number of sweeps from 1 up; got {count!r}.")
        source = self._source
        frames, reader, lidar = source.frames, source.sweeps_with_poses, source.lidar.name
        if count > 1 and (not reader.tree.track or self.sweep.time_ns is None):
            cause = "they have no stamps" if reader.tree.track else why_no_poses(reader.tree)
            raise BadInputError(f"Cannot merge sweeps, as {cause}; use `frame.sweep` alone.")
        numbers = range(frames.messages(self._index)[lidar])[::-1][: count - 1]
        earlier = (reader.load(frames.capture(lidar, number)) for number in numbers)
        return merge_sweeps(self.sweep, earlier, reader, frames.ego_box)

    def camera_matrix(self, camera: str | None = None) -> Array:
        """Returns the 3 x 3 K of this image. It needs neither a LiDAR nor a transform."""
        stream = self._capture(Kind.IMAGE, self._camera(camera)).stream
        return camera_model_of(stream, self._source.options.rectified)[0].k.copy()

    def view(self, camera: str | None = None) -> View:
        """Returns the camera model and `camera_from_lidar`, which includes the vehicle's motion
        between the sweep and the exposure."""
        projector = self._source.projector
        name = self._capture(Kind.IMAGE, self._camera(camera)).stream.name
        if cause := projector.left_out.get(name):
            raise BadInputError(f"Cannot project into {name}: {cause}.")
        try:
            return projector.view(self._frame, name)
        except NoPose as error:
            raise BadInputError(
                f"The transform from the LiDAR to {name} is unknown in frame {self.name}: {error}."
            ) from None

    def project(self, camera: str | None = None, *, visible_only: bool = False) -> InView:
        """Projects the sweep into an image. Returns the pixels and depths of the points in view,
        and their indices in the flattened cloud. `visible_only` leaves out occluded points."""
        view, sweep = self.view(camera), self.sweep
        if visible_only:
            shown = ~hidden_from(view.camera_from_lidar, sweep.xyz)
            sweep = replace(sweep, xyz=sweep.xyz[shown], indices=sweep.indices[shown])
        return view.project(sweep)

    def pose(self, stream: str | None = None) -> Array | None:
        """Returns the 4 x 4 pose in the world of a sensor at its own time, or by default of the
        vehicle at the reference's time. Returns None if the recorded poses do not cover it."""
        tree = self._source.tree
        capture = self._capture(None, stream) if stream else self._reference
        frame_id, time_ns = capture.frame_id if stream else tree.ego, time_ns_of(capture)
        if time_ns is None or not tree.connects(frame_id, tree.ego):
            return None
        try:
            return tree.world_from(frame_id, time_ns)[0]
        except NoPose:
            return None

    @overload
    def boxes(self, stream: None = None) -> Boxes | None: ...

    @overload
    def boxes(self, stream: str) -> SensorBoxes | None: ...

    def boxes(self, stream: str | None = None) -> Boxes | SensorBoxes | None:
        """Returns a recording's ground truth in the world at the reference's time, or in a sensor's
        frame at that sensor's time."""
        capture = self._reference if stream is None else self._capture(None, stream)
        if (boxes := self._source.truth.boxes(time_ns_of(capture) or 0)) is None:
            return None
        counts = self._lidar_points_in(boxes)
        if stream is None:
            return replace(boxes, lidar_points=counts)
        if (sensor_from_world := self._sensor_from_world(capture)) is None:
            return None
        return SensorBoxes(
            boxes.ids,
            boxes.classes,
            sensor_from_world @ boxes.world_from_box,
            boxes.size_m,
            boxes.velocity_m_s @ sensor_from_world[:3, :3].T,
            boxes.is_parked,
            counts,
        )

    def boxes_2d(self, camera: str | None = None) -> Boxes2D | None:
        """Returns a colour camera's ground-truth 2D boxes, or None if there are none."""
        seen = self._source.truth.seen_in(self._capture(Kind.IMAGE, self._camera(camera)))
        if seen is None:
            return None
        boxes = seen.values()
        return Boxes2D(
            list(seen),
            [box.class_name for box in boxes],
            np.array([box.xyxy for box in boxes]).round().astype(int).reshape(-1, 4),
            np.array([box.visibility for box in boxes]),
        )

    def traffic_lights(self) -> TrafficLights | None:
        """Returns a recording's traffic lights in the world at the reference's time."""
        return self._source.truth.traffic_lights(time_ns_of(self._reference) or 0)

    def map(self) -> VectorMap | None:
        """Returns the whole recorded map in the world, or None if the source has none."""
        return self._source.road_map

    def map_around(self, range_m: float = 50.0) -> VectorMap | None:
        """Returns the map within `range_m` of the vehicle along x and y, in the vehicle's
        coordinates at the reference sensor's timestamp."""
        whole = self.map()
        if whole is None or (world_from_ego := self.pose()) is None:
            return None
        return whole.around(world_from_ego, range_m)

    def future(self, steps: int = 6, step_s: float = 0.5) -> Future | None:
        """Returns the future positions of the vehicle and the objects, at `steps` times that are
        `step_s` apart, and which way the vehicle turns. Returns None if this frame has no pose.
        Raises BadInputError if the reference sensor is fixed in the world."""
        source, time_ns = self._source, time_ns_of(self._reference)
        if source.tree.is_fixed:
            raise BadInputError(
                f"Future paths start at the vehicle, but the reference, {source.frames.reference}, "
                "is fixed in the world; make a sensor on the vehicle the reference.",
                Option("reference"),
            )
        if time_ns is None:
            return None
        return future_at(source.tree, source.truth, time_ns, steps, step_s)

    def controls(self) -> dict[str, float] | None:
        """Returns the recorded throttle, brake, steer, gear and speed at the reference's time."""
        return self._source.truth.controls(time_ns_of(self._reference) or 0)

    @property
    def _source(self) -> Source:
        """Returns the open bag or folder that this frame belongs to. It is not cached, because a
        dataset of many bags closes those that are not in use."""
        return self._dataset._source(self._path)

    @property
    def _frame(self) -> AlignedFrame:
        return self._source.frames[self._index]

    @property
    def _reference(self) -> Capture:
        return self._frame.captures[self._source.frames.reference]

    def _lidar_points_in(self, boxes: Boxes) -> Array | None:
        """Counts the de-skewed sweep's points in each box, as the nuScenes export does."""
        source = self._source
        if not source.has_lidar:
            return None
        capture = self._frame.captures[source.lidar.name]
        if (lidar_from_world := self._sensor_from_world(capture)) is None:
            return None
        at_sweep = boxes.at(time_ns_of(capture) or 0)
        return count_points(at_sweep, [(inverse(lidar_from_world), self.sweep.xyz)])

    def _sensor_from_world(self, capture: Capture) -> Array | None:
        """Returns the transform from the world to a sensor, consistent with `view` and `sweep`."""
        source, name, time_ns = self._source, capture.stream.name, time_ns_of(capture) or 0
        with suppress(NoPose):
            if capture.stream.is_camera and name in (mounts := source.camera_mounts).cameras:
                world_from_lidar = mounts.tree.world_from(mounts.lidar.frame_id, time_ns)[0]
                return mounts.mount(name, time_ns, capture) @ inverse(world_from_lidar)
            if source.lidar_goes_with_reference and name == source.lidar.name:
                return inverse(source.tree.world_from(source.tree.viewpoint, time_ns)[0])
        pose = self.pose(name)
        return None if pose is None else inverse(pose)

    def _camera(self, camera: str | None) -> str:
        cameras = self._source.cameras
        if camera is None and len(cameras) != 1:
            raise BadInputError(
                f"Pass the name of a camera; the source has {', '.join(cameras) or 'none'}."
            )
        return camera or cameras[0]

    def _capture(self, kind: Kind | None, stream: str) -> Capture:
        name = find_stream(self._source.frames.streams.values(), stream, kind).name
        if name not in self._frame.captures:
            raise BadInputError(f"Frame {self.name} has no {name}; test `name in frame.stamps_ns`.")
        return self._frame.captures[name]
