"""Decides which live topics are recorded and which are also synchronised by timestamp, as the
topics appear."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from carla_sync.dataset.catalogue import (
    SENSOR_KINDS,
    Role,
    Stream,
    default_reference,
    find_stream,
    stream_of_type,
    streams_named,
)
from carla_sync.dataset.roles import examined
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.recording.live import PERIODIC_KINDS
from carla_sync.recording.plan import LiveRequest, SyncPlan
from carla_sync.recording.sidecar import SkippedTopic

log = logging.getLogger(__name__)

# The role of an image or a cloud shows only in a message.
NEED_A_SAMPLE = (Kind.IMAGE, Kind.CLOUD)
_OF_EVERY_NODE = {"/rosout", "/parameter_events"}
# Discovery tells of a publisher before it tells whose it is.
_UNNAMED = "_NODE_NAME_UNKNOWN_"
_NEVER_MATCHED = (Kind.INTRINSICS, Kind.TRANSFORMS, Kind.VIDEO)
_NATIVE_CARLA_HINT = " CARLA gives a sensor such a name when its vehicle's role_name is not hero."


class ExternalTopics:
    """Filters out the topics that our own nodes publish, in any namespace. It asks who publishes a
    topic, because other packages also use the name `sync`."""

    def __init__(self, publishers_of: Callable[[str], Iterable[Any]]) -> None:
        self._publishers_of = publishers_of
        # These are remembered, since a sync node that exits removes its frames topic first.
        self._sync_nodes: set[tuple[str, str]] = set()

    def among(self, names: Collection[str]) -> list[str]:
        """Returns the topics among `names` that are not published by carla_sync's own nodes."""
        frames = [name for name in names if name.endswith(topics.FRAMES)]
        spaces = {"", *(name.removesuffix(topics.FRAMES) for name in frames)}
        aligned = tuple(f"{space}/sync/" for space in spaces)
        viewed = {f"{space}/viewer/{name}" for space in spaces for name in topics.VIEWED}
        publishers = {name: self._nodes(name) for name in names if name.startswith(aligned)}
        # This comes second, since discovery may learn a sync node's name in between.
        self._sync_nodes.update(*map(self._nodes, frames))
        return [
            name
            for name in names
            if name not in viewed
            and "/_carla_sync/" not in name
            and (name not in publishers or publishers[name] - self._sync_nodes)
        ]

    def _nodes(self, topic: str) -> set[tuple[str, str]]:
        found = self._publishers_of(topic)
        return {(one.node_namespace, one.node_name) for one in found if one.node_name != _UNNAMED}


def sensors_among(streams: Mapping[str, Stream]) -> list[Stream]:
    """Returns the image, cloud, IMU, GNSS and odometry streams, without compressed copies."""
    return [s for s in streams.values() if s.kind in SENSOR_KINDS and not _is_copy(s, streams)]


def _is_copy(stream: Stream, streams: Mapping[str, Stream]) -> bool:
    is_compressed = stream.type == cdr.COMPRESSED_IMAGE or stream.kind is Kind.VIDEO
    original = streams.get(stream.topic.rpartition("/")[0])
    return is_compressed and original is not None and original.kind is Kind.IMAGE


class Selection:
    """Tracks which live topics to store and which to synchronise by timestamp. A topic is stored
    once it has a publisher, and synchronised once it has sent a message."""

    def __init__(self, request: LiveRequest, has_header: Callable[[str], bool | None]) -> None:
        """Prepares to take topics through `add`. `has_header` says whether a message type has a
        header, and returns None for a type that is not installed."""
        self._request, self._has_header = request, has_header
        # This holds every topic that has had a publisher.
        self.streams: dict[str, Stream] = {}
        self._wanted: set[str] = set()
        self._stored: set[str] = set()
        self.heard: set[str] = set()
        self._matched: list[str] = []
        self._invalid: dict[str, SkippedTopic] = {}
        self.plan = SyncPlan(
            reference="", others=[], optional=[], threshold_ns=request.threshold_ns
        )

    def add(self, types: Mapping[str, str]) -> list[str]:
        """Takes the message type of each newly published topic, and returns the topics to start
        recording."""
        self.streams |= {topic: stream_of_type(topic, name) for topic, name in types.items()}
        wanted = {*self._sensors(), *filter(self._is_extra, self.streams)}
        wanted |= {s.topic for name in self._request.names for s in self.named(name)}
        images = [topic for topic in wanted if self.streams[topic].kind is Kind.IMAGE]
        wanted |= {*map(topics.camera_info_beside, images), topics.TF, topics.TF_STATIC}
        if not self._request.topics:
            # Video can be matched only once it is decoded, so all of it is kept.
            videos = [s for s in self.streams.values() if s.kind is Kind.VIDEO]
            wanted |= {s.topic for s in videos if not _is_copy(s, self.streams)}
            wanted |= {topics.camera_info_beside(s.topic) for s in videos}
        new = []
        for topic in sorted((wanted & self.streams.keys()) - self._wanted):
            self._wanted.add(topic)
            if self._has_header(self.streams[topic].type) is None:
                log.warning("%s", _not_installed(self.streams[topic]))
            else:
                new.append(topic)
        self._stored.update(new)
        return new

    def skip_invalid(self, topic: str, type_name: str) -> None:
        """Notes a topic whose name ROS does not allow, and to which no node can subscribe."""
        if topic not in self._invalid:
            self._invalid[topic] = SkippedTopic(type=type_name, reason="invalid_name")
            hint = _NATIVE_CARLA_HINT if topic.startswith("/carla//") else ""
            log.warning("%s is skipped, because ROS does not allow that name.%s", topic, hint)

    def is_stored_only(self, topic: str) -> bool:
        """Says whether a topic is only written to the bag, and is not synchronised with the sensors
        by timestamp."""
        is_sensor = self.streams[topic].kind not in (Kind.TRANSFORMS, Kind.VIDEO)
        return not self._is_named(topic) and (self._is_extra(topic) or not is_sensor)

    def unsampled(self) -> list[str]:
        """Returns the image and cloud topics that have sent nothing yet, so that their kind of
        sensor is not known."""
        pictures = (s.topic for s in sensors_among(self.streams) if s.kind in NEED_A_SAMPLE)
        return [topic for topic in pictures if topic not in self.heard]

    def has_heard_all(self) -> bool:
        """Says whether each known topic that will be synchronised has sent a message."""
        silent = (topic for topic in self._stored - self.heard if not self.is_stored_only(topic))
        return not self.missing() and not any(self._can_match(self.streams[t]) for t in silent)

    def hear(self, topic: str, data: bytes) -> None:
        """Learns a topic's kind of sensor from its first message, and updates which topics are
        synchronised and which is the reference."""
        if topic in self.heard:
            return
        self.heard.add(topic)
        if (stream := self.streams[topic]).kind in NEED_A_SAMPLE:
            with suppress(cdr.DecodeError):  # then it goes by its type
                self.streams[topic] = examined(topic, cdr.Payload(stream.type, "cdr", data))[0]
        if self._can_match(stream) and (self._is_named(topic) or not self._is_extra(topic)):
            self._matched.append(topic)
        self._replan()

    def has_rate(self, topic: str) -> bool:
        """Says whether a topic should have a steady rate, so that gaps show lost messages."""
        return topic in self._matched or self.streams[topic].kind in PERIODIC_KINDS

    def missing(self) -> list[str]:
        """Returns the topics that the user named and that have sent no message yet."""
        return [
            name
            for name in self._request.names
            if not any(stream.topic in self.heard for stream in self.named(name))
        ]

    def skipped(self) -> dict[str, SkippedTopic]:
        """Returns the topics that are not stored, each with the reason."""
        found = dict(self._invalid)
        for topic in sorted(self.streams.keys() - self._stored - _OF_EVERY_NODE):
            stream = self.streams[topic]
            found[topic] = SkippedTopic(type=stream.type, reason="not_selected")
            if topic in self._wanted:
                found[topic].reason = "type_not_installed"
            elif _is_copy(stream, self.streams):
                found[topic].reason = "compressed_copy"
        return found

    def check_options(self) -> None:
        """Checks the user's options at start-up. Raises BadInputError for a problem that no topic
        appearing later could fix, such as an ambiguous name."""
        request = self._request
        for name in request.names:
            if len(found := self.named(name)) > 1:
                find_stream(found, name)
            if found and self._has_header(found[0].type) is None:
                raise BadInputError(_not_installed(found[0]))
            is_to_match = name == request.reference or name in request.offsets_ns
            if found and is_to_match and not self._can_match(found[0]):
                raise BadInputError(
                    f"{found[0]} has no header stamp to synchronise by; name a sensor's topic "
                    "instead."
                )
        matched = [self.streams[topic] for topic in sorted(self._matched)]
        has_all = bool(request.topics) and not self.missing()
        if has_all and not matched:
            raise BadInputError(
                "None of the topics has a header stamp to synchronise by; add a sensor's topic.",
                Option("topics"),
            )
        if not request.reference and (has_all or any(s.role is Role.LIDAR for s in matched)):
            default_reference(matched)

    def _sensors(self) -> list[str]:
        return [] if self._request.topics else [s.topic for s in sensors_among(self.streams)]

    def named(self, name: str) -> list[Stream]:
        """Returns the streams that a name could mean. A full topic name means only that topic."""
        if exact := self.streams.get(f"/{name.strip('/')}"):
            return [exact]
        return [] if name.startswith("/") else streams_named(sensors_among(self.streams), name)

    def _is_named(self, topic: str, names: Collection[str] | None = None) -> bool:
        among = self._request.names if names is None else names
        return any(stream.topic == topic for name in among for stream in self.named(name))

    def _is_extra(self, topic: str) -> bool:
        return bool(self._request.extra and self._request.extra.search(topic))

    def _can_match(self, stream: Stream) -> bool:
        return bool(self._has_header(stream.type)) and stream.kind not in _NEVER_MATCHED

    def _replan(self) -> None:
        if (reference := self._reference()) is None:
            return
        others = sorted({*self._matched} - {reference})
        request = self._request
        self.plan = SyncPlan(
            reference=reference,
            others=others,
            optional=[
                topic
                for topic in others
                if self._is_named(topic, request.optional) or not _is_mandatory(self.streams[topic])
            ],
            threshold_ns=request.threshold_ns,
            offsets_ns={
                topic: offset_ns
                for name, offset_ns in request.offsets_ns.items()
                for topic in sorted(self._matched)
                if self._is_named(topic, [name])
            },
        )

    def _reference(self) -> str | None:
        """Chooses the topic that the others are synchronised to, or None if there is none yet. A
        LiDAR that appears later replaces a camera, but a second sensor of the same kind does not
        replace the first."""
        if named := self._request.reference:
            return next((topic for topic in self._matched if self._is_named(topic, [named])), None)
        if not self._matched:
            return None
        best, *later = (self.streams[topic] for topic in self._matched)
        for stream in later:
            with suppress(BadInputError):
                best = default_reference([best, stream])
        has_all = self._request.topics and not self.missing()
        return best.topic if best.kind in NEED_A_SAMPLE or has_all else None


def _is_mandatory(stream: Stream) -> bool:
    return stream.kind is Kind.IMAGE or stream.role is Role.LIDAR


def _not_installed(stream: Stream) -> str:
    return (
        f"{stream} has the type {stream.type}, which is not installed; install its message "
        "package, and source that workspace's setup.bash."
    )
