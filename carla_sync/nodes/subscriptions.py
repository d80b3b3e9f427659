"""Where a node's messages and its time come from: our bridge, or other people's publishers."""

import time
from typing import Protocol

from message_filters import Subscriber
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.nodes import flow_control
from carla_sync.nodes.runner import NodeRunner
from carla_sync.recording.plan import PlannedTopic

_BULKY_DEPTH = 50
_SMALL_DEPTH = 2000
_BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)


class MessageSource(Protocol):
    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        """The topic that carries a stream's stamps: itself, or a lighter one."""

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        """To raw messages."""

    def unsubscribe(self, subscriber: Subscriber) -> None: ...

    def receive_ns(self, stamp_ns: int) -> int:
        """The time at which a message with this stamp counts as having arrived."""

    def now_ns(self) -> int: ...


class BridgedSource:
    """Streams from our bridge, which waits for this node. Time is simulated time."""

    def __init__(self, runner: NodeRunner, follower: flow_control.Follower) -> None:
        self._node = runner.node
        self._follower = follower
        self._now_ns = 0

    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        return flow_control.stamps_of(stream) if stream.is_bulky else stream

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        message_type, qos = get_message(topic.type), flow_control.data_qos(topic)
        subscriber = Subscriber(self._node, message_type, topic.name, qos_profile=qos, raw=True)
        subscriber.registerCallback(
            lambda data: self._follower.acknowledge(topic.name, cdr.peek_stamp_ns(data))
        )
        self._follower.acknowledge(topic.name)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._node.destroy_subscription(subscriber.sub)
        self._follower.forget(subscriber.topic)

    def receive_ns(self, stamp_ns: int) -> int:
        self._now_ns = max(self._now_ns, stamp_ns)
        return stamp_ns

    def now_ns(self) -> int:
        return self._now_ns


class LiveSource:
    """Publishers that wait for nobody. Time is that of /clock where a simulator or a player
    publishes it, and else the system's."""

    def __init__(self, runner: NodeRunner, *, on_simulated_time: bool) -> None:
        self._node = runner.node
        self._simulated_ns = 0
        self._is_simulated = on_simulated_time
        if self._is_simulated:
            self._node.create_subscription(Clock, "/clock", self._on_clock, _BEST_EFFORT)

    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        return stream

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        is_bulky = kind_of(topic.type) in (Kind.IMAGE, Kind.CLOUD)
        return subscribe_raw(self._node, topic, _BULKY_DEPTH if is_bulky else _SMALL_DEPTH)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._node.destroy_subscription(subscriber.sub)

    def receive_ns(self, stamp_ns: int) -> int:
        """A message can outrun the first /clock, and time zero would stretch the bag."""
        return self.now_ns() or stamp_ns

    def now_ns(self) -> int:
        return self._simulated_ns if self._is_simulated else time.time_ns()

    def _on_clock(self, message: Clock) -> None:
        self._simulated_ns = message.clock.sec * 1_000_000_000 + message.clock.nanosec


def as_offered(node: Node, name: str, type_name: str, is_stream: bool) -> PlannedTopic:
    """Asks for what every publisher offers, since asking for more would not match them."""
    offers = [info.qos_profile for info in node.get_publishers_info_by_topic(name)]
    durable = [offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers]
    if name == topics.TF_STATIC:
        latched = any(durable) or not offers
    else:
        latched = bool(offers) and all(durable) and not is_stream and name != topics.TF
    reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
    return PlannedTopic(name=name, type=type_name, latched=latched, reliable=reliable)


def subscribe_raw(node: Node, topic: PlannedTopic, depth: int) -> Subscriber:
    qos = QoSProfile(depth=depth)
    if not topic.reliable:
        qos.reliability = ReliabilityPolicy.BEST_EFFORT
    if topic.latched:
        qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
    return Subscriber(node, get_message(topic.type), topic.name, qos_profile=qos, raw=True)
