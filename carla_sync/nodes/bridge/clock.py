"""Limits how fast simulated time passes, and publishes it on /clock."""

import math
import time
from collections.abc import Callable

from rclpy.publisher import Publisher
from rclpy.time import Time
from rosgraph_msgs.msg import Clock

from carla_sync.errors import BadInputError
from carla_sync.messages import cdr
from carla_sync.messages.topics import CLOCK
from carla_sync.nodes.base import BaseNode

# After a slow tick, such as one with images, the next ticks may catch up by this much.
_CATCH_UP_S = 0.1
_NAP_S = 0.05
_REPEAT_S = 0.2


def parse_speed(name: str, given: object) -> float:
    """Parses a real-time factor, which is a number above 0, or `max` for infinity."""
    try:
        speed = math.inf if given == "max" else float(str(given))
    except ValueError:
        speed = math.nan
    if not speed > 0:
        raise BadInputError(f"Bad {name} {given!r}; give a number above 0, or max.")
    return speed


class Pacer:
    """Sleeps so that simulated time does not exceed a real-time factor. `check` is called during
    each sleep, and can end it by raising."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._last_ns: int | None = None
        self._released_s = 0.0

    def wait_for(self, time_ns: int, speed: Callable[[], float]) -> None:
        """Sleeps until it is time for the tick at `time_ns`. `speed` returns the real-time factor,
        which may change during the sleep."""
        if self._last_ns is None:
            self._last_ns, self._released_s = time_ns, time.monotonic()
        step_s, self._last_ns = max(time_ns - self._last_ns, 0) / 1e9, time_ns
        while (due_s := self._released_s + step_s / speed()) > (now_s := time.monotonic()):
            time.sleep(min(due_s - now_s, _NAP_S))
            self._check()
        self._released_s = max(due_s, now_s - _CATCH_UP_S)


class ClockPublisher:
    """Publishes a run's time on `clock` in its namespace, and on /clock unless another publisher
    has priority there. Two clocks on /clock would make time step back and forth."""

    def __init__(self, node: BaseNode) -> None:
        self._node = node
        self._is_root = node.resolve_topic_name("clock") == CLOCK
        self._own: Publisher | None = None
        self._shared: Publisher | None = None
        self._time_ns = 0
        self._check_due_s = self._repeat_due_s = math.inf

    def start(self, time_ns: int, *, has_server: bool = False) -> None:
        """Creates the publishers. `has_server` says that the run has a CARLA server, whose own
        /clock tells the same time as ours and so may replace it."""
        self._has_server = has_server
        self._time_ns, self._check_due_s, self._repeat_due_s = time_ns, 0, 0
        if not self._is_root:
            self._own = self._node.advertise(cdr.CLOCK, "clock", 10)
        if self._node.count_publishers(CLOCK) and (self._own or self._has_other_clock()):
            self._log_clock_left_to_other()
        else:
            self._shared = self._node.advertise(cdr.CLOCK, CLOCK, 10)

    def publish(self, time_ns: int) -> None:
        now_s = time.monotonic()
        self._time_ns, self._repeat_due_s = time_ns, now_s + _REPEAT_S
        if now_s > self._check_due_s:
            self._check_due_s = now_s + _REPEAT_S
            self._follow_other_clocks()
        for publisher in filter(None, (self._own, self._shared)):
            publisher.publish(Clock(clock=Time(nanoseconds=time_ns).to_msg()))

    def repeat(self) -> None:
        """Publishes the current simulated time again while the run is waiting, so that a node that
        starts now gets it too."""
        if time.monotonic() > self._repeat_due_s:
            self.publish(self._time_ns)

    def _follow_other_clocks(self) -> None:
        if self._shared and self._has_other_clock():
            self._node.destroy_publisher(self._shared)
            self._shared = None
            self._log_clock_left_to_other()
        elif self._is_root and not (self._shared or self._has_other_clock()):
            self._shared = self._node.advertise(cdr.CLOCK, CLOCK, 10)

    def _has_other_clock(self) -> bool:
        """Says whether another publisher of /clock has priority. A run in a namespace gives way to
        a publisher whose namespace sorts first, such as the root namespace. A run in the root
        namespace gives way only to its own CARLA server, which publishes /clock if started with
        --ros2."""
        node, own = self._node, self._node.get_namespace()
        namespaces = [
            publisher.node_namespace
            for publisher in node.get_publishers_info_by_topic(CLOCK)
            if (publisher.node_name, publisher.node_namespace) != (node.get_name(), own)
        ]
        if not self._is_root:
            return any(name < own for name in namespaces)
        # A plain DDS program, as CARLA is, has no namespace at all.
        has_other = any(name == "/" or not name.startswith("/") for name in namespaces)
        if has_other and not self._has_server:
            message = f"Another node publishes {CLOCK} too, so time may jump; stop that node."
            node.get_logger().warning(message, once=True)
        return has_other and self._has_server

    def _log_clock_left_to_other(self) -> None:
        ours = f" This run's time is on {self._own.topic_name}." if self._own else ""
        self._node.get_logger().info(
            f"Another node publishes {CLOCK}, so this node does not.{ours}"
        )
