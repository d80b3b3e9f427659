"""A recording being made: the bag, the sync table and the sidecar, kept in agreement."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path

from carla_sync import __version__
from carla_sync.errors import CarlaSyncError
from carla_sync.files.output import free_bytes, hold, require_new_folder
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.status import decode_frame, encode_frame
from carla_sync.recording import sidecar, sync_table
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, RunReport, SyncPlan
from carla_sync.recording.rosbag2_metadata import channel_for, joined
from carla_sync.recording.sidecar import Sidecar, SyncSummary, TopicAccount
from carla_sync.recording.split_bag import OpenStorage, SplitBag
from carla_sync.sync.synchroniser import MatchedFrame

log = logging.getLogger(__name__)

_THEN_RECOVER = "Then run `carla-sync recover` on the folder."


class Recording:
    def __init__(self, folder: Path, plan: RunPlan, open_storage: OpenStorage) -> None:
        require_new_folder(folder)
        _warn_if_too_large(folder, plan)
        self._folder = folder
        self._plan = plan
        self._topics = recorded_topics(plan)
        self._received: Counter[str] = Counter()
        self._failure: str | None = None
        self._held = ExitStack()
        gated = [t.name for t in plan.topics if t.is_bulky] if plan.storage.keep == "frames" else []
        self._gate = FrameGate(plan.sync, gated)
        channels = [channel_for(t.name, t.type, latched=t.latched) for t in self._topics]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(hold(folder))
            self._table = sync_table.SyncTable(folder / sync_table.FILE_NAME, plan.sync)
            self._sidecar = Sidecar(
                format_version=sidecar.FORMAT_VERSION,
                status="recording",
                reason=None,
                recorder_version=__version__,
                recording_duration_sec=None,
                compression=plan.storage.compression,
                topics={
                    t.name: TopicAccount(type=t.type, total=t.planned, kept=0) for t in self._topics
                },
                sync=self._table.summary(),
                **plan.about.document(),
            )
            sidecar.write_sidecar(folder, self._sidecar)
            self._bag = SplitBag(folder, channels, plan.storage, open_storage)
        except OSError as error:
            raise CarlaSyncError(self._cannot_write(error)) from None

    def add(self, message: Message) -> None:
        """Store a message of the plan, or a frame. After an error, only `close` is left."""
        self._received[message.topic] += 1
        try:
            if message.topic == topics.FRAMES:
                frame = decode_frame(message.data)
                self._write(self._gate.add_frame(frame))
                self._bag.write(message)
                self._table.add(frame)
            else:
                self._write(self._gate.add_message(message))
        except OSError as error:
            self._failure = self._cannot_write(error)
            raise CarlaSyncError(self._failure) from None

    def close(self, report: RunReport) -> Sidecar:
        """Finish every file. The status is `complete` only if the finished files agree with
        what was sent."""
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
        report = self._judged(report, accounts, sync)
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

    def _write(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._bag.write(message)

    def _judged(
        self, report: RunReport, accounts: Mapping[str, TopicAccount], sync: SyncSummary
    ) -> RunReport:
        if lost := [name for name, one in accounts.items() if sidecar.NOT_STORED in one.left_out]:
            return report.failed(f"Messages on {', '.join(lost)} were sent but not stored.")
        if foreign := [name for name, sent in report.sent.items() if self._received[name] > sent]:
            return report.failed(f"Another node also published on {', '.join(foreign)}.")
        if not self._bag.written:
            return report.failed(f"Nothing was recorded. {report.reason or 'No message arrived.'}")
        if report.status == "complete" and not sync.frames:
            never = [name for name, found in sync.streams.items() if found.unmatched]
            return report.failed(
                f"No frame is complete: {', '.join(never) or 'the other streams'} did not match "
                f"{sync.reference} within {sync.threshold_ms:g} ms. Check their rates and clocks "
                "(`carla-sync inspect`), or raise the threshold."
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
        written = sum(file.counts[name] for file in self._bag.files)
        account = TopicAccount(type=topic.type, total=expected, kept=0)
        return account.settled(written, left_out, sidecar.NOT_STORED)

    def _cannot_write(self, error: OSError) -> str:
        return (
            f"Cannot write to {self._folder} ({error.strerror}); free some space or check the disk."
        )


def recorded_topics(plan: RunPlan) -> list[PlannedTopic]:
    reference = next(topic for topic in plan.topics if topic.name == plan.sync.reference)
    frames = {"name": topics.FRAMES, "type": cdr.DIAGNOSTICS, "message_bytes": 1000}
    return [*plan.topics, reference.model_copy(update=frames)]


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


class FrameGate:
    """Under `keep: frames`, holds back images and clouds until their frame is decided. A message
    may arrive before or after its frame. Each topic, and the frames, are in order."""

    def __init__(self, plan: SyncPlan, gated_topics: Iterable[str]) -> None:
        self._plan = plan
        self._held: dict[str, deque[Message]] = {topic: deque() for topic in gated_topics}
        self._wanted_ns: dict[str, set[int]] = {topic: set() for topic in self._held}
        # No later frame can use a message stamped before this.
        self._decided_ns = dict.fromkeys(self._held, 0)
        # Reference messages whose frames have yet to come.
        self._awaited_ns: deque[int] = deque()
        self._newest_frame_ns = -1
        self.left_out: Counter[str] = Counter()

    def add_message(self, message: Message) -> Iterator[Message]:
        if message.topic == self._plan.reference and message.stamp_ns > self._newest_frame_ns:
            self._awaited_ns.append(message.stamp_ns)
        if message.topic not in self._held:
            yield message
            return
        self._held[message.topic].append(message)
        # Between the frames of a slow reference, images that no frame can reach must not pile up.
        next_frame_ns = min([message.stamp_ns - MAX_LAG_NS, *islice(self._awaited_ns, 1)])
        reach_ns = next_frame_ns - self._plan.threshold_ns
        self._decided_ns[message.topic] = max(self._decided_ns[message.topic], reach_ns)
        yield from self._release(message.topic)

    def add_frame(self, frame: MatchedFrame) -> Iterator[Message]:
        stamps_ns = {self._plan.reference: frame.reference_stamp_ns, **frame.stamps_ns}
        self._newest_frame_ns = frame.reference_stamp_ns
        while self._awaited_ns and self._awaited_ns[0] <= self._newest_frame_ns:
            self._awaited_ns.popleft()
        for topic in self._held:
            stamp_ns = stamps_ns.get(topic)
            if stamp_ns is not None and frame.complete:
                self._wanted_ns[topic].add(stamp_ns)
            self._decided_ns[topic] = frame.reference_stamp_ns if stamp_ns is None else stamp_ns
            yield from self._release(topic)

    def release_all(self) -> Iterator[Message]:
        """For a run whose last frames never came: undecided is not unused."""
        for held in self._held.values():
            while held:
                yield held.popleft()

    def discard_all(self) -> None:
        for message in self.release_all():
            self.left_out[message.topic] += 1

    def _release(self, topic: str) -> Iterator[Message]:
        held, wanted_ns = self._held[topic], self._wanted_ns[topic]
        while held and (
            held[0].stamp_ns in wanted_ns or held[0].stamp_ns < self._decided_ns[topic]
        ):
            message = held.popleft()
            if message.stamp_ns in wanted_ns:
                yield message
            else:
                self.left_out[topic] += 1
            wanted_ns -= {stamp_ns for stamp_ns in wanted_ns if stamp_ns <= message.stamp_ns}


class MatchedRecording:
    """A recording that finds its own frames, where no sync node sends them."""

    def __init__(self, folder: Path, plan: RunPlan, open_storage: OpenStorage) -> None:
        self._recording = Recording(folder, plan, open_storage)
        self._synchroniser = plan.sync.synchroniser()
        self._reference = plan.sync.reference
        self._streams = set(plan.sync.streams)

    def add(self, message: Message) -> None:
        """A message is logged at the time that it is given, and matched by its header's stamp."""
        self._recording.add(message)
        if message.topic in self._streams:
            stamp_ns = cdr.peek_stamp_ns(message.data)
            self._record(self._synchroniser.add(message.topic, stamp_ns, message.stamp_ns))

    def close(self, report: RunReport) -> Sidecar:
        with suppress(CarlaSyncError):  # the recording keeps its own failure for the sidecar
            self._record(self._synchroniser.flush())
        return self._recording.close(report)

    def _record(self, frames: Iterable[MatchedFrame]) -> None:
        for frame in frames:
            data = encode_frame(frame, self._reference)
            self._recording.add(Message(topics.FRAMES, frame.payloads[self._reference], data))
