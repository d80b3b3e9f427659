"""Works out what each topic of a bag holds, and which sensor it belongs to.

A recording's sidecar lists its sensors. For any other bag, the messages themselves decide.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.cameras.camera_info import CameraHistory, CameraInfos
from carla_sync.dataset.cameras.rectification import looks_rectified
from carla_sync.dataset.lidars.partial_sweeps import PartialSweeps, find_partial_sweeps
from carla_sync.dataset.roles import (
    RING_FIELDS,
    cloud_role,
    examined,
    image_role,
    range_rate_field,
    rcs_field,
    role_by_kind,
    stream_of_type,
)
from carla_sync.dataset.sensors.grouping import with_origins
from carla_sync.dataset.sensors.unread import carried_kind, is_recorded_twice, unread_note
from carla_sync.dataset.streams import (
    SENSOR_KINDS,
    Origin,
    Role,
    Stream,
    default_reference,
    find_stream,
    one_stream,
    streams_named,
)
from carla_sync.errors import Note
from carla_sync.files.text import file_names
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.kinds import VELODYNE_SCAN, Kind
from carla_sync.messages.topics import EGO
from carla_sync.messages.video import VideoDecoder, is_video
from carla_sync.recording.rosbag2_metadata import rewritten_offsets_ns
from carla_sync.recording.sidecar import find_sidecar
from carla_sync.sync.clocks import as_times

__all__ = [
    "RING_FIELDS",
    "SENSOR_KINDS",
    "Catalogue",
    "Origin",
    "Role",
    "Stream",
    "cloud_role",
    "default_reference",
    "find_stream",
    "image_role",
    "one_stream",
    "range_rate_field",
    "rcs_field",
    "role_by_kind",
    "stream_of_type",
    "streams_named",
]

_BY_BLUEPRINT = {
    "sensor.camera.rgb": Role.COLOUR,
    "sensor.camera.depth": Role.DEPTH,
    "sensor.camera.semantic_segmentation": Role.LABELS,
    "sensor.camera.instance_segmentation": Role.INSTANCES,
    "sensor.lidar.ray_cast": Role.LIDAR,
    "sensor.lidar.ray_cast_semantic": Role.LIDAR,
    "sensor.other.radar": Role.RADAR,
}
_PROBES = 5


class Catalogue:
    """Describes each topic of a bag that has messages: its role, name, frame and intrinsics."""

    def __init__(self, bag: Bag) -> None:
        self.bag = bag
        # None unless this is one of our recordings.
        self.sidecar = find_sidecar(bag.path)
        self.is_simulated = bool(self.sidecar and self.sidecar.is_simulated)
        self.rewritten_ns = rewritten_offsets_ns(bag.path)
        by_id = self.sidecar.sensors if self.sidecar else {}
        sensors = by_id.values()
        self._fixed = tuple(
            f"/carla/{name}/" for name, s in by_id.items() if s.attach_to == "world"
        )
        self._roles = {sensor.topic: _BY_BLUEPRINT.get(sensor.type) for sensor in sensors}
        self._roles |= {
            s.topic.removesuffix("events") + "image": Role.EVENTS
            for s in sensors
            if s.type == "sensor.camera.dvs"
        }
        # Sensors come first, so that theirs are the plain names where two would clash.
        topics = sorted(bag.of_kind(*Kind), key=lambda topic: topic.kind not in SENSOR_KINDS)
        names = file_names(self._short(topic.name) for topic in topics)
        # By topic.
        self.streams: dict[str, Stream] = {}
        # For each topic whose first messages all fail to decode, this holds the error.
        self.undecodable: dict[str, DecodeError] = {}
        # By image topic.
        self.cameras: dict[str, CameraHistory] = {}
        self._camera_infos = CameraInfos(bag)
        self._videos: dict[str, VideoDecoder] = {}
        self._partial_sweeps: dict[str, PartialSweeps | None] = {}
        plain = bag.of_kind(Kind.IMAGE, Kind.CLOUD)
        # The cameras and LiDARs that were recorded only in another form, such as packets.
        self._encoded = {
            t.name for t in topics if carried_kind(t) and not is_recorded_twice(t, plain)
        }
        for name, topic in zip(names, topics, strict=True):
            try:
                self.streams[topic.name] = self.describe(name, topic)
            except DecodeError as error:
                self.undecodable[topic.name] = error
                by_type = stream_of_type(topic.name, topic.type)
                self.streams[topic.name] = replace(by_type, name=name)
        if not self.is_simulated:
            recorded = self.of_kind(Kind.IMAGE, Kind.CLOUD)
            self.streams |= with_origins(bag, recorded, self.values, self.cameras)
        # These notes name the camera and LiDAR topics that cannot be read as images or clouds.
        self.unread: dict[str, Note] = {
            topic.name: unread_note(topic, self.undecodable.get(topic.name))
            for topic in topics
            if topic.name in self._encoded and self.streams[topic.name].kind not in SENSOR_KINDS
        }

    @property
    def unread_sentences(self) -> str:
        """Returns the notes on unreadable sensor topics as text to append to an error."""
        return "".join(f" {note.sentence}" for note in self.unread.values())

    def read(self, topic: str, number: int) -> Payload:
        """Reads one message, and decodes a video frame into a raw image. Raises DecodeError."""
        video = self._videos.get(topic)
        return video.image(number) if video else self.bag.read(topic, number)

    def values(self, topic: str, number: int) -> Array | None:
        """Returns a message's pixels or points, or None if it does not decode."""
        with suppress(DecodeError):
            return examined(topic, self.read(topic, number))[1]
        return None

    def partial_sweeps(self, stream: Stream) -> PartialSweeps | None:
        """Returns how a LiDAR's messages join into whole sweeps, or None if they need no joining. A
        simulated run has partial sweeps only if its rig asked for them, so they are never
        joined."""
        if (
            stream.role is not Role.LIDAR
            or stream.origin is Origin.CAMERA_CLOUD
            or self.is_simulated
        ):
            return None
        if stream.topic not in self._partial_sweeps:
            cameras = [self.bag.topics[camera.topic] for camera in self.sensors(Role.COLOUR)]
            # The slowest camera has the fewest images to choose from.
            stamps_ns = min((c.timing.stamps_ns for c in cameras), key=len, default=())
            self._partial_sweeps[stream.topic] = find_partial_sweeps(
                self.bag.topics[stream.topic],
                partial(self.values, stream.topic),
                as_times(stamps_ns),
            )
        return self._partial_sweeps[stream.topic]

    def sensors(self, *roles: Role) -> list[Stream]:
        """Lists the main topic of each physical sensor that has one of these roles."""
        return [stream for stream in self.of_role(*roles) if stream.origin is None]

    def of_role(self, *roles: Role) -> list[Stream]:
        return [stream for stream in self.streams.values() if stream.role in roles]

    def of_kind(self, *kinds: Kind) -> list[Stream]:
        return [stream for stream in self.streams.values() if stream.kind in kinds]

    def describe(self, name: str, topic: Topic, encoding: str | None = None) -> Stream:
        """Returns a `Stream` with a topic's role, `frame_id` and encoding, read from its first
        message that decodes. Raises DecodeError if none of the first few does."""
        has_decoder = topic.kind is Kind.VIDEO or topic.type == VELODYNE_SCAN
        if topic.kind not in (*SENSOR_KINDS, Kind.BOXES) and not (
            has_decoder and topic.name in self._encoded
        ):
            return Stream(name, topic.kind, topic.name, topic.type)
        first, problems, read = 0, [], partial(self.bag.read, topic.name)
        if topic.kind is Kind.VIDEO or (topic.kind is Kind.IMAGE and is_video(read(0))):
            self._videos[topic.name] = VideoDecoder(read, len(topic))
            first = self._videos[topic.name].first_key
        for number in range(first, len(topic))[:_PROBES]:
            try:
                stream, values = examined(topic.name, self.read(topic.name, number), encoding)
            except DecodeError as error:
                problems.append(error)
                continue
            role = self._roles.get(topic.name) or stream.role
            stream = replace(stream, rewritten_ns=self.rewritten_ns.get(topic.name, 0))
            stream = replace(
                stream, name=name, type=topic.type, role=role, is_simulated=self.is_simulated
            )
            if values is None or stream.kind is not Kind.IMAGE:
                return stream
            return self._with_camera(stream, topic, number, values)
        raise problems[0]

    def _with_camera(self, stream: Stream, topic: Topic, number: int, pixels: Array) -> Stream:
        history = self._camera_infos.history(topic, (pixels.shape[1], pixels.shape[0]))
        self.cameras[topic.name] = history
        info = history.at(number) or next(iter(history.models), None)
        verdict = False if self.is_simulated else None
        if info and stream.role is Role.COLOUR and not self.is_simulated:
            verdict = looks_rectified(info, pixels)
        frame_id = stream.frame_id or history.frame_id
        stream = replace(stream, camera_info_conflict=history.camera_info_conflict)
        return replace(stream, frame_id=frame_id, intrinsics=info, looks_rectified=verdict)

    def _short(self, topic: str) -> str:
        """Shortens a topic of one of our recordings to its sensor's id. A topic of any other bag is
        returned unchanged."""
        if not self.sidecar:
            return topic
        vehicle = r"/carla/[^/]+" if self.is_simulated else EGO
        if f"{topic}/".startswith(self._fixed):
            vehicle = "/carla"
        return re.sub(f"^{vehicle}|/image$", "", topic)
