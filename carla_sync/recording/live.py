"""A recording of topics that others publish: they come and go, and nobody says what was sent."""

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

# Their stamps come at a steady rate, and so show what is missing. So do those of a matched topic.
PERIODIC_KINDS = (Kind.IMAGE, Kind.CLOUD, Kind.SAMPLE, Kind.INTRINSICS, Kind.VIDEO)
_MOST_GAPS_LISTED = 1000


class _Heard:
    """One topic's stamps, those of a pause too, and the time into the recording of each."""

    def __init__(self, topic: PlannedTopic, number: int, since_ns: int) -> None:
        self.topic, self.number, self.since_ns = topic, number, since_ns
        self.stamps_ns, self.elapsed_ns = array("q"), array("q")
        self.malformed = 0

    @property
    def timing(self) -> Timing:
        return Timing(self.stamps_ns, self.elapsed_ns)


class ArrivalLog:
    """When each live topic was heard, which shows what never arrived."""

    def __init__(self) -> None:
        self.topics: dict[str, _Heard] = {}
        self.newest_ns = 0
        self._elapsed_ns = 0

    def elapsed_ns(self, now_ns: int) -> int:
        """Only forward steps count, so that a looping /clock cannot undo a duration."""
        return self._elapsed_ns + max(now_ns - (self.newest_ns or now_ns), 0)

    def add_topic(self, topic: PlannedTopic, listened_ns: int) -> None:
        """`listened_ns` is how long it has been subscribed to."""
        self.topics[topic.name] = _Heard(topic, len(self.topics), self._elapsed_ns - listened_ns)

    def hear(self, topic: str, log_time_ns: int, stamp_ns: int | None) -> None:
        """`stamp_ns` is the header's, for a topic that has a rate."""
        self._elapsed_ns, self.newest_ns = self.elapsed_ns(log_time_ns), log_time_ns
        if stamp_ns is not None:
            self.topics[topic].stamps_ns.append(stamp_ns)
            self.topics[topic].elapsed_ns.append(self._elapsed_ns)

    def check(self, topic: str, data: bytes) -> None:
        heard = self.topics[topic]
        heard.malformed += _is_malformed(heard.topic.type, data)

    def count_losses(
        self, report: RunReport, reference: str, end_ns: int, lost: Mapping[str, Reported]
    ) -> None:
        """Into the report. `end_ns` is the time into the recording, and `lost` is what the
        middleware counted."""
        gaps = {}
        for name, heard in self.topics.items():
            found, reported = self._losses(heard, end_ns), lost.get(name, Reported())
            if reported.before_first > found.gaps[0]:
                found.gaps[0] = reported.before_first
            at_the_end = 0 if found.silent_after_ns is None else found.gaps[found.silent_after_ns]
            known = max(found.known, reported.total)
            missing = max(found.gaps.total(), known, reported.before_last + at_the_end)
            report.left_out[name] = {NEVER_ARRIVED: missing}
            report.remarks[name] = +Counter(estimated=missing - known, malformed=heard.malformed)
            if found.gaps:
                gaps[name] = _listed(found)
        if estimated := report.remarks.get(reference, {}).get("estimated"):
            report.remarks[topics.FRAMES] = {"estimated": estimated}
        report.about.gaps = gaps

    def _losses(self, heard: _Heard, end_ns: int) -> Losses:
        info = self.topics.get(topics.camera_info_beside(heard.topic.name))
        if info and heard.topic.type in cdr.PICTURES:
            return losses.count_from_paired_topic(heard.timing, info.timing, heard.since_ns, end_ns)
        return losses.estimate(heard.timing, end_ns)


class LiveRecording(Recording):
    """A recording to which topics can be added. Its table describes it under the last plan."""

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
        """Earlier frames are matched again at the end: to do it now would hold up the recorder."""
        if sync != self._plan.sync:
            self.restart_table(sync)
            self._is_table_partial = bool(self._numbers)

    def receive(self, message: Message, stamp_ns: int | None, *, is_paused: bool = False) -> None:
        """The message has its log time. `stamp_ns` is its header's, for a topic that has a rate."""
        if planned := self._planned.get(message.topic):  # the bridge counts its own topics
            if is_paused and not planned.latched:
                self.skip(message.topic)
            elif planned.clock:
                self.add(message._replace(stamp_ns=cdr.peek_stamp_ns(message.data)))
            else:
                self.add(message)
            return
        heard = self.log.topics[message.topic]
        self.log.hear(message.topic, message.stamp_ns, stamp_ns)
        if is_paused and not heard.topic.latched:  # the rest of the bag needs what is latched
            self.skip(message.topic)
            return
        self.add(message)
        self.log.check(message.topic, message.data)
        if stamp_ns is not None:
            self._numbers.append(heard.number)
            self._stamps_ns.append(stamp_ns)

    def finish(self, report: RunReport, end_ns: int, lost: Mapping[str, Reported]) -> Sidecar:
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


def _listed(found: Losses) -> list[StreamGap]:
    """The first gaps, and the silence at the end."""
    counts = dict(found.gaps)
    last = []
    if (after_ns := found.silent_after_ns) in counts:
        last = [StreamGap(after_stamp_ns=after_ns, missing=counts.pop(after_ns), to_the_end=True)]
    first = sorted(counts.items())[:_MOST_GAPS_LISTED]
    return [StreamGap(after_stamp_ns=ns, missing=count) for ns, count in first] + last


def _is_malformed(type_name: str, data: bytes) -> bool:
    """By sizes alone, since there is no time to decode."""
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
