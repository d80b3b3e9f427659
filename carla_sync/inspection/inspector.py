"""Runs every check on a bag, and gathers the results in its report."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from carla_sync.alignment.drift import MountCheck, check_mounts
from carla_sync.bags.bag import Bag
from carla_sync.dataset.cameras.projection import ProjectionOptions
from carla_sync.dataset.catalogue import SENSOR_KINDS, Catalogue, Role, Stream, find_stream
from carla_sync.dataset.checks.findings import Finding, error, info, warning
from carla_sync.dataset.matching_options import Matching, threshold_ns
from carla_sync.dataset.streams import NO_SENSOR, Origin, is_fixed
from carla_sync.files.text import counted
from carla_sync.inspection.clocks import ClockComparison
from carla_sync.inspection.cloud_statistics import CloudStatistics
from carla_sync.inspection.report import BagReport, TopicReport
from carla_sync.inspection.sensor_checks import sensor_findings
from carla_sync.inspection.timing import TopicTiming
from carla_sync.inspection.value_statistics import (
    ImageStatistics,
    SampleStatistics,
    ValueStatistics,
)
from carla_sync.messages.kinds import Kind
from carla_sync.recording.sidecar import PAUSED
from carla_sync.runtime import Progress
from carla_sync.sync.clocks import Times
from carla_sync.sync.statistics import Gaps

# How many of a sensor's messages, spread over the bag, are examined in depth.
_IN_DEPTH = {Kind.IMAGE: 30, Kind.CLOUD: 30, Kind.SAMPLE: 5000}


class Inspection:
    """Inspects a bag. `report` holds the result, and the other attributes feed the HTML page.

    Every topic is reported as recorded. `matching` and `projection` only choose the reference, and
    how the sensors are checked.
    """

    def __init__(
        self,
        bag: Bag,
        matching: Matching,
        projection: ProjectionOptions,
        on_progress: Progress = lambda _: None,
        *,
        check: bool = True,
    ) -> None:
        """Runs the checks. `check=False` skips the search for camera calibration errors."""
        self.bag, self.matching, self.projection = bag, matching, projection
        self.catalogue = catalogue = Catalogue(bag)
        streams = catalogue.streams.values()
        for name in (
            *matching.topics,
            *matching.optional,
            *matching.offsets_ns,
            *matching.receive_time,
            *projection.cameras,
        ):
            find_stream(streams, name)  # refuse a mistyped name now, or later checks would hide it
        # By image topic, the encoding that replaces the one it declares.
        self.encodings = {
            find_stream(streams, n).topic: text for n, text in matching.encodings.items()
        }

        self.timings = [TopicTiming(catalogue, topic) for topic in bag.topics.values()]
        filled = [t for t in self.timings if len(t.topic)]
        # A latched message may be logged at time zero, long before the rest.
        running = [t for t in filled if len(t.topic) > 1] or filled
        self.start_ns = min((int(t.topic.arrival_ns[0]) for t in running), default=0)
        end_ns = max((int(t.topic.arrival_ns[-1]) for t in running), default=0)
        topics = {timing.name: timing.report() for timing in self.timings}
        findings = [
            *_bag_findings(catalogue),
            *_pause_findings(catalogue, self.start_ns),
            *(f for t in filled for f in t.findings(self.start_ns)),
        ]

        stamped = [t for t in filled if t.is_sensor and t.is_stamped]
        sensors = _reference_first(catalogue, matching, stamped)
        self.clocks = ClockComparison(sensors) if sensors else None
        self.pair_gaps_ns: dict[str, Times] = {}
        if self.clocks:
            findings += self.clocks.findings()
            findings += self.clocks.late_cameras(threshold_ns(catalogue, matching))
            for name, drift in self.clocks.drifts.items():
                topics[name].drift_ppm = drift.parts_per_billion / 1e3 if drift else None
            for sensor in sensors[1:]:
                gaps_ns = self.pair_gaps_ns[sensor.name] = self.clocks.pair_gaps_ns(sensor)
                topics[sensor.name].gap_to_reference = Gaps.of(abs(gaps_ns).tolist())

        statistics = {
            stream.topic: _statistics(catalogue, stream, topics[stream.topic], self.encodings)
            for stream in catalogue.of_kind(*SENSOR_KINDS)
            if stream.origin not in NO_SENSOR
            # image_transport sends empty messages on the transports that cannot hold an image.
            if not (stream.origin and stream.topic in catalogue.undecodable)
        }
        # No command reads a sensor's secondary topic unless it is named, and a filter may rightly
        # leave such a topic empty.
        copies = {s.topic for s in streams if s.origin is Origin.COPY} - {
            s.name for s in sensors[:1]
        }
        findings += (
            f for f in _examine(catalogue, statistics, on_progress) if f.topic not in copies
        )
        findings += sensor_findings(catalogue, matching, projection)
        mounts = check_mounts(catalogue, matching, projection, self.start_ns, skip=not check)
        findings += _mount_findings(mounts)
        suggested_ms = self.clocks.suggested_threshold_ms() if self.clocks else None
        self.report = BagReport(
            bag=str(bag.path),
            duration_s=(end_ns - self.start_ns) / 1e9,
            messages=sum(map(len, bag.topics.values())),
            reference=sensors[0].name if sensors else None,
            suggested_threshold_ms=suggested_ms,
            needs_threshold=self._gains_frames(threshold_ns(catalogue, matching), suggested_ms),
            topics=topics,
            mounts=mounts,
            findings=sorted(findings, key=lambda finding: finding.severity != "error"),
        )

    def _gains_frames(self, threshold_ns: int, suggested_ms: int | None) -> bool:
        """Says whether the suggested threshold would put more images or clouds into synchronised
        frames."""
        return any(
            ((threshold_ns < abs(gaps_ns)) & (abs(gaps_ns) <= (suggested_ms or 0) * 10**6)).any()
            for name, gaps_ns in self.pair_gaps_ns.items()
            if self.bag.topics[name].kind is not Kind.SAMPLE
        )


def _reference_first(
    catalogue: Catalogue, matching: Matching, sensors: Sequence[TopicTiming]
) -> list[TopicTiming]:
    """Sorts the sensors so that the reference topic, which the others are synchronised to, comes
    first. If several could be the reference, it takes the first rather than raise an error, so that
    the user still gets a report."""
    chosen = catalogue.sidecar.sync.reference if catalogue.sidecar else None
    if matching.reference is not None:
        chosen = find_stream(catalogue.streams.values(), matching.reference).topic
    seeing = catalogue.of_kind(Kind.IMAGE, Kind.CLOUD)
    fixed = [stream for stream in seeing if is_fixed(stream, catalogue.sidecar)]

    def rank(sensor: TopicTiming) -> tuple[bool, ...]:
        stream = catalogue.streams[sensor.name]
        is_image = stream.kind is Kind.IMAGE
        return (
            sensor.name == chosen,
            stream not in fixed or fixed == seeing,
            stream.role is Role.LIDAR,
            stream.origin is None,
            stream.role is Role.COLOUR,
            is_image,
        )

    return sorted(sensors, key=rank, reverse=True)


def _statistics(
    catalogue: Catalogue, stream: Stream, report: TopicReport, encodings: Mapping[str, str]
) -> ValueStatistics:
    if stream.kind is Kind.IMAGE:
        return ImageStatistics(catalogue, stream, report, encodings.get(stream.topic))
    kind = CloudStatistics if stream.kind is Kind.CLOUD else SampleStatistics
    return kind(catalogue, stream, report)


def _examine(
    catalogue: Catalogue, statistics: Mapping[str, ValueStatistics], on_progress: Progress
) -> Iterator[Finding]:
    """Decodes every cloud and a sample of the other messages, and yields the findings. It reads in
    recorded order, so that nothing is decompressed twice."""
    visits = []
    for name in statistics:
        topic, kind = catalogue.bag.topics[name], catalogue.streams[name].kind
        spread = set(np.linspace(0, len(topic) - 1, _IN_DEPTH[kind]).astype(int).tolist())
        numbers = range(len(topic)) if kind is Kind.CLOUD else spread
        visits += [(int(topic.arrival_ns[n]), topic.name, n, n in spread) for n in numbers]
    for done, (_, name, number, in_depth) in enumerate(sorted(visits)):
        statistics[name].add(number, in_depth=in_depth)
        on_progress(done / len(visits))
    for sensor in statistics.values():
        yield from sensor.finish()


def _bag_findings(catalogue: Catalogue) -> Iterator[Finding]:
    bag = catalogue.bag
    fix = "Every complete message was read; copy the bag again if the original is whole"
    if bag.path.is_dir() and any(bag.path.glob("*.mcap")):
        fix += ", or run `carla-sync recover` to make it playable"
    for loss in bag.losses:
        yield error("truncated", None, f"{loss}. {fix}.")
    for name, note in bag.repeat_notes.items():
        yield info(note.code, name, note.sentence, count=bag.topics[name].repeats)
    if not any(len(topic) for topic in bag.topics.values()):
        yield error("empty", None, "The bag has no messages; check the recorder's topics and QoS.")
    for topic, note in catalogue.unread.items():
        yield warning(note.code, topic, note.sentence)


def _pause_findings(catalogue: Catalogue, start_ns: int) -> Iterator[Finding]:
    if (sidecar := catalogue.sidecar) and (pauses := sidecar.pauses):
        at_s = max(pauses[0].after_ns - start_ns, 0) / 1e9
        skipped = sum(account.left_out.get(PAUSED, 0) for account in sidecar.topics.values())
        times = "once," if len(pauses) == 1 else f"{len(pauses):,} times, first"
        message = (
            f"The recorder was paused {times} {at_s:,.1f} s into the bag. It skipped "
            f"{counted(skipped, 'message')}, and skipped messages do not count as missing."
        )
        yield info("paused", None, message, count=len(pauses), at_s=round(at_s, 3))


def _mount_findings(mounts: Mapping[str, MountCheck]) -> Iterator[Finding]:
    for camera, check in mounts.items():
        if drift := check.drift:
            found = error if drift.motion_compensated else warning
            yield found("misaligned", camera, check.reason, **drift.document())
