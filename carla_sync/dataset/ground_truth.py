"""The ground-truth boxes of a recording, at any sensor's time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.bags.bag import Bag
from carla_sync.dataset.frames import Capture
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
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
    """Methods give None where nothing was recorded near that time."""

    def __init__(self, bag: Bag) -> None:
        self._bag = bag

    @property
    def exists(self) -> bool:
        return self._has(topics.OBJECTS, cdr.BOXES_3D)

    def boxes(self, time_ns: int) -> Boxes | None:
        found = self._nearest(topics.OBJECTS, cdr.BOXES_3D, time_ns, decode_boxes_3d)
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
        topic = f"{image.stream.topic.rpartition('/')[0]}/boxes"
        found = self._nearest(topic, cdr.BOXES_2D, image.stamp_ns or 0, decode_boxes_2d)
        return None if found is None else {box.id: box for box in found[1]}

    def _has(self, name: str, type_name: str) -> bool:
        topic = self._bag.topics.get(name)
        return topic is not None and topic.type == type_name and len(topic) > 0

    def _nearest(
        self, topic: str, type_name: str, time_ns: int, decode: Callable[[Payload], list[Box]]
    ) -> tuple[int, list[Box]] | None:
        if not self._has(topic, type_name):
            return None
        stamps_ns = self._bag.topics[topic].timing.stamps_ns
        after = int(np.searchsorted(stamps_ns, time_ns))
        around = (max(after - 1, 0), min(after, len(stamps_ns) - 1))
        number = min(around, key=lambda n: abs(stamps_ns[n] - time_ns))
        if abs(stamps_ns[number] - time_ns) > _NEAR_NS:
            return None
        try:
            return int(stamps_ns[number]), decode(self._bag.read(topic, number))
        except DecodeError as error:
            raise BadInputError(f"Cannot decode message {number} of {topic}: {error}.") from None
