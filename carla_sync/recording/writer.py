"""Writes a recording's bag, sync_timestamps.csv and metadata.json, and keeps the three
consistent."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from carla_sync import __version__
from carla_sync.errors import CarlaSyncError
from carla_sync.files.output import claimed, free_bytes, require_new_folder
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.status import encode_frame
from carla_sync.recording import sidecar, sync_table
from carla_sync.recording.frame_gate import FrameGate
from carla_sync.recording.plan import PlannedTopic, RunPlan, RunReport, SyncPlan
from carla_sync.recording.rosbag2_metadata import channel_for, joined
from carla_sync.recording.sidecar import Pause, Sidecar, SyncSummary, TopicAccount
from carla_sync.recording.split_bag import OpenStorage, SplitBag, compression_used
from carla_sync.sync.synchroniser import MatchedFrame

log = logging.getLogger(__name__)

_THEN_RECOVER = "Then run `carla-sync recover` on the folder."


class Recording:
    """Writes one recording to a new folder, synchronises its sensors by timestamp, and counts every
    message."""

    def __init__(self, folder: Path, plan: RunPlan, open_storage: OpenStorage) -> None:
        require_new_folder(folder)
        _warn_if_too_large(folder, plan)
        cdr.prepare([cdr.DIAGNOSTICS, cdr.TF])
        self._folder = folder
        self._plan = plan
        self._synchroniser = plan.sync.synchroniser()
        self._topics = recorded_topics(plan)
        self._skewed = {topic.name: topic for topic in self._topics if topic.clock}
        self._received: Counter[str] = Counter()
        self._paused: Counter[str] = Counter()
        self._failure: str | None = None
        self._held = ExitStack()
        self._updates = ThreadPoolExecutor(1)
        self._update: Future[None] | None = None
        gated = [t.name for t in plan.topics if t.is_large] if plan.storage.keep == "frames" else []
        self._gate = FrameGate(plan.sync, gated)
        channels = [channel_for(t.name, t.type, latched=t.latched) for t in self._topics]
        try:
            self._held.enter_context(claimed(folder))
            self._table = sync_table.SyncTable(folder / sync_table.FILE_NAME, plan.sync)
            self._sidecar = Sidecar(
                format_version=sidecar.FORMAT_VERSION,
                status="recording",
                reason=None,
                recorder_version=__version__,
                recording_duration_sec=None,
                compression=compression_used(plan.storage, open_storage),
                storage=open_storage.storage,
                topics={topic.name: _opening_account(topic) for topic in self._topics},
                sync=self._table.summary(),
                **plan.about.document(),
            )
            sidecar.write_sidecar(folder, self._sidecar)
            self._bag = SplitBag(folder, channels, plan.storage, open_storage)
        except OSError as error:
            raise CarlaSyncError(self._cannot_write(error)) from None

    def add(self, message: Message) -> None:
        """Stores a message, and any synchronised frames that it completes. Its header stamp is used
        to synchronise it, and its `stamp_ns` is its log time. After an error, call only `close`."""
        self._received[message.topic] += 1
        with self._writing():
            self._write(self._gate.add_message(message))
        if message.topic in self._plan.sync.streams:
            try:
                stamp_ns = cdr.peek_stamp_ns(message.data)
            except cdr.MALFORMED:
                return  # a driver's bad message is stored as it is
            self._add_frames(self._synchroniser.add(message.topic, stamp_ns, message.stamp_ns))

    def skip(self, topic: str) -> None:
        """Counts a message that arrived during a pause, without storing it."""
        self._received[topic] += 1
        self._paused[topic] += 1
        if topic == self._plan.sync.reference:
            self.skip(topics.FRAMES)

    def add_topic(self, topic: PlannedTopic) -> None:
        with self._writing():
            self._bag.add_channel(channel_for(topic.name, topic.type, latched=topic.latched))
            self._topics.append(topic)
            self._sidecar.topics[topic.name] = _opening_account(topic)
            self._update_sidecar()

    def restart_table(self, sync: SyncPlan, arrivals: Iterable[tuple[str, int]] = ()) -> None:
        """Restarts sync_timestamps.csv with new settings, and synchronises the given earlier
        messages again."""
        self._add_frames(self._synchroniser.flush())
        self._synchroniser = sync.synchroniser()
        with self._writing():
            self._table.restart(sync)
            self._plan = self._plan.model_copy(update={"sync": sync})
            self._sidecar.sync = self._table.summary()
            self._update_sidecar()
            self._table.add_matches(arrivals)

    def close(self, report: RunReport) -> Sidecar:
        """Finishes every file, and returns the contents of metadata.json. The status is `complete`
        only if the finished files agree with what was sent."""
        with suppress(CarlaSyncError):  # `_failure` keeps it for the sidecar
            self._add_frames(self._synchroniser.flush())
        self._updates.shutdown(cancel_futures=True)
        if self._failure:
            report = report.failed(self._failure)
        try:
            with closing(self._table):
                if self._received[topics.FRAMES] == self._received[self._plan.sync.reference]:
                    self._gate.discard_all()
                elif not self._failure:
                    self._write(self._gate.release_all())
                self._bag.close()
        except OSError as error:
            cause = report.failed(self._cannot_write(error)).reason
            reason = f"{cause} {_THEN_RECOVER}"
            report = report.model_copy(update={"status": "failed", "reason": reason})
        accounts = {topic.name: self._account(topic, report) for topic in self._topics}
        sync, stored = self._table.summary(), joined(self._bag.files)
        report = self._checked_report(report, accounts, sync)
        duration_s = self._sidecar.duration_s(stored.span_ns) if stored.counts else 0
        ending = {
            "status": report.status,
            "reason": report.reason,
            "recording_duration_sec": duration_s,
            **report.about.document(),
            "topics": accounts,
            "sync": sync,
        }
        self._sidecar = Sidecar.model_validate(self._sidecar.document() | ending)
        try:
            with self._held:
                sidecar.write_sidecar(self._folder, self._sidecar)
        except OSError as error:
            raise CarlaSyncError(f"{self._cannot_write(error)} {_THEN_RECOVER}") from None
        return self._sidecar

    def _add_frames(self, frames: Iterable[MatchedFrame]) -> None:
        reference = self._plan.sync.reference
        for frame in frames:
            self._received[topics.FRAMES] += 1
            data = encode_frame(frame, reference)
            with self._writing():
                self._write(self._gate.add_frame(frame))
                self._write([Message(topics.FRAMES, frame.payloads[reference], data)])
                self._table.add(frame)

    def _update_sidecar(self) -> None:
        """Rewrites metadata.json, so that `recover` finds it up to date. This runs in the
        background, since a busy disk can take long to sync the file, and live messages would be
        lost meanwhile."""
        if self._update:
            self._update.cancel()
        copy = self._sidecar.model_copy(update={"topics": dict(self._sidecar.topics)})
        self._update = self._updates.submit(sidecar.write_sidecar, self._folder, copy)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._cannot_write(error)
            raise CarlaSyncError(self._failure) from None

    def _write(self, messages: Iterable[Message]) -> None:
        for message in messages:
            topic = self._skewed.get(message.topic)
            log_time_ns = topic.log_time_ns(message.stamp_ns) if topic else message.stamp_ns
            self._bag.write(message._replace(stamp_ns=log_time_ns))

    def _checked_report(
        self, report: RunReport, accounts: Mapping[str, TopicAccount], sync: SyncSummary
    ) -> RunReport:
        """Returns the report, marked as failed if the message counts are wrong, if nothing was
        recorded, or if no synchronised frame is complete."""
        if lost := [name for name, one in accounts.items() if sidecar.NOT_STORED in one.left_out]:
            return report.failed(f"Messages on {', '.join(lost)} were sent but not stored.")
        if foreign := [name for name, sent in report.sent.items() if self._received[name] > sent]:
            return report.failed(f"Another node also published on {', '.join(foreign)}.")
        if not self._bag.written:
            return report.failed(f"Nothing was recorded. {report.reason or 'No message arrived.'}")
        if report.status == "complete" and not sync.frames:
            never = [name for name, found in sync.streams.items() if found.unmatched]
            return report.failed(
                "No frame is complete: the timestamps of "
                f"{', '.join(never) or 'the other streams'} were not within {sync.threshold_ms:g} "
                f"ms of those of {sync.reference}. Check their rates and clocks (`carla-sync "
                "inspect`), or raise threshold_ms. The bag is closed and can be read."
            )
        return report

    def _account(self, topic: PlannedTopic, report: RunReport) -> TopicAccount:
        name = topic.name
        source = self._plan.sync.reference if name == topics.FRAMES else name  # a frame for each
        sent = max(report.sent.get(source, 0), self._received[name])
        left_out = Counter(report.left_out.get(source, {}))
        due = sent + left_out.total()
        if report.status != "complete":
            left_out[sidecar.ENDED_EARLY] = max(topic.planned - due, 0)
        expected = due + left_out[sidecar.ENDED_EARLY] + self._bag.repeated[name]
        left_out[sidecar.NOT_IN_A_FRAME] = self._gate.left_out[name]
        left_out[sidecar.PAUSED] = self._paused[name]
        written = sum(file.counts[name] for file in self._bag.files)
        account = TopicAccount(type=topic.type, total=expected, kept=0)
        account = account.model_copy(update=report.remarks.get(name))
        return account.settled(written, left_out, sidecar.NOT_STORED)

    def _cannot_write(self, error: OSError) -> str:
        return (
            f"Cannot write to {self._folder} ({error.strerror}); free some space or check the disk."
        )


def recorded_topics(plan: RunPlan) -> list[PlannedTopic]:
    """Returns the run's topics, followed by the topic of synchronised frames that the recording
    adds."""
    frames = PlannedTopic(name=topics.FRAMES, type=cdr.DIAGNOSTICS, message_bytes=1000)
    for topic in plan.topics:
        if topic.name == plan.sync.reference:
            frames.rate_hz, frames.planned, frames.clock = topic.rate_hz, topic.planned, topic.clock
    return [*plan.topics, frames]


def _opening_account(topic: PlannedTopic) -> TopicAccount:
    return TopicAccount(type=topic.type, total=topic.planned, kept=0, left_out={})


def _warn_if_too_large(folder: Path, plan: RunPlan) -> None:
    needed = sum(topic.planned * topic.message_bytes for topic in plan.topics)
    if needed > (free := free_bytes(folder)):
        log.warning(
            "This run may not fit on the disk: it makes up to %.3g GB before compression, and %s "
            "has %.3g GB free. It will stop cleanly if the disk fills.",
            needed / 1e9,
            folder,
            free / 1e9,
        )


class Pauses:
    """Tracks the periods in which a recorder was paused. Any thread may set or clear `wanted`."""

    def __init__(self) -> None:
        self.wanted = threading.Event()
        self.spans: list[Pause] = []

    def follow(self, is_wanted: bool, newest_ns: int) -> None:
        """Starts a pause if `is_wanted`, and otherwise ends one. The change takes effect just after
        `newest_ns`, the latest log time so far, so that a tick's messages are all stored or all
        skipped."""
        is_paused = bool(self.spans) and self.spans[-1].until_ns is None
        if is_wanted and not is_paused:
            self.spans.append(Pause(after_ns=newest_ns, until_ns=None))
        elif is_paused and not is_wanted:
            self.spans[-1].until_ns = newest_ns

    def covers(self, time_ns: int) -> bool:
        """Says whether a log time falls within a pause."""
        return any(
            span.after_ns < time_ns and (span.until_ns is None or time_ns <= span.until_ns)
            for span in self.spans
        )
