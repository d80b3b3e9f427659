"""Records the topics of other nodes, such as sensor drivers. These topics can appear at any time,
and their publishers do not say how many messages they sent."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.kinds import Kind
from carla_sync.recording.plan import PlannedTopic, RunPlan, RunReport, SyncPlan
from carla_sync.recording.sidecar import NEVER_ARRIVED, Sidecar, StreamGap
from carla_sync.recording.split_bag import OpenStorage
from carla_sync.recording.writer import Recording
from carla_sync.sync import losses
from carla_sync.sync.clocks import Timing
from carla_sync.sync.losses import Losses, Reported

# These kinds have stamps at a steady rate, which shows what is missing. So does any matched topic.
PERIODIC_KINDS = (Kind.IMAGE, Kind.CLOUD, Kind.SAMPLE, Kind.INTRINSICS, Kind.VIDEO)
_MOST_GAPS_LISTED = 1000


class _TopicArrivals:
    """Holds one topic's header stamps, including those of messages that came while recording was
    paused, and the time into the recording at which each arrived."""

    def __init__(self, topic: PlannedTopic, number: int, since_ns: int) -> None:
        self.topic, self.number, self.since_ns = topic, number, since_ns
        self.stamps_ns, self.elapsed_ns = array("q"), array("q")
        self.malformed = 0

    @property
    def timing(self) -> Timing:
        return Timing(self.stamps_ns, self.elapsed_ns)


class ArrivalLog:
    """Logs when each live topic's messages arrived, in order to count those that never did."""

    def __init__(self) -> None:
        self.topics: dict[str, _TopicArrivals] = {}
        self.newest_ns = 0
        self._elapsed_ns = 0

    def elapsed_ns(self, now_ns: int) -> int:
        """Returns the time since the recording began. Only forward steps count, so a looping /clock
        cannot reduce it."""
        return self._elapsed_ns + max(now_ns - (self.newest_ns or now_ns), 0)

    def add_topic(self, topic: PlannedTopic, listened_ns: int) -> None:
        """Starts logging a topic, which has already been subscribed to for `listened_ns`."""
        self.topics[topic.name] = _TopicArrivals(
            topic, len(self.topics), self._elapsed_ns - listened_ns
        )

    def add_arrival(self, topic: str, log_time_ns: int, stamp_ns: int | None) -> None:
        """Logs one message's arrival. `stamp_ns` is its header stamp, or None for a topic with no
        steady rate."""
        self._elapsed_ns, self.newest_ns = self.elapsed_ns(log_time_ns), log_time_ns
        if stamp_ns is not None:
            self.topics[topic].stamps_ns.append(stamp_ns)
            self.topics[topic].elapsed_ns.append(self._elapsed_ns)

    def check(self, topic: str, data: bytes) -> None:
        """Counts a message as malformed if it is an image or cloud with too little data."""
        logged = self.topics[topic]
        logged.malformed += _is_malformed(logged.topic.type, data)

    def count_losses(
        self, report: RunReport, reference: str, end_ns: int, lost: Mapping[str, Reported]
    ) -> None:
        """Adds each topic's lost messages and gaps to the report. `end_ns` is the recording's
        length, and `lost` holds the losses that the middleware counted."""
        gaps = {}
        for name, logged in self.topics.items():
            found, reported = self._losses(logged, end_ns), lost.get(name, Reported())
            if reported.before_first > found.gaps[0]:
                found.gaps[0] = reported.before_first
            at_the_end = 0 if found.silent_after_ns is None else found.gaps[found.silent_after_ns]
            known = max(found.known, reported.total)
            missing = max(found.gaps.total(), known, reported.before_last + at_the_end)
            report.left_out[name] = {NEVER_ARRIVED: missing}
            report.remarks[name] = +Counter(estimated=missing - known, malformed=logged.malformed)
            if found.gaps:
                gaps[name] = _listed_gaps(found)
        if estimated := report.remarks.get(reference, {}).get("estimated"):
            report.remarks[topics.FRAMES] = {"estimated": estimated}
        report.about.gaps = gaps

    def _losses(self, logged: _TopicArrivals, end_ns: int) -> Losses:
        info = self.topics.get(topics.camera_info_beside(logged.topic.name))
        if info and logged.topic.type in cdr.PICTURES:
            return losses.count_from_paired_topic(
                logged.timing, info.timing, logged.since_ns, end_ns
            )
        return losses.estimate(logged.timing, end_ns)


class LiveRecording(Recording):
    """Writes a recording to which topics can be added while it runs. If a new topic changes the
    synchronisation settings, sync_timestamps.csv is rewritten with them at the end."""

    def __init__(self, folder: Path, plan: RunPlan, open_storage: OpenStorage) -> None:
        super().__init__(folder, plan, open_storage)
        self.log = ArrivalLog()
        self._planned = {topic.name: topic for topic in plan.topics}
        # Each stored message's topic and stamp, from which the table can be made again.
        self._numbers, self._stamps_ns = array("H"), array("q")
        self._is_table_partial = False

    def add_live_topic(self, topic: PlannedTopic, listened_ns: int) -> None:
        self.add_topic(topic)
        self.log.add_topic(topic, listened_ns)

    def replan(self, sync: SyncPlan) -> None:
        """Switches to new synchronisation settings. Earlier messages are synchronised again at the
        end, because doing it now would hold up the recorder."""
        if sync != self._plan.sync:
            self.restart_table(sync)
            self._is_table_partial = bool(self._numbers)

    def receive(self, message: Message, stamp_ns: int | None, *, is_paused: bool = False) -> None:
        """Stores a message, or counts it as skipped during a pause. The message carries its log
        time, and `stamp_ns` is its header stamp if the topic has a steady rate."""
        if planned := self._planned.get(message.topic):  # the bridge counts its own topics
            if is_paused and not planned.latched:
                self.skip(message.topic)
            elif planned.clock:
                self.add(message._replace(stamp_ns=cdr.peek_stamp_ns(message.data)))
            else:
                self.add(message)
            return
        logged = self.log.topics[message.topic]
        self.log.add_arrival(message.topic, message.stamp_ns, stamp_ns)
        if is_paused and not logged.topic.latched:  # the rest of the bag needs what is latched
            self.skip(message.topic)
            return
        self.add(message)
        self.log.check(message.topic, message.data)
        if stamp_ns is not None:
            self._numbers.append(logged.number)
            self._stamps_ns.append(stamp_ns)

    def finish(self, report: RunReport, end_ns: int, lost: Mapping[str, Reported]) -> Sidecar:
        """Completes the sync table, counts the lost messages and closes the recording."""
        if self._is_table_partial:
            with suppress(CarlaSyncError):  # the recording keeps its own failure for the sidecar
                self.restart_table(self._plan.sync, self._arrivals())
        self.log.count_losses(report, self._plan.sync.reference, end_ns, lost)
        if report.about.recording_duration_sec is None:
            report.about.recording_duration_sec = round(end_ns / 1e9, 6)
        return self.close(report)

    def _arrivals(self) -> Iterator[tuple[str, int]]:
        matched = {self.log.topics[name].number: name for name in self._plan.sync.streams}
        for number, stamp_ns in zip(self._numbers, self._stamps_ns, strict=True):
            if number in matched:
                yield matched[number], stamp_ns


def _listed_gaps(found: Losses) -> list[StreamGap]:
    """Returns the gaps in a topic's messages to list in metadata.json: the earliest ones, and any
    silence at the end."""
    counts = dict(found.gaps)
    last = []
    if (after_ns := found.silent_after_ns) in counts:
        last = [StreamGap(after_stamp_ns=after_ns, missing=counts.pop(after_ns), to_the_end=True)]
    first = sorted(counts.items())[:_MOST_GAPS_LISTED]
    return [StreamGap(after_stamp_ns=ns, missing=count) for ns, count in first] + last


def _is_malformed(type_name: str, data: bytes) -> bool:
    """Says whether an image or cloud has too little data. It checks only sizes, because decoding
    would be too slow."""
    if type_name not in (*cdr.PICTURES, cdr.POINT_CLOUD):
        return False
    try:
        message = cdr.deserialise(data, type_name)
    except cdr.MALFORMED:
        return True
    size = len(message.data)
    if type_name == cdr.COMPRESSED_IMAGE:
        return not size
    count = message.height * message.width
    if type_name == cdr.POINT_CLOUD:
        return bool(size < count * message.point_step)
    # Some drivers get the step wrong, and their images are whole.
    return bool(not 0 < count <= size or (size < message.height * message.step and size % count))
