"""Finds the sensors among the topics that others publish, and plans a recording of them."""

import time
from contextlib import suppress
from functools import partial

from message_filters import Subscriber
from rosidl_runtime_py.utilities import get_message

from carla_sync.dataset.catalogue import (
    SENSOR_KINDS,
    Stream,
    default_reference,
    find_stream,
    stream_of_message,
    stream_of_type,
    streams_named,
)
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.nodes.runner import NodeRunner
from carla_sync.nodes.subscriptions import as_offered, subscribe_raw
from carla_sync.recording.plan import RunPlan, StoragePlan, SyncPlan
from carla_sync.recording.sidecar import RunSetup

_SETTLE_S = 2.0
_REMIND_S = 5.0
_OWN_PREFIXES = ("/sync/", "/viewer/", "/carla_sync/")
_NEED_A_SAMPLE = (Kind.IMAGE, Kind.CLOUD)


class LiveCatalogue:
    """The sensor catalogue of the topics that are being published. The role of an image or a cloud
    shows only in a message, so each is sampled once. Until then it goes by its type."""

    def __init__(self, runner: NodeRunner, prefix: str = "/") -> None:
        self._runner, self._node, self._prefix = runner, runner.node, prefix
        self._samplers: dict[str, Subscriber] = {}
        self.sampled: set[str] = set()
        # By topic.
        self.streams: dict[str, Stream] = {}

    @property
    def is_sampled(self) -> bool:
        """Whether there is an image or a cloud, and a message of each has been seen."""
        wanted = {stream.topic for stream in self.sensors() if stream.kind in _NEED_A_SAMPLE}
        return bool(wanted) and wanted <= self.sampled

    def sensors(self) -> list[Stream]:
        """Every image, cloud, IMU, GNSS and odometry topic, but no compressed copy of an image."""
        return [
            stream
            for topic, stream in self.streams.items()
            if stream.kind in SENSOR_KINDS
            and not (
                stream.type == cdr.COMPRESSED_IMAGE and topic.rpartition("/")[0] in self.streams
            )
        ]

    def find(self, name: str) -> Stream | None:
        """None if it is not published yet. A topic that is given in full can mean no other."""
        exact = self.streams.get(f"/{name.strip('/')}")
        if exact or name.startswith("/") or not streams_named(self.sensors(), name):
            return exact
        return find_stream(self.sensors(), name)

    def refresh(self) -> bool:
        """Whether a topic has come or gone. The samples arrive while the node spins."""
        has_changed = self._list_topics()
        for stream in self.sensors():
            topic = stream.topic
            if stream.kind in _NEED_A_SAMPLE and topic not in {*self._samplers, *self.sampled}:
                offered = as_offered(self._node, topic, stream.type, is_stream=True)
                self._samplers[topic] = subscribe_raw(self._node, offered, 1)
                self._samplers[topic].registerCallback(partial(self._describe, stream))
        for topic in self.sampled & self._samplers.keys():
            self._node.destroy_subscription(self._samplers.pop(topic).sub)
        return has_changed

    def wait_for(self, names: list[str]) -> bool:
        """Until these are published, or else any image or cloud, and no more topics appear.
        False if the node is stopped first."""
        changed_s = reminded_s = time.monotonic()
        while not self._runner.stop.is_set():
            self._runner.take_all(0.1)
            now_s = time.monotonic()
            if self.refresh():
                changed_s = now_s
            if now_s - changed_s < _SETTLE_S:
                continue
            missing = [name for name in names if self.find(name) is None]
            if not names and not any(s.kind in _NEED_A_SAMPLE for s in self.sensors()):
                missing = ["an image or a point cloud topic"]
            if not missing:
                while self._samplers:
                    self._node.destroy_subscription(self._samplers.popitem()[1].sub)
                return True
            if now_s - reminded_s > _REMIND_S:
                reminded_s = now_s
                self._node.get_logger().warning(f"Waiting for {', '.join(missing)}.")
        return False

    def warn_of_newcomers(self) -> None:
        known = set(self.streams)

        def check() -> None:
            self._list_topics()
            for topic in {stream.topic for stream in self.sensors()} - known:
                known.add(topic)
                self._node.get_logger().warning(
                    f"{topic} appeared after the start and is left out; name it in topics:=."
                )

        self._node.create_timer(_SETTLE_S, check)

    def _list_topics(self) -> bool:
        known, self.streams = self.streams, {}
        for topic, types in sorted(self._node.get_topic_names_and_types()):
            is_wanted = topic.startswith(self._prefix) and not topic.startswith(_OWN_PREFIXES)
            if is_wanted and self._node.count_publishers(topic):
                self.streams[topic] = known.get(topic) or stream_of_type(topic, types[0])
        self.sampled &= self.streams.keys()
        return known.keys() != self.streams.keys()

    def _describe(self, stream: Stream, data: bytes) -> None:
        if stream.topic in self.sampled or stream.topic not in self.streams:
            return
        self.sampled.add(stream.topic)
        with suppress(cdr.DecodeError):
            payload = cdr.Payload(stream.type, "cdr", data)
            self.streams[stream.topic] = stream_of_message(stream.topic, payload)


def discover_plan(runner: NodeRunner, live: LiveCatalogue) -> RunPlan | None:
    """None if the node is stopped before the topics are there."""
    asked, asked_reference = runner.names("topics"), runner.names("reference")
    if len(asked_reference) > 1:
        raise BadInputError("There can be only one reference.", Option("reference"))
    threshold_ns = round(runner.number("threshold_ms", 50) * 1e6)
    storage = StoragePlan(
        compression=runner.choice("compression", ("zstd", "none")),
        split_bytes=round(runner.number("split_size_mb") * 1e6) or None,
        split_ns=round(runner.number("split_duration_s") * 1e9) or None,
    )
    if not live.wait_for([*asked, *asked_reference]):
        return None
    named = next(filter(None, map(live.find, asked_reference)), None)
    wanted = [*(map(live.find, asked) if asked else live.sensors()), named]
    chosen = {stream.topic: stream for stream in filter(None, wanted)}
    beside = [topics.camera_info_beside(s.topic) for s in chosen.values() if s.kind is Kind.IMAGE]
    types = {name: live.streams[name].type for name in (*chosen, *beside) if name in live.streams}
    types |= {topics.TF: cdr.TF, topics.TF_STATIC: cdr.TF}
    matched = {name: s for name, s in chosen.items() if _has_header(s) and name not in beside}
    reference = _reference(named, matched)
    others = [name for name in matched if name != reference]
    runner.node.get_logger().info(f"Matching {', '.join(matched)} to {reference}.")
    return RunPlan(
        topics=[as_offered(runner.node, name, t, name in matched) for name, t in types.items()],
        sync=SyncPlan(
            reference=reference,
            others=others,
            optional=[name for name in others if matched[name].kind is Kind.SAMPLE],
            threshold_ns=threshold_ns,
        ),
        storage=storage,
        on_simulated_time="/clock" in live.streams,
        about=RunSetup(simulator=None, carla_version=None),
    )


def _reference(named: Stream | None, matched: dict[str, Stream]) -> str:
    if not matched:
        raise BadInputError("None of the topics has a header stamp to match on; add a sensor's.")
    if named and named.topic not in matched:
        raise BadInputError(
            f"{named} has no header stamp to match on; choose one of {', '.join(matched)}.",
            Option("reference"),
        )
    return (named or default_reference(matched.values())).topic


def _has_header(stream: Stream) -> bool:
    try:
        fields = get_message(stream.type).get_fields_and_field_types()
    except (ImportError, AttributeError):
        raise BadInputError(
            f"{stream} has the type {stream.type}, which is not installed; source its package."
        ) from None
    return next(iter(fields.values()), None) == "std_msgs/Header"
