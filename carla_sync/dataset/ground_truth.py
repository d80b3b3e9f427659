"""The ground-truth boxes of a bag, at any sensor's time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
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
_PROBES = 100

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
    """The numbered 3D boxes that a bag gives in the same world as the vehicle's poses, and the 2D
    boxes in a camera's frame. Methods give None where nothing was recorded near that time."""

    def __init__(self, frames: AlignedFrames) -> None:
        self.notes: list[Note] = []
        self._objects: Stream | None = None
        self._seen: list[Stream] = []
        if not isinstance(frames, BagFrames):
            return
        self._bag, found = frames.bag, frames.catalogue.of_role(Role.BOXES_3D)
        if not found:
            return
        sensor = frames.streams[frames.reference].frame_id
        motion = TransformBuffer(frames.static_transforms, frames.poses, sensor).track
        usable = [s for s in found if motion and s.frame_id == motion.parent and self._decodes(s)]
        if len(usable) == 1:
            self._objects = usable[0]
            self._seen = list(filter(self._decodes, frames.catalogue.of_role(Role.BOXES_2D)))
        if others := ", ".join(s.topic for s in found if s is not self._objects):
            sentence = (
                f"The boxes of {others} are left out: ground truth is one topic of numbered boxes, "
                "in the same world frame as the vehicle's poses."
            )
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
        own = [stream for stream in self._seen if stream.frame_id == image.frame_id]
        found = self._nearest(
            own[0] if len(own) == 1 else None, image.stamp_ns or 0, decode_boxes_2d
        )
        return None if found is None else {box.id: box for box in found[1]}

    def _decodes(self, stream: Stream) -> bool:
        """A detector's boxes have no numbers, which shows in its first message that has any."""
        decode = decode_boxes_3d if stream.role is Role.BOXES_3D else decode_boxes_2d
        try:
            any(map(decode, islice(self._bag.messages(stream.topic), _PROBES)))
        except DecodeError:
            return False
        return True

    def _nearest(
        self, stream: Stream | None, time_ns: int, decode: Callable[[Payload], list[Box]]
    ) -> tuple[int, list[Box]] | None:
        if stream is None:
            return None
        bag, topic = self._bag, stream.topic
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
