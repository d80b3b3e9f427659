"""Simulated time: how fast it may pass, and who tells it on /clock."""

import math
import time
from collections.abc import Callable

from builtin_interfaces.msg import Time
from rclpy.node import Node
from rosgraph_msgs.msg import Clock

from carla_sync.errors import BadInputError

CLOCK = "/clock"
# A tick with images takes longer than one without, which may make up for it by this much.
_CATCH_UP_S = 0.1
_NAP_S = 0.05
_RIVAL_CHECK_S = 0.2


def parse_speed(name: str, given: object) -> float:
    """Simulated seconds a second."""
    try:
        speed = math.inf if given == "max" else float(str(given))
    except ValueError:
        speed = math.nan
    if not speed > 0:
        raise BadInputError(f"Bad {name} {given!r}; give a number above 0, or max.")
    return speed


class Pacer:
    def __init__(self, attend: Callable[[], None]) -> None:
        self._attend = attend
        self._last_ns: int | None = None
        self._released_s = 0.0

    def wait_for(self, time_ns: int, speed: Callable[[], float]) -> None:
        """Until this simulated time is due. The speed may change meanwhile."""
        if self._last_ns is None:
            self._last_ns, self._released_s = time_ns, time.monotonic()
        step_s, self._last_ns = max(time_ns - self._last_ns, 0) / 1e9, time_ns
        while (due_s := self._released_s + step_s / speed()) > (now_s := time.monotonic()):
            time.sleep(min(due_s - now_s, _NAP_S))
            self._attend()
        self._released_s = max(due_s, now_s - _CATCH_UP_S)


class ClockPublisher:
    """Each run has `clock` in its namespace. One in a namespace also has /clock if nobody else
    does, and gives it up to a rival with a namespace that sorts first, as the root does."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._own = node.create_publisher(Clock, "clock", 10)
        self._shared = None
        self._check_due_s = 0.0
        if self._own.topic_name == CLOCK:
            return
        if node.count_publishers(CLOCK):
            self._say_yielded()
        else:
            self._shared = node.create_publisher(Clock, CLOCK, 10)

    def publish(self, time_ns: int) -> None:
        seconds, nanoseconds = divmod(time_ns, 1_000_000_000)
        message = Clock(clock=Time(sec=seconds, nanosec=nanoseconds))
        self._own.publish(message)
        if self._shared and time.monotonic() > self._check_due_s:
            self._check_due_s = time.monotonic() + _RIVAL_CHECK_S
            self._yield_to_rivals()
        if self._shared:
            self._shared.publish(message)

    def _yield_to_rivals(self) -> None:
        offers = self._node.get_publishers_info_by_topic(CLOCK)
        if any(offer.node_namespace < self._node.get_namespace() for offer in offers):
            self._node.destroy_publisher(self._shared)
            self._shared = None
            self._say_yielded()

    def _say_yielded(self) -> None:
        self._node.get_logger().info(
            f"Another node has {CLOCK}; this run's time is on {self._own.topic_name}."
        )
