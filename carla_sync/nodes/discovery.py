"""Finds the sensors among the topics that others publish."""

import time
from contextlib import suppress
from functools import partial

from message_filters import Subscriber

from carla_sync.dataset.catalogue import (
    Stream,
    find_stream,
    stream_of_message,
    stream_of_type,
    streams_named,
)
from carla_sync.messages import cdr
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.selection import NEED_A_SAMPLE, OthersTopics, sensors_among
from carla_sync.nodes.subscriptions import as_offered, subscribe_raw

_SETTLE_S = 2.0
_REMIND_S = 5.0


class LiveCatalogue:
    """The sensor catalogue of the topics that are being published. The role of an image or a cloud
    shows only in a message, so each is sampled once. Until then it goes by its type."""

    def __init__(self, node: BaseNode, prefix: str = "/") -> None:
        self._node, self._prefix = node, prefix
        self._others = OthersTopics(node.get_publishers_info_by_topic)
        self._samplers: dict[str, Subscriber] = {}
        self.sampled: set[str] = set()
        # By topic.
        self.streams: dict[str, Stream] = {}

    @property
    def is_sampled(self) -> bool:
        """Whether there is an image or a cloud, and a message of each has been seen."""
        wanted = {stream.topic for stream in self.sensors() if stream.kind in NEED_A_SAMPLE}
        return bool(wanted) and wanted <= self.sampled

    def sensors(self) -> list[Stream]:
        return sensors_among(self.streams)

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
            if stream.kind in NEED_A_SAMPLE and topic not in {*self._samplers, *self.sampled}:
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
        while not self._node.stop.is_set():
            self._node.take_all(0.1)
            now_s = time.monotonic()
            if self.refresh():
                changed_s = now_s
            if now_s - changed_s < _SETTLE_S:
                continue
            missing = [name for name in names if self.find(name) is None]
            if not names and not any(s.kind in NEED_A_SAMPLE for s in self.sensors()):
                missing = ["an image or a point cloud topic"]
            if not missing:
                while self._samplers:
                    self._node.destroy_subscription(self._samplers.popitem()[1].sub)
                return True
            if now_s - reminded_s > _REMIND_S:
                reminded_s = now_s
                self._node.get_logger().warning(f"Waiting for {', '.join(missing)}.")
        return False

    def _list_topics(self) -> bool:
        known, self.streams = self.streams, {}
        types = dict(self._node.get_topic_names_and_types())
        for topic in sorted(self._others.among(types)):
            if topic.startswith(self._prefix) and self._node.count_publishers(topic):
                self.streams[topic] = known.get(topic) or stream_of_type(topic, types[topic][0])
        self.sampled &= self.streams.keys()
        return known.keys() != self.streams.keys()

    def _describe(self, stream: Stream, data: bytes) -> None:
        if stream.topic in self.sampled or stream.topic not in self.streams:
            return
        self.sampled.add(stream.topic)
        with suppress(cdr.DecodeError):
            payload = cdr.Payload(stream.type, "cdr", data)
            self.streams[stream.topic] = stream_of_message(stream.topic, payload)
