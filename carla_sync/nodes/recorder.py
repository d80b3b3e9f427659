"""The recorder node: stores a run or live topics as they are, and accounts for each message."""

import sys
from array import array
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.files.config import expand_home
from carla_sync.files.output import require_new_folder
from carla_sync.messages import cdr, topics
from carla_sync.nodes import flow_control
from carla_sync.nodes.definitions import InstalledTypesWriter
from carla_sync.nodes.runner import NodeRunner
from carla_sync.nodes.shared_memory import SharedMemoryRing
from carla_sync.nodes.subscriptions import LiveSource
from carla_sync.recording.plan import PlannedTopic, RunPlan, RunReport
from carla_sync.recording.sidecar import NEVER_ARRIVED, RunFigures, Sidecar, StreamGap, summarise
from carla_sync.recording.split_bag import OpenStorage
from carla_sync.recording.writer import MatchedRecording, Recording, recorded_topics
from carla_sync.sync import clocks
from carla_sync.sync.streams import REORDER_NS

_MOST_GAPS_LISTED = 1000


def run(runner: NodeRunner, open_storage: OpenStorage = InstalledTypesWriter) -> None:
    dated = f"recordings/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    folder = expand_home(str(runner.parameter("output")) or dated)
    require_new_folder(folder)
    if runner.parameter("live", False):
        sidecar = _record_live(runner, folder, open_storage)
    else:
        sidecar = _RunRecorder(runner).record(folder, open_storage)
    if sidecar is None:
        return
    runner.node.get_logger().info(summarise(folder, sidecar))
    if sidecar.status == "failed":
        raise CarlaSyncError(str(sidecar.reason))


def _record_live(runner: NodeRunner, folder: Path, open_storage: OpenStorage) -> Sidecar | None:
    duration_s = runner.number("duration")
    plan = flow_control.LatchedSubscriber(runner, RunPlan, "sync").wait()
    if plan is None:
        return None
    recorder = _LiveRecorder(runner, plan, MatchedRecording(folder, plan, open_storage))
    runner.node.get_logger().info(f"Recording into {folder}.")
    return recorder.record(duration_s)


class _RunRecorder:
    """Of a run that the bridge leads."""

    def __init__(self, runner: NodeRunner) -> None:
        self._runner = runner
        self._sync_end = flow_control.LatchedSubscriber(runner, flow_control.SyncEnd, "sync")
        self._follower = flow_control.Follower(runner, "recorder")
        self._frames_received = 0
        self._failure: str | None = None
        self._first_ns: int | None = None
        self._unstamped: list[tuple[str, bytes]] = []

    def record(self, folder: Path, open_storage: OpenStorage) -> Sidecar | None:
        """None if the node is stopped before the run starts."""
        if (start := self._follower.start.wait()) is None:
            return None
        self._recording = Recording(folder, start.plan, open_storage)
        may_share = self._runner.parameter("local_memory", True)
        ring = SharedMemoryRing.attach(start.ring) if may_share else None
        for topic in recorded_topics(start.plan):
            self._subscribe(topic, ring if topic.is_bulky else None)
        report = self._follower.follow(
            also_done=lambda: self._has_frames() or not self._sync_end.has_publisher()
        )
        if self._failure:
            report = report.failed(self._failure)
        if not self._has_frames():
            report = report.failed("The sync node is gone; see its output for the cause.")
        return self._recording.close(report)

    def _subscribe(self, topic: PlannedTopic, ring: SharedMemoryRing | None) -> None:
        wire = flow_control.stamps_of(topic) if ring else topic
        self._runner.node.create_subscription(
            get_message(wire.type),
            flow_control.wire_name(wire.name),
            partial(self._store, topic, wire.name, ring),
            flow_control.data_qos(wire),
            raw=True,
        )
        self._follower.acknowledge(wire.name)

    def _has_frames(self) -> bool:
        end = self._sync_end.latest
        return end is not None and self._frames_received >= end.frames

    def _store(
        self, topic: PlannedTopic, wire_name: str, ring: SharedMemoryRing | None, data: bytes
    ) -> None:
        self._frames_received += topic.name == topics.FRAMES
        try:
            if topic.type == cdr.STRING:  # the map has no header, and comes once, with the mounts
                stamp_ns = sys.maxsize
                self._unstamped.append((topic.name, data))
            else:
                stamp_ns = cdr.peek_stamp_ns(data, topic.type)
                if ring and cdr.peek_stamp_ns(data := ring.take(topic.name)) != stamp_ns:
                    raise CarlaSyncError(
                        f"A message of {topic.name} went missing; check the DDS settings."
                    )
                self._add(cdr.Message(topic.name, stamp_ns, data))
            if topic.name == topics.TF_STATIC:
                self._first_ns = stamp_ns
            while self._unstamped and self._first_ns is not None:
                name, content = self._unstamped.pop()
                self._add(cdr.Message(name, self._first_ns, content))
        except CarlaSyncError as error:
            self._failure = self._failure or str(error)
            self._follower.fail(self._failure)
        self._follower.acknowledge(wire_name, stamp_ns)

    def _add(self, message: cdr.Message) -> None:
        if not self._failure:
            self._recording.add(message)


class _LiveRecorder:
    """It matches the stamps itself. On a lossy link the sync node may see other messages than it
    does, and the table must describe the bag."""

    def __init__(self, runner: NodeRunner, plan: RunPlan, recording: MatchedRecording) -> None:
        self._runner = runner
        self._recording = recording
        self._source = LiveSource(runner, on_simulated_time=plan.on_simulated_time)
        self._stamps_ns = {stream: array("q") for stream in plan.sync.streams}
        self._last_ns = self._recorded_ns = 0
        self._early: list[tuple[str, bytes]] = []
        for topic in plan.topics:
            self._source.subscribe(topic).registerCallback(self._store, topic.name)

    def record(self, duration_s: float) -> Sidecar:
        """Until it is stopped, or `duration_s` after the first message if that is not zero."""
        report = RunReport(status="complete")
        try:
            while not self._runner.stop.is_set() and not 0 < duration_s <= self._elapsed_s():
                self._runner.take_all(0.1)
            self._runner.take_arrived()
            if self._elapsed_s() < duration_s:
                report = RunReport(status="interrupted", reason="It was stopped on request.")
        except CarlaSyncError as error:
            report = report.failed(str(error))
        gaps = {stream: _gaps(stamps_ns) for stream, stamps_ns in self._stamps_ns.items()}
        report.left_out = {
            stream: {NEVER_ARRIVED: sum(gap.missing for gap in found)}
            for stream, found in gaps.items()
        }
        report.about = RunFigures(
            gaps={s: found[:_MOST_GAPS_LISTED] for s, found in gaps.items() if found}
        )
        if silent := [stream for stream, stamps_ns in self._stamps_ns.items() if not stamps_ns]:
            self._runner.node.get_logger().warning(f"Nothing arrived on {', '.join(silent)}.")
        return self._recording.close(report)

    def _elapsed_s(self) -> float:
        """Only forward steps count, so that a looping or stalled /clock cannot undo a duration."""
        waiting_ns = max(self._source.now_ns() - self._last_ns, 0) if self._last_ns else 0
        return (self._recorded_ns + waiting_ns) / 1e9

    def _store(self, data: bytes, topic: str) -> None:
        log_time_ns = self._source.now_ns()
        if topic in self._stamps_ns:
            self._stamps_ns[topic].append(cdr.peek_stamp_ns(data))
            log_time_ns = self._source.receive_ns(self._stamps_ns[topic][-1])
        elif not log_time_ns:  # no /clock yet, and no stamp to stand in for it
            self._early.append((topic, data))
            return
        self._recorded_ns += max(log_time_ns - (self._last_ns or log_time_ns), 0)
        self._last_ns = log_time_ns
        early, self._early = self._early, []
        for name, content in (*early, (topic, data)):
            self._recording.add(cdr.Message(name, log_time_ns, content))


def _gaps(stamps_ns: "array[int]") -> list[StreamGap]:
    period_ns = clocks.period_ns(stamps_ns)
    if period_ns is None:
        return []
    jumps = np.flatnonzero(np.diff(stamps_ns) < -REORDER_NS) + 1
    return [
        StreamGap(after_stamp_ns=int(ordered[index]), missing=int(missing[index]))
        for ordered in map(np.unique, np.split(np.asarray(stamps_ns), jumps))
        for missing in [clocks.missing_after(ordered, period_ns)]
        for index in np.flatnonzero(missing)
    ]
