"""Publishes a run, never further ahead of the sync node and the recorder than flow control
allows."""

import hashlib
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from rclpy.duration import Duration
from rclpy.publisher import Publisher
from rclpy.qos import ReliabilityPolicy
from rclpy.utilities import get_rmw_implementation_identifier
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import topics
from carla_sync.messages.cdr import Message
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.flow_control import Acknowledgement, LatchedPublisher, LatchedSubscriber
from carla_sync.nodes.parcels import ParcelFormat
from carla_sync.nodes.shared_memory import SharedMemoryRing
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, RunReport
from carla_sync.simulation.protocol import RunStopped

# Fits the shared-memory segment of config/fastdds.xml.
_AHEAD_BYTES = 16 << 20
# A stamped message starts as a whole Time message does.
_STAMP_BYTES = 12
_QUIET_DISCOVERY_S = 5.0
_DISCOVERY_TIMEOUT_S = 60.0
_STALL_TIMEOUT_S = 120.0
_STALL_TIMEOUT_WHEN_STOPPING_S = 15.0
_LAST_DELIVERY_S = 2.0
_GRAPH_CHECK_S = 0.05
# Linux's default limit for a socket's buffer.
_SOCKET_BYTES = 212_992


def await_delivery(publishers: Iterable[Publisher]) -> None:
    """For a moment, since what a process has not delivered when it leaves is lost."""
    deadline_s = time.monotonic() + _LAST_DELIVERY_S
    for publisher in publishers:
        publisher.wait_for_all_acked(Duration(seconds=max(deadline_s - time.monotonic(), 0)))


def warn_of_lossy_subscribers(node: BaseNode, planned: Iterable[PlannedTopic]) -> None:
    """Cyclone sends a message in one burst, and nothing resends what a best-effort reader's socket
    has no room for."""
    if "cyclone" not in get_rmw_implementation_identifier():
        return
    for topic in (t for t in planned if t.is_bulky and t.message_bytes > _SOCKET_BYTES):
        for reader in node.get_subscriptions_info_by_topic(relative(topic.name)):
            if reader.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT:
                node.get_logger().warning(
                    f"{reader.node_name} takes {topic.name} best-effort, and may miss messages of "
                    "this size; give its subscription reliable QoS, such as a plain depth of 10."
                )


def _claim_name(node: BaseNode) -> socket.socket | None:
    """None if a node on this machine has the name, which discovery may take seconds to show.

    An abstract socket's address belongs to the network namespace, as DDS does, and is free again
    once its process has died. Nothing listens on it.
    """
    name = f"{node.context.get_domain_id()}{node.get_fully_qualified_name()}"
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0carla_sync/{hashlib.sha256(name.encode()).hexdigest()}")
    except OSError:
        claim.close()
        return None
    return claim


class RunPublisher:
    def __init__(self, node: BaseNode, followers: Sequence[str]) -> None:
        self._node = node
        self._followers = {n: LatchedSubscriber(node, Acknowledgement, n) for n in followers}
        self._start = LatchedPublisher(node, flow_control.RunStart, "bridge")
        self._end = LatchedPublisher(node, flow_control.RunEnd, "bridge")
        # By topic: the stamp and size of each message that a follower has yet to acknowledge.
        self._in_flight: dict[str, deque[tuple[int, int]]] = {}
        self._in_flight_bytes = 0
        self._limits: dict[str, int] = {}
        self._newest_ns: dict[str, int] = {}
        self._claim: socket.socket | None = None
        self._graph_due_s = 0.0
        self._tick_ns = 0
        self._parcel: list[Message] = []
        # By the topic's name in the plan.
        self.publishers: dict[str, Publisher] = {}

    def await_followers(self) -> None:
        node = self._node

        def absent() -> str:
            return " and ".join(n for n, one in self._followers.items() if not one.has_publisher())

        def is_over() -> bool:
            return node.stop.is_set() or not absent()

        advice = "start all nodes with collect.launch.py"
        if not node.spin_until(is_over, _QUIET_DISCOVERY_S):
            node.get_logger().warning(f"Waiting for the {absent()} node; {advice}.")
            node.spin_until(is_over, _DISCOVERY_TIMEOUT_S - _QUIET_DISCOVERY_S)
        if node.stop.is_set():
            raise CarlaSyncError("Nothing was recorded: it was stopped on request.")
        if absent():
            raise CarlaSyncError(
                f"The {absent()} node did not appear within {_DISCOVERY_TIMEOUT_S:g} s; {advice}."
            )

    def require_alone(self, streams: Iterable[str]) -> None:
        node = self._node
        fix = "stop it, or give this run its own namespace and ego, or its own ROS_DOMAIN_ID."
        for topic in streams:
            if flow_control.has_publisher(node, relative(topic)):
                raise CarlaSyncError(f"Another node already publishes {topic}; {fix}")
        namesakes = node.get_node_names_and_namespaces().count(
            (node.get_name(), node.get_namespace())
        )
        self._claim = self._claim or _claim_name(node)
        if namesakes > 1 or not self._claim:
            raise CarlaSyncError(f"Another {node.get_fully_qualified_name()} is running; {fix}")

    def advertise(self, plan: RunPlan) -> None:
        self.require_alone(plan.sync.streams)
        self._plan = plan
        self._parcels = flow_control.parcels_of(plan)
        self._parcel_format = ParcelFormat([topic.name for topic in plan.topics])
        for topic in [*plan.topics, self._parcels]:
            kind, qos = get_message(topic.type), flow_control.data_qos(topic)
            name = relative(topic.name)
            self.publishers[topic.name] = self._node.create_publisher(kind, name, qos)
            self._in_flight[topic.name] = deque()
            self._limits[topic.name] = flow_control.messages_ahead(topic)
        # By bulky topic, the ticks whose messages its slots hold.
        self._slots: dict[str, deque[int]] = {
            t.name: deque(maxlen=self._limits[t.name]) for t in plan.topics if t.is_bulky
        }

    def begin(self) -> None:
        slots = {name: self._limits[name] for name in self._slots}
        self._ring, address = SharedMemoryRing.create(slots)
        self._start.publish(flow_control.RunStart(plan=self._plan, ring=address))
        self._wait(lambda: all(one.latest for one in self._followers.values()))

    def has_audience(self, ego: str) -> bool:
        """Whether a node that is not ours subscribes to a sensor, or to its aligned copy."""
        for topic in self._plan.sync.streams:
            ours = sum(
                topic in one.latest.newest_ns for one in self._followers.values() if one.latest
            )
            aligned = relative(topics.aligned(topic, ego))
            if self.publishers[topic].get_subscription_count() > ours or any(
                map(self._node.count_subscribers, (aligned, f"{aligned}/compressed"))
            ):
                return True
        return False

    def check_followers(self) -> None:
        self._node.take_arrived()
        self._retire()
        for name, follower in self._followers.items():
            if follower.latest and follower.latest.wants_to_stop:
                raise RunStopped(f"the {name} node was asked to stop")
        self._require_followers()

    def tick(self, stamp_ns: int) -> None:
        self.check_followers()
        queues = self._in_flight.values()
        self._wait(lambda: all(stamp_ns - queue[0][0] <= MAX_LAG_NS for queue in queues if queue))
        parcels = self._parcels.name
        self._wait(lambda: len(self._in_flight[parcels]) < self._limits[parcels])
        self._tick_ns = stamp_ns

    def send(self, message: Message) -> None:
        topic = message.topic
        if topic not in self._slots:
            self._publish(message)
            self._parcel.append(message)
            return
        if self._is_followed(topic) or self.publishers[topic].get_subscription_count():
            self._publish(message)
        ticks_ns, unread = self._slots[topic], self._in_flight[self._parcels.name]
        if len(ticks_ns) == ticks_ns.maxlen:
            self._wait(lambda: not unread or unread[0][0] > ticks_ns[0])
        try:
            self._ring.put(topic, message.data)
        except OSError as error:
            raise CarlaSyncError(f"No memory is left for {topic} ({error}).") from None
        ticks_ns.append(self._tick_ns)
        self._parcel.append(message._replace(data=message.data[:_STAMP_BYTES]))

    def end_tick(self) -> None:
        """Never waits, so it also serves a tick that ended in an error."""
        if self._parcel:
            data = self._parcel_format.pack(self._tick_ns, self._parcel)
            self._publish_now(Message(self._parcels.name, self._tick_ns, data))
        self._parcel = []

    def finish(self, report: RunReport) -> None:
        """Stays until the followers have left, since only this process can resend its data."""
        self._end.publish(flow_control.RunEnd(report=report, newest_ns=self._newest_ns))
        followers = self._followers.values()
        self._node.spin_until(
            lambda: not any(one.has_publisher() for one in followers), _STALL_TIMEOUT_S
        )
        await_delivery(self.publishers[t] for t in self._slots)

    def _is_followed(self, topic: str) -> bool:
        return any(one.latest and topic in one.latest.newest_ns for one in self._followers.values())

    def _publish(self, message: Message) -> None:
        size = len(message.data)

        def has_room() -> bool:
            fits = self._in_flight_bytes + size <= _AHEAD_BYTES or not self._in_flight_bytes
            return fits and len(self._in_flight[message.topic]) < self._limits[message.topic]

        self._wait(has_room)
        self._publish_now(message)

    def _publish_now(self, message: Message) -> None:
        topic, size = message.topic, len(message.data)
        self.publishers[topic].publish(message.data)
        self._newest_ns[topic] = message.stamp_ns
        if self._is_followed(topic):
            self._in_flight[topic].append((message.stamp_ns, size))
            self._in_flight_bytes += size

    def _wait(self, has_room: Callable[[], bool]) -> None:
        started_s = time.monotonic()
        while not has_room():
            self._node.take_all(0.1)
            self._retire()
            self._require_followers()
            stopping = self._node.stop.is_set()
            limit_s = _STALL_TIMEOUT_WHEN_STOPPING_S if stopping else _STALL_TIMEOUT_S
            if time.monotonic() - started_s > limit_s:
                raise CarlaSyncError(
                    f"The {' and '.join(self._followers)} nodes took no data for {limit_s:g} s; "
                    "check the disk and the DDS settings."
                )

    def _retire(self) -> None:
        reports = [one.latest.newest_ns for one in self._followers.values() if one.latest]
        for topic, in_flight in self._in_flight.items():
            while in_flight and all(
                r.get(topic, in_flight[0][0]) >= in_flight[0][0] for r in reports
            ):
                self._in_flight_bytes -= in_flight.popleft()[1]

    def _require_followers(self) -> None:
        for follower in self._followers.values():
            if follower.latest and follower.latest.error:
                raise CarlaSyncError(follower.latest.error)
        if time.monotonic() < self._graph_due_s:
            return
        self._graph_due_s = time.monotonic() + _GRAPH_CHECK_S
        for name, follower in self._followers.items():
            if not follower.has_publisher():
                raise CarlaSyncError(f"The {name} node is gone; see its output for the cause.")
