"""/diagnostics: one status per stream, once a second."""

from collections.abc import Callable

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.node import Node

from carla_sync.messages.status import OK, WARN, Status, encode_statuses
from carla_sync.recording.plan import RunPlan
from carla_sync.sync.health import HealthMonitor
from carla_sync.sync.synchroniser import Frame, Synchroniser

_EVERY_S = 1.0
_COUNTED = ("received", "unmatched", "late", "duplicate", "evicted", "jumps")


class Diagnostics:
    def __init__(
        self, node: Node, plan: RunPlan, synchroniser: Synchroniser, now_ns: Callable[[], int]
    ) -> None:
        rates_hz = {topic.name: topic.rate_hz or None for topic in plan.topics}
        streams = plan.sync.streams
        self._monitor = HealthMonitor(
            {name: rates_hz[name] for name in streams}, plan.sync.reference
        )
        self._synchroniser = synchroniser
        self._now_ns = now_ns
        self._max_gaps_ns: dict[str, int] = {}
        self._warned: set[str] = set()
        self._logger = node.get_logger()
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        node.create_timer(_EVERY_S, self._publish, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def saw_message(self, stream: str, stamp_ns: int, receive_ns: int) -> None:
        self._monitor.add(stream, stamp_ns, receive_ns)

    def saw_frame(self, frame: Frame) -> None:
        for stream, stamp_ns in frame.stamps_ns.items():
            gap_ns = abs(stamp_ns - frame.reference_stamp_ns)
            self._max_gaps_ns[stream] = max(self._max_gaps_ns.get(stream, 0), gap_ns)

    def _publish(self) -> None:
        now_ns = self._now_ns()
        if not now_ns:
            return
        counts, statuses = self._synchroniser.counts(), []
        for stream, health in self._monitor.check(now_ns).items():
            gap_ns = self._max_gaps_ns.pop(stream, None)
            figures = health._asdict() | {"max_gap_ms": gap_ns and gap_ns / 1e6}
            values = {k: round(v, 6) for k, v in figures.items() if isinstance(v, int | float)}
            values |= {key: counts[stream][key] for key in _COUNTED}
            message = "; ".join(health.problems)
            statuses.append(
                Status(f"sync: {stream}", values, WARN if message else OK, message or "OK")
            )
            if message and stream not in self._warned:
                self._logger.warning(f"{stream}: {message}.")
            (self._warned.add if message else self._warned.discard)(stream)
        self._publisher.publish(encode_statuses(now_ns, "", statuses))
