"""The bridge's sink: publishes a run, and never gets far ahead of the nodes that follow it."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from builtin_interfaces.msg import Time
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.messages.cdr import Message
from carla_sync.nodes import link
from carla_sync.nodes.shelf import Shelf
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import MAX_LAG_NS, RunPlan, RunReport
from carla_sync.simulation.protocol import RunStopped

log = logging.getLogger(__name__)

# Fits the shared-memory segment of config/fastdds.xml.
_AHEAD_BYTES = 16 << 20
# A stamped message starts as a whole Time message does.
_STAMP_BYTES = 12
_DISCOVERY_TIMEOUT_S = 60.0
_STALL_TIMEOUT_S = 120.0
_STALL_TIMEOUT_WHEN_STOPPING_S = 15.0


class PublishingSink:
    def __init__(self, shell: Shell, followers: Sequence[str]) -> None:
        self._shell = shell
        self._followers = {
            name: link.Listener(shell.node, link.progress_topic(name), link.Progress)
            for name in followers
        }
        self._start = link.Announcer(shell.node, link.START)
        self._end = link.Announcer(shell.node, link.END)
        # By topic: the stamp and size of each message that a follower has yet to deal with.
        self._under_way: dict[str, deque[tuple[int, int]]] = {}
        self._under_way_bytes = 0
        self._newest_ns: dict[str, int] = {}

    def await_followers(self) -> None:
        def absent() -> list[str]:
            return [name for name, one in self._followers.items() if not one.announcer_is_present()]

        self._shell.spin_until(
            lambda: self._shell.stop.is_set() or not absent(), _DISCOVERY_TIMEOUT_S
        )
        if self._shell.stop.is_set():
            raise CarlaSyncError("Nothing was recorded: it was stopped on request.")
        if absent():
            raise CarlaSyncError(
                f"The {' and '.join(absent())} node did not appear within "
                f"{_DISCOVERY_TIMEOUT_S:g} s; start all nodes with collect.launch.py."
            )

    def require_unpublished(self, topics: Iterable[str]) -> None:
        for topic in filter(self._shell.node.count_publishers, topics):
            raise CarlaSyncError(
                f"Another node already publishes {topic}; stop it, or give this run its own "
                "ROS_DOMAIN_ID."
            )

    def begin(self, plan: RunPlan) -> None:
        self.require_unpublished(plan.sync.streams)
        node = self._shell.node
        self._clock = node.create_publisher(Clock, "/clock", 10)
        stamps = {topic.name: link.stamps_of(topic) for topic in plan.topics if topic.is_bulky}
        self._stamp_topics = {name: topic.name for name, topic in stamps.items()}
        published = [*plan.topics, *stamps.values()]
        self._publishers = {
            topic.name: [
                node.create_publisher(get_message(topic.type), name, link.data_qos(topic))
                for name in {topic.name, link.wire_name(topic.name)}
            ]
            for topic in published
        }
        self._limits = {topic.name: link.messages_ahead(topic) for topic in plan.topics}
        self._shelf, address = Shelf.create({name: self._limits[name] for name in stamps})
        self._limits |= {topic.name: self._limits[name] for name, topic in stamps.items()}
        self._under_way = {topic.name: deque() for topic in published}
        self._start.say(link.Start(plan=plan, shelf=address))
        self._wait(lambda: all(one.heard for one in self._followers.values()))

    def tick(self, stamp_ns: int, _elapsed_s: float, /) -> None:
        self._shell.take_arrived()
        self._retire()
        for name, follower in self._followers.items():
            if follower.heard and follower.heard.wants_to_stop:
                raise RunStopped(f"the {name} node was asked to stop")
        self._require_followers()
        queues = self._under_way.values()
        self._wait(lambda: all(stamp_ns - queue[0][0] <= MAX_LAG_NS for queue in queues if queue))
        seconds, nanoseconds = divmod(stamp_ns, 1_000_000_000)
        self._clock.publish(Clock(clock=Time(sec=seconds, nanosec=nanoseconds)))

    def send(self, message: Message) -> None:
        stamps = self._stamp_topics.get(message.topic)
        if stamps is None:
            self._publish(message)
            return
        if (
            self._is_followed(message.topic)
            or self._publishers[message.topic][0].get_subscription_count()
        ):
            self._publish(message)
        self._wait(lambda: len(self._under_way[stamps]) < self._limits[stamps])
        try:
            self._shelf.put(message.topic, message.data)
        except OSError as error:
            raise CarlaSyncError(f"No memory is left for {message.topic} ({error}).") from None
        self._publish(Message(stamps, message.stamp_ns, message.data[:_STAMP_BYTES]))

    def finish(self, report: RunReport) -> None:
        """Stays until the followers have left, since only this process can resend its data."""
        self._end.say(link.End(report=report, newest_ns=self._newest_ns))
        followers = self._followers.values()
        self._shell.spin_until(
            lambda: not any(one.announcer_is_present() for one in followers), _STALL_TIMEOUT_S
        )

    def _is_followed(self, topic: str) -> bool:
        return any(one.heard and topic in one.heard.newest_ns for one in self._followers.values())

    def _publish(self, message: Message) -> None:
        topic, size = message.topic, len(message.data)
        under_way = self._under_way[topic]

        def has_room() -> bool:
            fits = self._under_way_bytes + size <= _AHEAD_BYTES or not any(self._under_way.values())
            return fits and len(under_way) < self._limits[topic]

        self._wait(has_room)
        for publisher in self._publishers[topic]:
            publisher.publish(message.data)
        self._newest_ns[topic] = message.stamp_ns
        if self._is_followed(topic):
            under_way.append((message.stamp_ns, size))
            self._under_way_bytes += size

    def _wait(self, has_room: Callable[[], bool]) -> None:
        started_s = time.monotonic()
        while not has_room():
            self._shell.take_all(0.1)
            self._retire()
            self._require_followers()
            stopping = self._shell.stop.is_set()
            limit_s = _STALL_TIMEOUT_WHEN_STOPPING_S if stopping else _STALL_TIMEOUT_S
            if time.monotonic() - started_s > limit_s:
                raise CarlaSyncError(
                    f"The {' and '.join(self._followers)} nodes took no data for {limit_s:g} s; "
                    "check the disk and the DDS settings."
                )

    def _retire(self) -> None:
        reports = [one.heard.newest_ns for one in self._followers.values() if one.heard]
        for topic, under_way in self._under_way.items():
            while under_way and all(
                r.get(topic, under_way[0][0]) >= under_way[0][0] for r in reports
            ):
                self._under_way_bytes -= under_way.popleft()[1]

    def _require_followers(self) -> None:
        for name, follower in self._followers.items():
            if follower.heard and follower.heard.error:
                raise CarlaSyncError(follower.heard.error)
            if not follower.announcer_is_present():
                raise CarlaSyncError(f"The {name} node is gone; see its output for the cause.")
