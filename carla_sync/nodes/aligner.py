"""The sync node's work, whoever publishes the streams."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from diagnostic_msgs.msg import DiagnosticArray
from message_filters import Subscriber
from rclpy.node import Node

from carla_sync.messages import cdr, topics
from carla_sync.messages.status import encode_frame
from carla_sync.nodes import link
from carla_sync.nodes.aligned import AlignedTopic, Companion
from carla_sync.nodes.diagnostics import Diagnostics
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.recording.plan import PlannedTopic, RunPlan
from carla_sync.sync.synchroniser import Frame

_DEMAND_CHECK_S = 0.1


class Source(Protocol):
    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        """The topic that carries a stream's stamps: itself, or a lighter one."""

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        """To raw messages."""

    def unsubscribe(self, subscriber: Subscriber) -> None: ...

    def receive_ns(self, stamp_ns: int) -> int:
        """The time at which a message with this stamp counts as having arrived."""

    def now_ns(self) -> int: ...


class Aligner:
    def __init__(self, node: Node, plan: RunPlan, source: Source) -> None:
        self._source = source
        self._reference = plan.sync.reference
        self._frames = node.create_publisher(
            DiagnosticArray, topics.FRAMES, link.remembering(link.SMALL_MESSAGE_HISTORY)
        )
        self.frames_published = 0
        self._outputs: dict[str, AlignedTopic] = {}
        self._companions: dict[str, list[Companion]] = {}
        by_name = {topic.name: topic for topic in plan.topics}
        inputs = []
        for name in plan.sync.streams:
            stream, info = by_name[name], by_name.get(topics.camera_info_beside(name))
            lead = source.lead(stream)
            companions = [info] if info and stream.type in cdr.PICTURES else []
            if lead is stream:
                self._outputs[name] = AlignedTopic(node, stream)
            else:
                companions.append(stream)
            self._companions[name] = [
                Companion(AlignedTopic(node, topic), partial(self._listen, topic))
                for topic in companions
            ]
            inputs.append(source.subscribe(lead))
            inputs[-1].registerCallback(self._saw, name)
        self.filter = NearestTimeSynchronizer(
            inputs,
            plan.sync.limits.queue_size,
            plan.sync.threshold_ns / 1e9,
            optional=[plan.sync.streams.index(name) for name in plan.sync.optional],
            max_wait_s=plan.sync.limits.max_wait_ns / 1e9,
            max_lag_ns=plan.sync.limits.max_lag_ns,
            names=plan.sync.streams,
        )
        self._diagnostics = Diagnostics(node, plan, self.filter.synchroniser, source.now_ns)
        self.filter.register_frame_callback(self._diagnostics.saw_frame)
        self.filter.register_frame_callback(self._publish)
        node.create_timer(_DEMAND_CHECK_S, self._follow_demand)

    def _saw(self, data: bytes, stream: str) -> None:
        stamp_ns = cdr.peek_stamp_ns(data)
        self._diagnostics.saw_message(stream, stamp_ns, self._source.receive_ns(stamp_ns))

    def _listen(self, topic: PlannedTopic, callback: Callable[[bytes], None]) -> Callable[[], None]:
        subscriber = self._source.subscribe(topic)
        subscriber.registerCallback(callback)
        return partial(self._source.unsubscribe, subscriber)

    def _follow_demand(self) -> None:
        for companions in self._companions.values():
            for companion in companions:
                companion.follow_demand()

    def _publish(self, frame: Frame) -> None:
        self._frames.publish(encode_frame(frame, self._reference))
        self.frames_published += 1
        if not frame.complete:
            return
        for stream, stamp_ns in {
            self._reference: frame.reference_stamp_ns,
            **frame.stamps_ns,
        }.items():
            if stream in self._outputs:
                self._outputs[stream].publish(frame.payloads[stream])
            for companion in self._companions[stream]:
                companion.matched(stamp_ns)
