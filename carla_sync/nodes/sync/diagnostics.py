"""Publishes each sensor topic's rate, clock offset and synchronisation counts on /diagnostics."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from carla_sync.messages import cdr
from carla_sync.messages.status import OK, WARN, Status, encode_statuses
from carla_sync.nodes.base import BaseNode
from carla_sync.recording.plan import SyncPlan
from carla_sync.sync.clocks import SAME_CLOCK_NS
from carla_sync.sync.health import Health, HealthMonitor
from carla_sync.sync.synchroniser import Synchroniser

_EVERY_S = 1.0
_COUNTED = ("received", "unmatched", "late", "duplicate", "evicted", "jumps")


class StreamDiagnostics:
    def __init__(self, node: BaseNode, undecodable: Counter[str]) -> None:
        # The sync node keeps this up to date. It is 0 while the time is not known.
        self.now_ns = 0
        self._monitor = HealthMonitor()
        self._undecodable = undecodable
        self._synchroniser: Synchroniser | None = None
        self._earlier_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._offsets_ns: Mapping[str, int] = {}
        self._max_gaps_ns: dict[str, int] = {}
        self._warned: set[str] = set()
        self._logger = node.get_logger()
        self._publisher = node.advertise(cdr.DIAGNOSTICS, "/diagnostics", 10)
        node.every(_EVERY_S, self._publish)

    def watch(
        self, sync: SyncPlan, synchroniser: Synchroniser, rates_hz: Mapping[str, float]
    ) -> None:
        """Sets the topics to report on from now on. A topic that was already reported on keeps its
        counts."""
        self._monitor.watch({name: rates_hz.get(name) for name in sync.streams}, sync.reference)
        self._offsets_ns = sync.offsets_ns
        for stream, counts in self._synchroniser.counts().items() if self._synchroniser else ():
            self._earlier_counts[stream] += counts
        self._synchroniser = synchroniser

    def saw_message(self, stream: str, stamp_ns: int, receive_ns: int) -> None:
        self._monitor.add(stream, stamp_ns + self._offsets_ns.get(stream, 0), receive_ns)

    def saw_gaps(self, gaps_ns: Mapping[str, int]) -> None:
        for stream, gap_ns in gaps_ns.items():
            self._max_gaps_ns[stream] = max(self._max_gaps_ns.get(stream, 0), gap_ns)

    def _publish(self) -> None:
        if not ((now_ns := self.now_ns) and self._synchroniser):
            return
        statuses = []
        for stream, health in self._monitor.check(now_ns).items():
            gap_ns = self._max_gaps_ns.pop(stream, None)
            figures = health._asdict() | {"max_gap_ms": gap_ns and gap_ns / 1e6}
            values = {k: round(v, 6) for k, v in figures.items() if isinstance(v, int | float)}
            counts = self._earlier_counts[stream] + self._synchroniser.counts()[stream]
            values |= {key: counts[key] for key in _COUNTED}
            values["undecodable"] = self._undecodable[stream]
            message = "; ".join(health.problems)
            statuses.append(
                Status(f"sync: {stream}", values, WARN if message else OK, message or "OK")
            )
            if message and stream not in self._warned:
                self._logger.warning(f"{stream}: {message}.{self._advice(stream, health)}")
            (self._warned.add if message else self._warned.discard)(stream)
        if statuses:
            self._publisher.publish(encode_statuses(now_ns, "", statuses))

    def _advice(self, stream: str, health: Health) -> str:
        if health.offset_s is None or abs(health.offset_s) * 1e9 <= SAME_CLOCK_NS:
            return ""
        offset_s = self._offsets_ns.get(stream, 0) / 1e9 - health.offset_s
        return f" Going by arrival times, offsets:={stream}={offset_s:.3f} would synchronise it."
