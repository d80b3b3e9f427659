"""Finds and decodes the ground truth that a bag or an unpacked folder holds."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.streams import is_bridge_objects
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.boxes import (
    Box2D,
    Box3D,
    LightHead,
    decode_boxes_2d,
    decode_boxes_3d,
    decode_light_heads,
)
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.ros_bridge import OBJECTS, VEHICLE_STATUS
from carla_sync.messages.topics import is_ground_truth, is_traffic_lights

if TYPE_CHECKING:
    from carla_sync.dataset.ros_bridge import BridgeObjects

# An unpacked folder keeps its ground truth in this subfolder, with one file for each frame.
FOLDER = "ground_truth"
_NEAR_NS = 50_000_000
_SAME_TICK_NS = 500_000
_PROBES = 100

Content = TypeVar("Content")
Controls = dict[str, float]


class BagGroundTruth:
    """Reads ground truth from a bag: the 3D boxes with ids in the world frame of the vehicle's
    poses, and each camera's 2D boxes. For a ros-bridge bag, both are computed from its objects."""

    def __init__(self, frames: BagFrames) -> None:
        self.notes: list[Note] = []
        self._frames, self._bag, self._objects, self._seen = frames, frames.bag, "", list[Stream]()
        self._reference = frames.streams[frames.reference]
        # None unless the boxes come from an ObjectArray.
        self._bridge: BridgeObjects | None = None
        statuses = [
            s.topic
            for s in frames.catalogue.streams.values()
            if s.type in (cdr.DIAGNOSTICS, VEHICLE_STATUS) and s.topic.endswith("/vehicle_status")
        ]
        statuses.sort(key=lambda topic: not self._reference.topic.startswith(f"{_owner(topic)}/"))
        self._status = next(iter(statuses), "")
        boxes = frames.catalogue.of_role(Role.BOXES_3D)
        self._lights = next((s.topic for s in boxes if is_traffic_lights(s.topic)), "")
        if found := [s for s in boxes if not is_traffic_lights(s.topic)]:
            self._find_boxes(found)
        self.has_boxes = bool(self._objects)

    def objects(self, time_ns: int, sensor: Stream | None = None) -> tuple[int, list[Box3D]] | None:
        if not self._bridge:
            return self._nearest(self._objects, time_ns, decode_boxes_3d)
        tree = self._tree(sensor or self._reference)
        return self._nearest(self._objects, time_ns, partial(self._bridge.boxes, tree=tree))

    def light_heads(self, time_ns: int) -> list[LightHead] | None:
        found = self._nearest(self._lights, time_ns, decode_light_heads)
        return None if found is None else found[1]

    def has_boxes_in(self, camera: Stream) -> bool:
        return bool(self._topic_of(camera.frame_id) or self._depth_beside(camera))

    def _topic_of(self, camera_frame: str) -> str:
        own = _simulators_first([s for s in self._seen if s.frame_id == camera_frame])
        return own[0].topic if len(own) == 1 else ""

    def seen_in(self, image: Capture) -> list[Box2D] | None:
        stamp_ns, camera = image.stamp_ns or 0, image.stream
        if found := self._nearest(self._topic_of(camera.frame_id), stamp_ns, decode_boxes_2d):
            return found[1]
        if self._bridge and (depth := self._depth_beside(camera)):
            objects_ns, boxes = self.objects(stamp_ns, camera) or (None, [])
            # Both have the stamp of their tick, and boxes of another tick would miss the pixels.
            if objects_ns is not None and abs(objects_ns - stamp_ns) < _SAME_TICK_NS:
                with suppress(DecodeError, NoPose):
                    return self._bridge.seen_in(depth, stamp_ns, boxes, self._tree(camera))
        return None

    def controls(self, time_ns: int) -> Controls | None:
        found = self._nearest(self._status, time_ns, _decode_controls)
        return None if found is None else found[1]

    def _tree(self, sensor: Stream) -> TransformBuffer:
        return self._frames.transform_buffer(sensor.frame_id)

    def _depth_beside(self, camera: Stream) -> Stream | None:
        if not self._bridge:
            return None
        stamps_ns = self._bag.topics[camera.topic].timing.stamps_ns
        middle_ns = int(stamps_ns[len(stamps_ns) // 2])
        return self._bridge.depth_beside(camera, self._tree(camera), middle_ns)

    def _find_boxes(self, found: list[Stream]) -> None:
        catalogue, sensor = self._frames.catalogue, self._reference
        motion = self._tree(sensor).track
        usable = [s for s in found if motion and s.frame_id == motion.parent and self._decodes(s)]
        if (
            len(
                chosen := ground_truth_for(
                    sensor.topic, usable, is_fixed=self._frames.is_fixed(sensor)
                )
            )
            == 1
        ):
            self._objects = chosen[0].topic
            self._seen = list(filter(self._decodes, catalogue.of_role(Role.BOXES_2D)))
            if is_bridge_objects(chosen[0]):
                # It needs SciPy, which unpacking other bags need not wait for.
                from carla_sync.dataset import ros_bridge

                self._bridge = ros_bridge.BridgeObjects(catalogue)
                sentence = (
                    f"The boxes come from {self._objects}, which lacks the cars that are parked in "
                    "the map. A vehicle's class is judged from its size where none is given."
                )
                self.notes.append(Note("ros-bridge-objects", sentence))
        # The simulator's other topics describe the same objects from elsewhere.
        same = list(filter(_is_simulators, usable)) if self._objects else []
        left_out = (s.topic for s in found if s.topic != self._objects and s not in same)
        if others := ", ".join(left_out):
            sentence = (
                f"The boxes of {others} are left out: ground truth must be a single topic of boxes "
                "with ids, in the same world frame as the vehicle's poses."
            )
            self.notes.append(Note("boxes-left-out", sentence))

    def _decodes(self, stream: Stream) -> bool:
        """Says whether a topic's boxes can be ground truth. A detector's boxes have no ids, which
        shows in its first message that has any boxes."""
        if stream.type == OBJECTS:
            return is_bridge_objects(stream)
        decode = decode_boxes_3d if stream.role is Role.BOXES_3D else decode_boxes_2d
        try:
            any(map(decode, islice(self._bag.messages(stream.topic), _PROBES)))
        except DecodeError:
            return False
        return True

    def _nearest(
        self, topic: str, time_ns: int, decode: Callable[[Payload], Content]
    ) -> tuple[int, Content] | None:
        if not topic:
            return None
        stamps_ns = np.asarray(self._bag.topics[topic].timing.stamps_ns)
        if (number := _number_near(stamps_ns, time_ns)) is None:
            return None
        try:
            return int(stamps_ns[number]), decode(self._bag.read(topic, number))
        except DecodeError as error:
            raise BadInputError(f"Cannot decode message {number} of {topic}: {error}.") from None


class _FrameFile(BaseModel):
    stamp_ns: int = 0
    boxes: list[Box3D] | None = None
    traffic_lights: list[LightHead] | None = None
    boxes_2d: dict[str, list[Box2D]] = {}
    controls: Controls | None = None


class FolderGroundTruth:
    """Reads ground truth from the JSON files of an unpacked folder."""

    def __init__(self, frames: FolderFrames) -> None:
        self.notes: list[Note] = []
        self._frames = frames
        self._folder = frames.path / FOLDER

    @cached_property
    def has_boxes(self) -> bool:
        return any(self._read(name).boxes is not None for name in self._timeline[1][:_PROBES])

    def has_boxes_in(self, camera: Stream) -> bool:
        return any(camera.name in self._read(name).boxes_2d for name in self._timeline[1])

    def objects(self, time_ns: int) -> tuple[int, list[Box3D]] | None:
        found = self._near(time_ns)
        return None if found.boxes is None else (found.stamp_ns, found.boxes)

    def light_heads(self, time_ns: int) -> list[LightHead] | None:
        return self._near(time_ns).traffic_lights

    def seen_in(self, image: Capture) -> list[Box2D] | None:
        return self._read(image.file.stem).boxes_2d.get(image.stream.name) if image.file else None

    def controls(self, time_ns: int) -> Controls | None:
        return self._near(time_ns).controls

    @cached_property
    def _timeline(self) -> tuple[Array, list[str]]:
        """Returns the frames' times in order, and their names."""
        frames = self._frames if self._folder.is_dir() else ()
        times = ((time_ns_of(f.captures[self._frames.reference]), f.name) for f in frames)
        timed = sorted((time_ns, name) for time_ns, name in times if time_ns is not None)
        return np.array([time_ns for time_ns, _ in timed]), [name for _, name in timed]

    def _near(self, time_ns: int) -> _FrameFile:
        times_ns, names = self._timeline
        number = _number_near(times_ns, time_ns) if names else None
        return _FrameFile() if number is None else self._read(names[number])

    def _read(self, frame: str) -> _FrameFile:
        path = self._folder / f"{frame}.json"
        try:
            return _FrameFile.model_validate_json(path.read_text("utf-8-sig"))
        except FileNotFoundError:
            return _FrameFile()
        except (OSError, UnicodeError, ValidationError):
            raise BadInputError(
                f"{path} is not a valid ground truth file; unpack the bag again, or move the file "
                "away."
            ) from None


def ground_truth_for(sensor_topic: str, streams: list[Stream], *, is_fixed: bool) -> list[Stream]:
    """Returns the topics of 3D boxes that best suit a sensor. A sensor on a vehicle needs that
    vehicle's topic, which leaves the vehicle itself out. A fixed sensor needs the topic directly
    under /carla, which lists every vehicle."""

    def rank(stream: Stream) -> tuple[bool, bool, bool]:
        owner = _owner(stream.topic)
        is_own = sensor_topic.startswith(f"{owner}/")
        return is_own, stream.type == cdr.BOXES_3D, owner.endswith("/carla") == is_fixed

    simulators = list(filter(_is_simulators, streams))
    return [s for s in simulators if rank(s) == max(map(rank, simulators))] or streams


def _owner(topic: str) -> str:
    """Returns the namespace of the vehicle, or of the world, that a topic describes."""
    return topic.removesuffix("/boxes").rpartition("/")[0]


def _is_simulators(stream: Stream) -> bool:
    return is_bridge_objects(stream) if stream.type == OBJECTS else is_ground_truth(stream.topic)


def _simulators_first(streams: list[Stream]) -> list[Stream]:
    """Returns the simulator's topics if there are any, and otherwise all of them. A tracker that
    was recorded with the run also publishes boxes with ids, in the same frames."""
    return list(filter(_is_simulators, streams)) or streams


def _number_near(stamps_ns: Array, time_ns: int) -> int | None:
    after = int(np.searchsorted(stamps_ns, time_ns))
    around = (max(after - 1, 0), min(after, len(stamps_ns) - 1))
    number = min(around, key=lambda n: abs(stamps_ns[n] - time_ns))
    return number if abs(stamps_ns[number] - time_ns) <= _NEAR_NS else None


def _decode_controls(payload: Payload) -> Controls:
    """Returns the numeric values of a vehicle status message, and skips any that are text."""
    if payload.type == VEHICLE_STATUS:
        status = payload.message()
        figures = {n: getattr(status.control, n) for n in ("throttle", "brake", "steer", "gear")}
        return {n: round(float(v), 6) for n, v in (figures | {"speed": status.velocity}).items()}
    controls = {}
    for pair in (pair for status in payload.message().status for pair in status.values):
        with suppress(ValueError):
            controls[pair.key] = float(pair.value)
    return controls
