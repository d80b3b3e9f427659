"""Looks up a recording's boxes, traffic lights and controls at any time, as arrays."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture
from carla_sync.dataset.sources.ground_truth import BagGroundTruth, Controls, FolderGroundTruth
from carla_sync.geometry.transforms import Array, from_quaternion
from carla_sync.messages.boxes import Box2D, Box3D, LightHead
from carla_sync.messages.kinds import Kind
from carla_sync.rig.labels import FIRST_PARKED_ID

# Slower than this, an object counts as standing.
MOVING_M_S = 0.2


@dataclass(frozen=True, eq=False)
class Boxes:
    """Holds the 3D boxes of N objects at one time, in the map frame."""

    time_ns: int
    ids: Sequence[int]
    classes: Sequence[str]
    # N x 4 x 4. A box has x along its length and z up, and its origin at its centre.
    world_from_box: Array
    # N x 3: length, width and height.
    size_m: Array
    velocity_m_s: Array
    is_parked: Array
    # How many points of a frame's sweep each holds, where they have been counted.
    lidar_points: Array | None = None

    @property
    def is_moving(self) -> Array:
        return np.linalg.norm(self.velocity_m_s, axis=1) > MOVING_M_S

    def at(self, time_ns: int) -> "Boxes":
        """Moves the boxes by their velocity to a nearby time, such as another sensor's stamp."""
        moved = self.world_from_box.copy()
        moved[:, :3, 3] += self.velocity_m_s * ((time_ns - self.time_ns) / 1e9)
        return replace(self, time_ns=time_ns, world_from_box=moved)


class TrafficLights(NamedTuple):
    """Holds N traffic light heads at one time, in the map frame."""

    # This is the id of the light that each head belongs to. Its heads all show the same state.
    ids: Sequence[int]
    # Each is red, yellow, green or off.
    states: Sequence[str]
    # N x 4 x 4 and N x 3. A box has its origin at its centre.
    world_from_box: Array
    size_m: Array
    # N booleans: whether the head's light is the next in the ego's lane.
    governs_ego: Array
    # This is the distance along the lane from the ego's origin to that light's stop line. It is
    # None if no light governs the ego.
    stop_line_m: float | None


class GroundTruth:
    """Looks up a source's ground truth by time. Each method returns None if nothing was recorded
    near that time."""

    def __init__(self, frames: AlignedFrames) -> None:
        assert isinstance(frames, BagFrames | FolderFrames)
        self._source = (
            BagGroundTruth(frames) if isinstance(frames, BagFrames) else FolderGroundTruth(frames)
        )
        self.notes = self._source.notes

    @property
    def exists(self) -> bool:
        """Says whether the source has 3D boxes."""
        return self._source.has_boxes

    def has_boxes_in(self, camera: Stream) -> bool:
        """Says whether 2D boxes were recorded for this camera."""
        return self._source.has_boxes_in(camera)

    def boxes(self, time_ns: int) -> Boxes | None:
        found = self._source.objects(time_ns)
        if found is None:
            return None
        stamp_ns, boxes = found
        return Boxes(
            stamp_ns,
            [box.id for box in boxes],
            [box.class_name for box in boxes],
            *_poses_and_sizes(boxes),
            np.array([box.velocity_m_s for box in boxes]).reshape(-1, 3),
            np.array([box.is_parked or box.id >= FIRST_PARKED_ID for box in boxes], bool),
        ).at(time_ns)

    def traffic_lights(self, time_ns: int) -> TrafficLights | None:
        if (heads := self._source.light_heads(time_ns)) is None:
            return None
        return TrafficLights(
            [head.light_id for head in heads],
            [head.state for head in heads],
            *_poses_and_sizes(heads),
            np.array([head.stop_line_m is not None for head in heads], bool),
            next((head.stop_line_m for head in heads if head.stop_line_m is not None), None),
        )

    def seen_in(self, image: Capture) -> dict[int, Box2D] | None:
        """Returns the 2D box of each object that has at least one pixel in the image, by id."""
        boxes = self._source.seen_in(image)
        return None if boxes is None else {box.id: box for box in boxes}

    def controls(self, time_ns: int) -> Controls | None:
        return self._source.controls(time_ns)

    def frame_json(self, frame: AlignedFrame) -> bytes | None:
        """Returns the JSON file that `unpack` writes for a frame, or None if it has no ground
        truth."""
        source, captures = self._source, list(frame.captures.values())
        time_ns = time_ns_of(captures[0]) or 0
        stamp_ns, boxes = source.objects(time_ns) or (time_ns, None)
        seen = {c.stream.name: source.seen_in(c) for c in captures if c.stream.kind is Kind.IMAGE}
        controls = source.controls(time_ns)
        if boxes is None and controls is None:
            return None
        content = {
            "stamp_ns": stamp_ns,
            "boxes": _named(boxes),
            "traffic_lights": _named(source.light_heads(time_ns)),
            "boxes_2d": {
                camera: [box._asdict() for box in found]
                for camera, found in seen.items()
                if found is not None
            },
            "controls": controls,
        }
        return json.dumps(content).encode()


def _poses_and_sizes(boxes: Sequence[Box3D | LightHead]) -> tuple[Array, Array]:
    poses = np.empty((0, 4, 4))
    if boxes:
        poses = from_quaternion([b.centre.xyzw for b in boxes], [b.centre.xyz for b in boxes])
    return poses, np.array([box.size_m for box in boxes]).reshape(-1, 3)


def _named(boxes: Sequence[Box3D | LightHead] | None) -> list[dict[str, object]] | None:
    if boxes is None:
        return None
    return [box._asdict() | {"centre": box.centre._asdict()} for box in boxes]
