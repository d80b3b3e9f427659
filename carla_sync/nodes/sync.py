"""The sync node: matches the streams and publishes frames, aligned streams and diagnostics."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from message_filters import Subscriber
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import cdr, topics
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.frame_matcher import FrameMatcher
from carla_sync.nodes.recording_parameters import declare_parameters
from carla_sync.recording.plan import PlannedTopic

if TYPE_CHECKING:
    from carla_sync.nodes.live_topics import LiveTopics

_RECORDER_TIMEOUT_S = 120.0


class SyncNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("sync", stop)
        self._shared = declare_parameters(self)

    def run(self) -> None:
        if self._shared.is_live:
            self._follow_live_topics()
        else:
            self._follow_bridge()

    def _follow_bridge(self) -> None:
        ending = flow_control.LatchedPublisher(self, flow_control.SyncEnd, "sync")
        follower = flow_control.Follower(self, "sync")
        if (start := follower.start.wait()) is None:
            return
        plan = start.plan
        self._shared.require_agreement(plan)
        ego = plan.about.rig.get("scenario", {}).get("ego", topics.EGO_FRAME)
        source = _FromBridge(self, follower)
        matcher = FrameMatcher(self, source, ego)
        matcher.follow(plan.topics, plan.sync)
        follower.read_parcels(plan, source.take)
        follower.follow()
        matcher.flush()
        ending.publish(flow_control.SyncEnd(frames=matcher.frames_published))
        # Only this process can resend its frames to the recorder.
        recorder = flow_control.private_topic(flow_control.Acknowledgement, "recorder")
        self.spin_until(lambda: not flow_control.has_publisher(self, recorder), _RECORDER_TIMEOUT_S)

    def _follow_live_topics(self) -> None:
        # This brings OpenCV, which a simulated run never needs here.
        from carla_sync.nodes.live_topics import LiveTopics

        live = LiveTopics(self, self._shared.request)
        source = _FromLiveTopics(live)
        matcher = FrameMatcher(self, source, topics.EGO_FRAME)
        live.start(lambda _: None)
        followed = None
        while not self.stop.is_set():
            arrivals, plan = live.take(), live.selection.plan
            if plan.reference and followed != (plan, len(live.feeds)):
                followed = plan, len(live.feeds)
                matcher.follow(live.planned(), plan)
            for arrival in arrivals:
                if arrival.stamp_ns is not None and arrival.topic in source.receivers:
                    source.receivers[arrival.topic](arrival.data)
        matcher.flush()


class _FromBridge:
    """Our bridge waits for this node. Time is simulated time."""

    def __init__(self, node: BaseNode, follower: flow_control.Follower) -> None:
        self._node, self._follower = node, follower
        self._subscribers: dict[str, Subscriber] = {}
        self._receivers: dict[str, Callable[[bytes], None]] = {}
        self._now_ns = 0

    def take(self, message: cdr.Message) -> None:
        if message.topic in self._receivers:
            self._receivers[message.topic](message.data)

    def follow(self, stream: PlannedTopic, receive: Callable[[bytes], None]) -> bool:
        self._receivers[stream.name] = receive
        return not stream.is_bulky

    def subscribe(self, topic: PlannedTopic, receive: Callable[[bytes], None]) -> None:
        name, qos = relative(topic.name), flow_control.data_qos(topic)
        subscriber = Subscriber(
            self._node, get_message(topic.type), name, qos_profile=qos, raw=True
        )
        subscriber.registerCallback(
            lambda data: self._follower.acknowledge(topic.name, cdr.peek_stamp_ns(data))
        )
        subscriber.registerCallback(receive)
        self._subscribers[topic.name] = subscriber
        self._follower.acknowledge(topic.name)

    def unsubscribe(self, topic: PlannedTopic) -> None:
        self._node.destroy_subscription(self._subscribers.pop(topic.name).sub)
        self._follower.forget(topic.name)

    def receive_ns(self, stamp_ns: int) -> int:
        self._now_ns = max(self._now_ns, stamp_ns)
        return stamp_ns

    def now_ns(self) -> int:
        return self._now_ns


class _FromLiveTopics:
    def __init__(self, live: "LiveTopics") -> None:
        self.receivers: dict[str, Callable[[bytes], None]] = {}
        self._live = live

    def follow(self, stream: PlannedTopic, receive: Callable[[bytes], None]) -> bool:
        self.subscribe(stream, receive)
        return True

    def subscribe(self, topic: PlannedTopic, receive: Callable[[bytes], None]) -> None:
        self.receivers[topic.name] = receive

    def unsubscribe(self, topic: PlannedTopic) -> None:
        del self.receivers[topic.name]

    def receive_ns(self, stamp_ns: int) -> int:
        return self.now_ns() or stamp_ns  # a message can outrun the first /clock

    def now_ns(self) -> int:
        return self._live.now_ns()
