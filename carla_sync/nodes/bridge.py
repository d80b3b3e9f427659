"""The bridge node: runs a rig on a simulator, and publishes it as fast as its followers take it."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import cv2
from builtin_interfaces.msg import Time
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages.cdr import Message
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import relative
from carla_sync.nodes.flow_control import Acknowledgement, LatchedPublisher, LatchedSubscriber
from carla_sync.nodes.runner import NodeRunner
from carla_sync.nodes.shared_memory import SharedMemoryRing
from carla_sync.recording.plan import MAX_LAG_NS, RunPlan, RunReport
from carla_sync.rig.loading import load_rig, recorded_simulator
from carla_sync.rig.model import Rig
from carla_sync.simulation import loop
from carla_sync.simulation.backends import make_simulator
from carla_sync.simulation.planning import data_topic
from carla_sync.simulation.protocol import RunStopped, Simulator

# Fits the shared-memory segment of config/fastdds.xml.
_AHEAD_BYTES = 16 << 20
# A stamped message starts as a whole Time message does.
_STAMP_BYTES = 12
_DISCOVERY_TIMEOUT_S = 60.0
_STALL_TIMEOUT_S = 120.0
_STALL_TIMEOUT_WHEN_STOPPING_S = 15.0


def run(runner: NodeRunner) -> None:
    source = str(runner.parameter("rig", "default"))
    overrides = {name: str(runner.parameter(name)) or None for name in ("duration", "seed")}
    rig = load_rig(source, **overrides)
    port = str(runner.parameter("port", 2000))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise BadInputError(f"Bad port {port!r}; give a number from 1 to 65535.")
    name = runner.parameter("simulator") or recorded_simulator(source)
    host = str(runner.parameter("host", "localhost"))
    publish_run(runner, rig, make_simulator(name, host, int(port), runner.stop))


def publish_run(runner: NodeRunner, rig: Rig, simulator: Simulator) -> None:
    followers = ["sync", "recorder"] if runner.parameter("record", True) else ["sync"]
    sink = PublishingSink(runner, followers)
    cv2.setNumThreads(1)  # its workers spin, on cores that the recorder needs
    sink.await_followers()
    sink.require_unpublished(map(data_topic, rig.sensors))  # before the server is touched
    runner.node.get_logger().info(f"Running {rig.scenario.id} for {rig.scenario.duration:g} s.")
    report = loop.run(rig, simulator, sink, runner.stop)
    sink.finish(report)
    if report.status == "failed":
        raise CarlaSyncError(str(report.reason))


class PublishingSink:
    """Never gets further ahead of the followers than flow control allows."""

    def __init__(self, runner: NodeRunner, followers: Sequence[str]) -> None:
        self._runner = runner
        self._followers = {n: LatchedSubscriber(runner, Acknowledgement, n) for n in followers}
        self._start = LatchedPublisher(runner, flow_control.RunStart, "bridge")
        self._end = LatchedPublisher(runner, flow_control.RunEnd, "bridge")
        # By topic: the stamp and size of each message that a follower has yet to acknowledge.
        self._in_flight: dict[str, deque[tuple[int, int]]] = {}
        self._in_flight_bytes = 0
        self._newest_ns: dict[str, int] = {}

    def await_followers(self) -> None:
        def absent() -> list[str]:
            return [name for name, one in self._followers.items() if not one.has_publisher()]

        self._runner.spin_until(
            lambda: self._runner.stop.is_set() or not absent(), _DISCOVERY_TIMEOUT_S
        )
        if self._runner.stop.is_set():
            raise CarlaSyncError("Nothing was recorded: it was stopped on request.")
        if absent():
            raise CarlaSyncError(
                f"The {' and '.join(absent())} node did not appear within "
                f"{_DISCOVERY_TIMEOUT_S:g} s; start all nodes with collect.launch.py."
            )

    def require_unpublished(self, topics: Iterable[str]) -> None:
        for topic in filter(self._runner.node.count_publishers, topics):
            raise CarlaSyncError(
                f"Another node already publishes {topic}; stop it, or give this run its own "
                "ROS_DOMAIN_ID."
            )

    def begin(self, plan: RunPlan) -> None:
        self.require_unpublished(plan.sync.streams)
        node = self._runner.node
        self._clock = node.create_publisher(Clock, "/clock", 10)
        stamps = {t.name: flow_control.stamps_of(t) for t in plan.topics if t.is_bulky}
        self._stamp_topics = {name: topic.name for name, topic in stamps.items()}
        published = [*plan.topics, *stamps.values()]
        self._publishers = {
            topic.name: [
                node.create_publisher(get_message(topic.type), name, flow_control.data_qos(topic))
                for name in {relative(topic.name), flow_control.wire_name(topic.name)}
            ]
            for topic in published
        }
        self._limits = {topic.name: flow_control.messages_ahead(topic) for topic in plan.topics}
        self._ring, address = SharedMemoryRing.create({name: self._limits[name] for name in stamps})
        self._limits |= {topic.name: self._limits[name] for name, topic in stamps.items()}
        self._in_flight = {topic.name: deque() for topic in published}
        self._start.publish(flow_control.RunStart(plan=plan, ring=address))
        self._wait(lambda: all(one.latest for one in self._followers.values()))

    def tick(self, stamp_ns: int, _elapsed_s: float, /) -> None:
        self._runner.take_arrived()
        self._retire()
        for name, follower in self._followers.items():
            if follower.latest and follower.latest.wants_to_stop:
                raise RunStopped(f"the {name} node was asked to stop")
        self._require_followers()
        queues = self._in_flight.values()
        self._wait(lambda: all(stamp_ns - queue[0][0] <= MAX_LAG_NS for queue in queues if queue))
        seconds, nanoseconds = divmod(stamp_ns, 1_000_000_000)
        self._clock.publish(Clock(clock=Time(sec=seconds, nanosec=nanoseconds)))

    def send(self, message: Message) -> None:
        stamps = self._stamp_topics.get(message.topic)
        if stamps is None:
            self._publish(message)
            return
        has_readers = self._publishers[message.topic][0].get_subscription_count
        if self._is_followed(message.topic) or has_readers():
            self._publish(message)
        self._wait(lambda: len(self._in_flight[stamps]) < self._limits[stamps])
        try:
            self._ring.put(message.topic, message.data)
        except OSError as error:
            raise CarlaSyncError(f"No memory is left for {message.topic} ({error}).") from None
        self._publish(Message(stamps, message.stamp_ns, message.data[:_STAMP_BYTES]))

    def finish(self, report: RunReport) -> None:
        """Stays until the followers have left, since only this process can resend its data."""
        self._end.publish(flow_control.RunEnd(report=report, newest_ns=self._newest_ns))
        followers = self._followers.values()
        self._runner.spin_until(
            lambda: not any(one.has_publisher() for one in followers), _STALL_TIMEOUT_S
        )

    def _is_followed(self, topic: str) -> bool:
        return any(one.latest and topic in one.latest.newest_ns for one in self._followers.values())

    def _publish(self, message: Message) -> None:
        topic, size = message.topic, len(message.data)
        in_flight = self._in_flight[topic]

        def has_room() -> bool:
            fits = self._in_flight_bytes + size <= _AHEAD_BYTES or not any(self._in_flight.values())
            return fits and len(in_flight) < self._limits[topic]

        self._wait(has_room)
        for publisher in self._publishers[topic]:
            publisher.publish(message.data)
        self._newest_ns[topic] = message.stamp_ns
        if self._is_followed(topic):
            in_flight.append((message.stamp_ns, size))
            self._in_flight_bytes += size

    def _wait(self, has_room: Callable[[], bool]) -> None:
        started_s = time.monotonic()
        while not has_room():
            self._runner.take_all(0.1)
            self._retire()
            self._require_followers()
            stopping = self._runner.stop.is_set()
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
        for name, follower in self._followers.items():
            if follower.latest and follower.latest.error:
                raise CarlaSyncError(follower.latest.error)
            if not follower.has_publisher():
                raise CarlaSyncError(f"The {name} node is gone; see its output for the cause.")
