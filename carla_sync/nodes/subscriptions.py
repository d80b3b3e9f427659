"""Subscriptions to other people's publishers, and the time that they go by."""

import time

from message_filters import Subscriber
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import topics
from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.nodes.pacing import CLOCK
from carla_sync.recording.plan import PlannedTopic

CLOCK_QOS = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_BULKY_DEPTH = 50
_SMALL_DEPTH = 2000


def queue_depth(type_name: str) -> int:
    return _BULKY_DEPTH if kind_of(type_name) in (Kind.IMAGE, Kind.CLOUD) else _SMALL_DEPTH


def given_use_sim_time(node: Node) -> bool | None:
    """None unless the user set it. rclpy declares it as false, so only the overrides tell."""
    given = node._parameter_overrides.get("use_sim_time")
    return None if given is None else bool(given.value)


class LiveSource:
    """Publishers that wait for nobody. Time is that of /clock or the system's, as `use_sim_time`
    says or, where that is not given, as `on_simulated_time` does."""

    def __init__(self, node: Node, *, on_simulated_time: bool) -> None:
        self._node = node
        self._simulated_ns = 0
        given = given_use_sim_time(node)
        self._is_simulated = on_simulated_time if given is None else given
        if self._is_simulated:
            node.create_subscription(Clock, CLOCK, self._on_clock, CLOCK_QOS)

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        return subscribe_raw(self._node, topic, queue_depth(topic.type))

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
