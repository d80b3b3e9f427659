"""The ground-truth boxes of a recording, at any sensor's time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.frames import AlignedFrames, Capture
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.transforms import Array
from carla_sync.messages.boxes import Box2D, decode_boxes_2d, decode_boxes_3d
from carla_sync.messages.cdr import DecodeError, Payload

# Slower than this, an object counts as standing.
MOVING_M_S = 0.2
_NEAR_NS = 50_000_000

Box = TypeVar("Box")


@dataclass(frozen=True, eq=False)
class Boxes:
    """N objects at one time, in the map."""

    time_ns: int
    ids: Sequence[int]
    classes: Sequence[str]
    # N x 4 x 4. A box has x along its length and z up, and its origin at its centre.
    world_from_box: Array
    # N x 3: length, width and height.
    size_m: Array
    velocity_m_s: Array

    @property
    def is_moving(self) -> Array:
        return np.linalg.norm(self.velocity_m_s, axis=1) > MOVING_M_S

    def at(self, time_ns: int) -> "Boxes":
        """Moved by their velocity, for the few milliseconds between two sensors."""
        moved = self.world_from_box.copy()
        moved[:, :3, 3] += self.velocity_m_s * ((time_ns - self.time_ns) / 1e9)
        return replace(self, time_ns=time_ns, world_from_box=moved)


class GroundTruth:
    """The 3D boxes that a bag gives in the frame of the vehicle's poses; a detector's, in a
    sensor's frame, are not truth. Methods give None where nothing was recorded near that time."""

    def __init__(self, frames: AlignedFrames) -> None:
        self._catalogue = frames.catalogue if isinstance(frames, BagFrames) else None
        self._objects: Stream | None = None
        self.notes: list[Note] = []
        if not self._catalogue or not (found := self._catalogue.of_role(Role.BOXES_3D)):
            return
        sensor = frames.streams[frames.reference].frame_id
        motion = TransformBuffer(frames.static_transforms, frames.poses, sensor).track
        in_world = [stream for stream in found if motion and stream.frame_id == motion.parent]
        if len(in_world) == 1:
            self._objects = in_world[0]
        for stream in found:
            if stream is not self._objects:
                cause = (
                    "others are there too" if stream in in_world else "they are not in the world"
                )
                sentence = f"The boxes of {stream} are not taken as ground truth, as {cause}."
                self.notes.append(Note("boxes-left-out", sentence))

    @property
    def exists(self) -> bool:
        return self._objects is not None

    def boxes(self, time_ns: int) -> Boxes | None:
        found = self._nearest(self._objects, time_ns, decode_boxes_3d)
        if found is None:
            return None
        stamp_ns, boxes = found
        poses = np.tile(np.eye(4), (len(boxes), 1, 1))
        if boxes:
            poses[:, :3, :3] = Rotation.from_quat([box.centre[1] for box in boxes]).as_matrix()
            poses[:, :3, 3] = [box.centre[0] for box in boxes]
        return Boxes(
            stamp_ns,
            [box.id for box in boxes],
            [box.class_name for box in boxes],
            poses,
            np.array([box.size_m for box in boxes]).reshape(-1, 3),
            np.array([box.velocity_m_s for box in boxes]).reshape(-1, 3),
        ).at(time_ns)

    def seen_in(self, image: Capture) -> dict[int, Box2D] | None:
        """By id, the objects of which the image shows at least a pixel."""
        flat = self._catalogue.of_role(Role.BOXES_2D) if self._catalogue else []
        own = [stream for stream in flat if stream.frame_id == image.frame_id]
        found = self._nearest(
            own[0] if len(own) == 1 else None, image.stamp_ns or 0, decode_boxes_2d
        )
        return None if found is None else {box.id: box for box in found[1]}

    def _nearest(
        self, stream: Stream | None, time_ns: int, decode: Callable[[Payload], list[Box]]
    ) -> tuple[int, list[Box]] | None:
        if not (self._catalogue and stream):
            return None
        bag, topic = self._catalogue.bag, stream.topic
        stamps_ns = bag.topics[topic].timing.stamps_ns
        after = int(np.searchsorted(stamps_ns, time_ns))
        around = (max(after - 1, 0), min(after, len(stamps_ns) - 1))
        number = min(around, key=lambda n: abs(stamps_ns[n] - time_ns))
        if abs(stamps_ns[number] - time_ns) > _NEAR_NS:
            return None
        try:
            return int(stamps_ns[number]), decode(bag.read(topic, number))
        except DecodeError as error:
            raise BadInputError(f"Cannot decode message {number} of {topic}: {error}.") from None
