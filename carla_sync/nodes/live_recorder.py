"""The recorder node on other people's topics."""

from array import array

import numpy as np

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr
from carla_sync.nodes.live import LiveSource
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import RunPlan, RunReport
from carla_sync.recording.sidecar import NEVER_ARRIVED, RunFigures, Sidecar, StreamGap
from carla_sync.recording.writer import MatchedRecording
from carla_sync.sync import clocks
from carla_sync.sync.streams import REORDER_NS

_MOST_GAPS_LISTED = 1000


class LiveRecorder:
    """It matches the stamps itself. On a lossy link the sync node may see other messages than it
    does, and the table must describe the bag."""

    def __init__(self, shell: Shell, plan: RunPlan, recording: MatchedRecording) -> None:
        self._shell = shell
        self._recording = recording
        self._source = LiveSource(shell, on_simulated_time=plan.on_simulated_time)
        self._stamps_ns = {stream: array("q") for stream in plan.sync.streams}
        self._last_ns = self._recorded_ns = 0
        self._early: list[tuple[str, bytes]] = []
        for topic in plan.topics:
            self._source.subscribe(topic).registerCallback(self._store, topic.name)

    def record(self, duration_s: float) -> Sidecar:
        """Until it is stopped, or `duration_s` after the first message if that is not zero."""
        report = RunReport(status="complete")
        try:
            while not self._shell.stop.is_set() and not 0 < duration_s <= self._elapsed_s():
                self._shell.take_all(0.1)
            self._shell.take_arrived()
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
            self._shell.node.get_logger().warning(f"Nothing arrived on {', '.join(silent)}.")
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
