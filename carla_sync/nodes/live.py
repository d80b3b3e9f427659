"""Subscribing to other people's topics, which wait for nobody."""

import time

from message_filters import Subscriber
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import PlannedTopic

_BULKY_DEPTH = 50
_SMALL_DEPTH = 2000
_BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)


class LiveSource:
    """Time is that of /clock where a simulator or a player publishes it, and else the system's."""

    def __init__(self, shell: Shell, *, on_simulated_time: bool) -> None:
        self._node = shell.node
        self._simulated_ns = 0
        self._is_simulated = on_simulated_time
        if self._is_simulated:
            self._node.create_subscription(Clock, "/clock", self._on_clock, _BEST_EFFORT)

    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        return stream

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        qos = QoSProfile(
            depth=_BULKY_DEPTH if kind_of(topic.type) in (Kind.IMAGE, Kind.CLOUD) else _SMALL_DEPTH,
            reliability=ReliabilityPolicy.RELIABLE
            if topic.reliable
            else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL
            if topic.latched
            else DurabilityPolicy.VOLATILE,
        )
        return Subscriber(
            self._node, get_message(topic.type), topic.name, qos_profile=qos, raw=True
        )

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._node.destroy_subscription(subscriber.sub)

    def receive_ns(self, stamp_ns: int) -> int:
        """A message can outrun the first /clock, and time zero would stretch the bag."""
        return self.now_ns() or stamp_ns

    def now_ns(self) -> int:
        return self._simulated_ns if self._is_simulated else time.time_ns()

    def _on_clock(self, message: Clock) -> None:
        self._simulated_ns = message.clock.sec * 1_000_000_000 + message.clock.nanosec
