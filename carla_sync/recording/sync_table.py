"""Writes sync_timestamps.csv, which has a row for each complete frame and each stream other than
the reference."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

from carla_sync.recording.plan import SyncPlan
from carla_sync.recording.sidecar import SyncSummary
from carla_sync.sync.statistics import FrameStatistics
from carla_sync.sync.synchroniser import MatchedFrame

FILE_NAME = "sync_timestamps.csv"
COLUMNS = ("frame", "reference_stamp_ns", "topic", "stamp_ns", "diff_ms")


class SyncTable:
    """Writes the rows of sync_timestamps.csv, and collects statistics on the frames."""

    def __init__(self, path: Path, plan: SyncPlan) -> None:
        self._file = path.open("w", encoding="utf-8", newline="")
        self._rows = csv.writer(self._file, lineterminator="\n")
        self.restart(plan)

    def restart(self, plan: SyncPlan) -> None:
        """Empties the table, and starts it again with new synchronisation settings."""
        self._plan = plan
        self._statistics = FrameStatistics(plan.others)
        self._file.seek(0)
        self._file.truncate()
        self._rows.writerow(COLUMNS)

    def add(self, frame: MatchedFrame) -> None:
        number, reference_ns = self._statistics.complete, frame.reference_stamp_ns
        gaps_ns = self._plan.gaps_ns(frame)
        self._statistics.add(frame, gaps_ns)
        if frame.complete:
            self._rows.writerows(
                (number, reference_ns, topic, frame.stamps_ns[topic], f"{gap_ns / 1e6:.6f}")
                for topic, gap_ns in gaps_ns.items()
            )

    def add_matches(self, arrivals: Iterable[tuple[str, int]]) -> None:
        """Synchronises these messages by timestamp, and adds the resulting frames. Each message is
        given as its topic and stamp, in order of arrival."""
        synchroniser = self._plan.synchroniser()
        for topic, stamp_ns in arrivals:
            for frame in synchroniser.add(topic, stamp_ns):
                self.add(frame)
        for frame in synchroniser.flush():
            self.add(frame)

    def summary(self) -> SyncSummary:
        summary = SyncSummary(
            reference=self._plan.reference,
            threshold_ms=self._plan.threshold_ns / 1e6,
            optional=self._plan.optional,
            frames=self._statistics.complete,
            incomplete_frames=self._statistics.incomplete,
            streams=self._statistics.statistics(),
        )
        if self._plan.offsets_ns:
            summary.offsets_ns = self._plan.offsets_ns
        return summary

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
