"""Publishes a simulated run, and slows it down so that the sync node and the recorder receive every
message."""

import socket
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from rclpy.publisher import Publisher
from rclpy.qos import ReliabilityPolicy
from rclpy.utilities import get_rmw_implementation_identifier

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages import topics
from carla_sync.messages.cdr import Message
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import BaseNode, await_delivery, relative
from carla_sync.nodes.flow_control import (
    FOLLOWERS,
    Acknowledgement,
    PrivatePublisher,
    PrivateSubscriber,
    RunEnd,
    RunStart,
)
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, RunReport
from carla_sync.simulation.protocol import RunStopped

# This much fits the shared-memory segment of config/fastdds.xml.
_IN_FLIGHT_BYTES = 16 << 20
# How long discovery gets to show the nodes that were started by hand on other machines.
_DISCOVERY_S = 2.0
# Cyclone drops what it gets before a writer's first heartbeat, which follows the match at once.
_FIRST_HEARTBEAT_S = 0.25
# Nothing tells us when a filter's publisher has matched the followers.
_FILTER_CONNECTING_S = 3.0
_START_TIMEOUT_S = 60.0
_STALL_TIMEOUT_S = 120.0
_STALL_TIMEOUT_WHEN_STOPPING_S = 15.0
_GRAPH_CHECK_S = 0.05
# Linux's default limit for a socket's buffer.
_SOCKET_BYTES = 212_992


class RunPublisher:
    """Publishes a run no faster than the sync node and the recorder, its followers, receive it.
    Call `await_followers`, `advertise` and `connect`. Then, for each tick, call `tick` and `send`.
    At the end, call `finish`."""

    def __init__(self, node: BaseNode, filter_timeout_s: float) -> None:
        self._node, self._filter_timeout_s = node, filter_timeout_s
        self._expected = node.declare_names(
            "followers",
            "The nodes that must receive every message: sync, recorder or both. By default those "
            "that are running.",
        )
        if unknown := set(self._expected) - set(FOLLOWERS):
            raise BadInputError(f"Bad followers {min(unknown)!r}; use sync, recorder or both.")
        names = [name for name in FOLLOWERS if name in (self._expected or FOLLOWERS)]
        self.followers = {name: PrivateSubscriber(node, Acknowledgement, name) for name in names}
        self._start = PrivatePublisher(node, RunStart, "bridge")
        self._end = PrivatePublisher(node, RunEnd, "bridge")
        self._claim: socket.socket | None = None
        self._graph_due_s = 0.0
        self._tick_ns = 0
        # The keys of these are the topics' names in the plan, before remapping.
        self.publishers: dict[str, Publisher] = {}
        self._sent: Counter[str] = Counter()
        self._readers: dict[str, list[str]] = {}
        # The topics that reach a follower through a user's node.
        self._filtered: set[str] = set()
        self._filtered_stamps_ns: dict[str, int] = {}
        # The tick and the size of each message that a follower has not acknowledged yet.
        self._in_flight: dict[str, deque[tuple[int, int]]] = defaultdict(deque)
        self._in_flight_bytes = 0

    def await_followers(self) -> None:
        node, discovered_s = self._node, time.monotonic() + _DISCOVERY_S

        def absent() -> str:
            awaits_all = self._expected or time.monotonic() < discovered_s
            return " and ".join(
                name
                for name, one in self.followers.items()
                if not one.has_publisher() and (awaits_all or one.has_local_publisher())
            )

        has_all = node.spin_until(
            lambda: node.stop.is_set() or not absent(),
            _START_TIMEOUT_S,
            lambda: f"the {absent()} node",
        )
        if node.stop.is_set():
            raise CarlaSyncError("Nothing was recorded: it was stopped on request.")
        if not has_all:
            raise CarlaSyncError(f"The {absent()} node did not appear in {_START_TIMEOUT_S:g} s.")

    def require_alone(self, streams: Iterable[str]) -> None:
        """Raises if another node publishes one of these topics, or has the same name as this
        node."""
        node = self._node
        fix = "stop it, or give this run its own namespace and ego, or its own ROS_DOMAIN_ID."
        for topic in streams:
            if node.get_publishers_info_by_topic(relative(topic)):
                raise CarlaSyncError(f"Another node already publishes {topic}; {fix}")
        namesakes = node.get_node_names_and_namespaces().count(
            (node.get_name(), node.get_namespace())
        )
        self._claim = self._claim or flow_control.claim(node, node.get_fully_qualified_name())
        if namesakes > 1 or not self._claim:
            raise CarlaSyncError(f"Another {node.get_fully_qualified_name()} is running; {fix}")

    def advertise(self, plan: RunPlan) -> None:
        self.require_alone(plan.sync.streams)
        self._plan, self._planned = plan, {topic.name: topic for topic in plan.topics}
        for topic in plan.topics:
            qos = flow_control.data_qos(topic)
            self.publishers[topic.name] = self._node.advertise(
                topic.type, relative(topic.name), qos
            )

    def connect(self) -> None:
        """Tells the sync node and the recorder which topics the run has, and waits until DDS has
        connected each topic to them."""
        if not self._expected:
            self.followers = {n: one for n, one in self.followers.items() if one.has_publisher()}
        self._start.publish(RunStart(plan=self._plan, followers=list(self.followers)))
        if not self.followers:
            self._node.get_logger().info(
                "No sync node or recorder is running, so the simulation does not wait for one."
            )
            return
        self._wait(self._unsubscribed, _START_TIMEOUT_S, self.check)
        states = {name: one.latest for name, one in self.followers.items() if one.latest}
        for topic, publisher in self.publishers.items():
            names = {n: state.topics[topic] for n, state in states.items() if topic in state.topics}
            self._readers[topic] = list(names)
            if set(names.values()) - {publisher.topic_name}:
                self._filtered.add(topic)
        self._wait(self._unconnected, _START_TIMEOUT_S, self.check)
        self._node.stop.wait(_FILTER_CONNECTING_S if self._filtered else _FIRST_HEARTBEAT_S)

    def has_other_subscribers(self, ego: str) -> bool:
        """Says whether a user's node subscribes to a sensor's topic, or to its synchronised copy
        under /sync."""
        for topic in self._plan.sync.streams:
            aligned = relative(topics.aligned(topic, ego))
            if self._count_others(topic) or any(
                map(self._node.count_subscribers, (aligned, f"{aligned}/compressed"))
            ):
                return True
        return False

    def check(self) -> None:
        """Raises if the run should stop, or if the sync node or the recorder has failed."""
        if self._node.stop.is_set():
            raise RunStopped("it was stopped on request")
        self._node.inbox.deliver()
        for name, follower in self.followers.items():
            if follower.latest and follower.latest.wants_to_stop:
                raise RunStopped(f"the {name} node was asked to stop")
        self._require_followers()

    def tick(self, stamp_ns: int) -> None:
        """Waits until the sync node and the recorder have acknowledged every message that is more
        than MAX_LAG_NS older than this tick."""

        def lagging() -> str | None:
            behind = (
                t for t, q in self._in_flight.items() if q and q[0][0] < stamp_ns - MAX_LAG_NS
            )
            return next(behind, None)

        self._wait_for_acknowledgement(lagging)
        self._tick_ns = stamp_ns

    def send(self, message: Message) -> None:
        name, topic, in_flight = message.topic, self._planned[message.topic], self._in_flight
        size = len(message.data) if topic.is_large else 0
        # A user's filter may have a queue of one.
        window = 1 if name in self._filtered else flow_control.history_depth(topic)

        def full() -> str | None:
            if len(in_flight[name]) >= window:
                return name
            if size and self._in_flight_bytes and self._in_flight_bytes + size > _IN_FLIGHT_BYTES:
                return max(in_flight, key=lambda other: sum(n for _, n in in_flight[other]))
            return None

        self._wait_for_acknowledgement(full)
        if name in self._filtered:
            self._require_same_stamp(name)
            self._filtered_stamps_ns[name] = message.stamp_ns
        self.publishers[name].publish(message.data)
        self._sent[name] += 1
        if self._readers.get(name):
            in_flight[name].append((self._tick_ns, size))
            self._in_flight_bytes += size

    def finish(self, report: RunReport) -> RunReport:
        """Announces the end of the run, and waits until the sync node and the recorder have all its
        messages, since DDS can resend them only while this process lives. Returns the report,
        marked as failed if either node failed."""
        for name, follower in self.followers.items():
            self._end.publish(RunEnd(report=report, follower=name))
            if not self._await_end(name, follower):
                report = report.failed(f"The {name} node is gone; see its output for the cause.")
            elif follower.latest and follower.latest.error:
                report = report.failed(follower.latest.error)
        self._end.publish(RunEnd(report=report, follower=None))
        await_delivery([self._end.publisher, *self.publishers.values()])
        return report

    def _require_same_stamp(self, topic: str) -> None:
        """Raises if a user's filter node changed the stamp of the last message that it passed on to
        the sync node or the recorder."""
        sent_ns = self._filtered_stamps_ns.get(topic)
        for state in filter(None, (one.latest for one in self.followers.values())):
            if (received_ns := state.stamps_ns.get(topic, sent_ns)) != sent_ns:
                raise CarlaSyncError(
                    f"Your filter node that publishes {topic} changed a stamp from {sent_ns} to "
                    f"{received_ns} ns; have it copy the header of its input."
                )

    def _await_end(self, name: str, follower: PrivateSubscriber[Acknowledgement]) -> bool:
        def is_done() -> bool:
            return bool(follower.latest and follower.latest.is_done)

        self._node.spin_until(
            lambda: is_done() or not follower.has_publisher(),
            _STALL_TIMEOUT_S,
            lambda: f"the {name} node to receive the last messages",
        )
        return is_done()

    def _unsubscribed(self) -> str | None:
        """Describes what the sync node or the recorder still needs before the run can start, or
        returns None if both are ready."""
        for name, follower in self.followers.items():
            if (state := follower.latest) is None:
                return f"the {name} node to acknowledge the start of the run"
            if state.unpublished:
                topic = self._planned[state.unpublished[0]]
                return (
                    f"a {topic.type} publisher on {state.topics[topic.name]}, for the {name} node"
                )
        if self._end.publisher.get_subscription_count() < len(self.followers):
            return f"DDS to connect the {' and '.join(self.followers)} node"
        return None

    def _unconnected(self) -> str | None:
        idle = (self.publishers[t].topic_name for t in self._filtered if not self._count_others(t))
        return next((f"your filter to subscribe to {name}" for name in idle), None)

    def _count_others(self, topic: str) -> int:
        publisher = self.publishers[topic]
        states = (one.latest for one in self.followers.values() if one.latest)
        ours = sum(state.topics.get(topic) == publisher.topic_name for state in states)
        return max(int(publisher.get_subscription_count()) - ours, 0)

    def _wait_for_acknowledgement(self, blocked: Callable[[], str | None]) -> None:
        """Waits for the sync node and the recorder to catch up. `blocked` returns a topic that has
        too many unacknowledged messages, or None once there is none."""

        def awaited() -> str | None:
            self._retire()
            if (topic := blocked()) is None:
                return None
            received = self._received(topic)
            name = min(received, key=received.__getitem__)
            what = f"the {name} node to receive message {received[name] + 1} of {topic}"
            if topic in self._filtered:
                what += f", which a filter must pass on from {self.publishers[topic].topic_name}"
            return what

        if blocked() and awaited():
            is_filtered = blocked() in self._filtered
            timeout_s = self._filter_timeout_s if is_filtered else _STALL_TIMEOUT_S
            self._wait(awaited, timeout_s, self._require_followers)

    def _wait(
        self, awaited: Callable[[], str | None], timeout_s: float, check: Callable[[], None]
    ) -> None:
        """Spins until `awaited` returns None. Until then it returns a description of what is
        missing, which goes into the error that a timeout raises."""
        node, started_s = self._node, time.monotonic()

        def is_over() -> bool:
            is_overdue = time.monotonic() - started_s > _STALL_TIMEOUT_WHEN_STOPPING_S
            return not awaited() or (is_overdue and node.stop.is_set())

        node.spin_until(is_over, timeout_s, awaited, check)
        if what := awaited():
            limit_s = min(timeout_s, int(time.monotonic() - started_s))
            raise CarlaSyncError(f"Timed out after {limit_s:g} s waiting for {what}.")

    def _received(self, topic: str) -> dict[str, int]:
        states = ((name, self.followers[name].latest) for name in self._readers[topic])
        return {name: state.received[topic] for name, state in states if state}

    def _retire(self) -> None:
        for topic, queue in self._in_flight.items():
            if queue:
                unacknowledged = max(self._sent[topic] - min(self._received(topic).values()), 0)
                while len(queue) > unacknowledged:
                    self._in_flight_bytes -= queue.popleft()[1]

    def _require_followers(self) -> None:
        for follower in self.followers.values():
            if follower.latest and follower.latest.error:
                raise CarlaSyncError(follower.latest.error)
        if time.monotonic() < self._graph_due_s:
            return
        self._graph_due_s = time.monotonic() + _GRAPH_CHECK_S
        for name, follower in self.followers.items():
            if not follower.has_publisher():
                raise CarlaSyncError(f"The {name} node is gone; see its output for the cause.")


def warn_of_lossy_subscribers(node: BaseNode, planned: Iterable[PlannedTopic]) -> None:
    """Warns of best-effort subscribers to large messages on Cyclone DDS. Cyclone sends a message in
    one burst, and whatever overflows a best-effort subscriber's socket buffer is lost."""
    if "cyclone" not in get_rmw_implementation_identifier():
        return
    for topic in (t for t in planned if t.is_large and t.message_bytes > _SOCKET_BYTES):
        for reader in node.get_subscriptions_info_by_topic(relative(topic.name)):
            if reader.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT:
                node.get_logger().warning(
                    f"{reader.node_name} subscribes to {topic.name} with best-effort QoS, and may "
                    "miss messages this large; give its subscription reliable QoS, as "
                    "`create_subscription(..., 10)` does."
                )
