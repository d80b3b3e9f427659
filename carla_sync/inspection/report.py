"""A bag's health report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from carla_sync.alignment.misalignment import check_mounts
from carla_sync.bags.bag import Bag
from carla_sync.dataset.selection import lidars, packets_advice
from carla_sync.inspection.clocks import ClockComparison
from carla_sync.inspection.contents import examine
from carla_sync.inspection.findings import Finding, error, warning
from carla_sync.inspection.timing import TopicTiming
from carla_sync.messages.kinds import Kind
from carla_sync.sync.clocks import Times
from carla_sync.sync.statistics import gap_summary_ms

Report = dict[str, Any]


class Inspection:
    """`report` is the JSON document; the rest is for the plots."""

    def __init__(self, bag: Bag, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self.timings = [TopicTiming(bag, topic) for topic in bag.topics.values()]
        filled = [t for t in self.timings if len(t.topic)]
        # A latched message may be logged at time zero, long before the rest.
        running = [t for t in filled if len(t.topic) > 1] or filled
        self.start_ns = min((int(t.topic.arrival_ns[0]) for t in running), default=0)
        self.end_ns = max((int(t.topic.arrival_ns[-1]) for t in running), default=0)
        lidar_names = [topic.name for topic in lidars(bag, bag.of_kind(Kind.CLOUD))]
        stamped = [t for t in filled if t.is_sensor and t.is_stamped]
        sensors = _reference_first(bag, stamped, lidar_names)
        self.clocks = ClockComparison(sensors) if sensors else None
        self.pair_gaps_ns: dict[str, Times] = {}
        # Captions with JPEG files, drawn only for a page.
        self.overlays: Sequence[tuple[str, bytes]] = ()
        self.why_no_overlays = ""

        topics = {timing.name: timing.figures() for timing in self.timings}
        findings = [*_bag_findings(bag), *(f for t in filled for f in t.findings(self.start_ns))]
        if self.clocks:
            findings += self.clocks.findings()
            for sensor in sensors:
                drift = self.clocks.drifts[sensor.name]
                topics[sensor.name]["drift_ppm"] = drift and drift.parts_per_billion / 1e3
            for sensor in sensors[1:]:
                gaps_ns = self.pair_gaps_ns[sensor.name] = self.clocks.pair_gaps_ns(sensor)
                topics[sensor.name]["gap_to_reference"] = gap_summary_ms(abs(gaps_ns).tolist())
        for name, tally in examine(bag, on_progress).items():
            topics[name] |= tally.figures()
            findings += tally.findings()
        lidar = next(iter([s.name for s in sensors if s.name in lidar_names] or lidar_names), None)
        mounts = check_mounts(bag, lidar, self.start_ns)
        findings += [mount.finding for mount in mounts.values() if mount.finding]
        self.report: Report = {
            "bag": str(bag.path),
            "duration_s": (self.end_ns - self.start_ns) / 1e9,
            "messages": sum(len(topic) for topic in bag.topics.values()),
            "reference": sensors[0].name if sensors else None,
            "suggested_threshold_ms": self.clocks and self.clocks.suggested_threshold_ms(),
            "topics": topics,
            "mounts": {
                camera: {"state": mount.state, "lidar": lidar, "reason": mount.reason}
                for camera, mount in mounts.items()
            },
            "findings": sorted(findings, key=lambda finding: finding["severity"] != "error"),
        }


def _reference_first(
    bag: Bag, sensors: list[TopicTiming], lidar_names: list[str]
) -> list[TopicTiming]:
    recorded = bag.sidecar["sync"]["reference"] if bag.sidecar else None
    return sorted(
        sensors,
        key=lambda s: (s.name != recorded, s.name not in lidar_names, s.topic.kind != Kind.IMAGE),
    )


def _bag_findings(bag: Bag) -> Iterator[Finding]:
    fix = "Every complete message was read; copy the bag again if the original is whole"
    if bag.path.is_dir() and any(bag.path.glob("*.mcap")):
        fix += ", or run `carla-sync recover` to make it playable"
    for loss in bag.losses:
        yield error("truncated", None, f"{loss}. {fix}.")
    if not any(len(topic) for topic in bag.topics.values()):
        yield error("empty", None, "The bag has no messages; check the recorder's topics and QoS.")
    if not bag.of_kind(Kind.CLOUD):
        for topic in bag.of_kind(Kind.PACKETS):
            if "imu" not in topic.name:
                yield warning("packets-only", topic.name, packets_advice(topic))
