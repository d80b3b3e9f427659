"""Summarises how closely the timestamps of synchronised messages agree."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from carla_sync.results import Result
from carla_sync.sync.synchroniser import MatchedFrame


class Gaps(Result):
    """Summarises the absolute differences between a stream's stamps and the reference's. The
    figures are None if nothing matched."""

    min_ms: float | None = None
    mean_ms: float | None = None
    median_ms: float | None = None
    p99_ms: float | None = None
    max_ms: float | None = None

    @staticmethod
    def of(gaps_ns: Sequence[int]) -> "Gaps":
        if not len(gaps_ns):
            return Gaps()
        gaps = np.asarray(gaps_ns) / 1e6
        figures = (gaps.min(), gaps.mean(), np.median(gaps), np.percentile(gaps, 99), gaps.max())
        low, mean, median, p99, high = (round(float(value), 6) for value in figures)
        return Gaps(min_ms=low, mean_ms=mean, median_ms=median, p99_ms=p99, max_ms=high)


class StreamStatistics(Gaps):
    """Holds a stream's timestamp differences, and the number of frames in which it had no match."""

    unmatched: int


class FrameStatistics:
    """Counts frames, and collects the absolute timestamp differences in the complete ones."""

    def __init__(self, streams: Iterable[str]) -> None:
        self.complete = 0
        self.incomplete = 0
        self._gaps_ns = {stream: array("q") for stream in streams}
        self._unmatched = dict.fromkeys(self._gaps_ns, 0)

    def add(self, frame: MatchedFrame, gaps_ns: Mapping[str, int]) -> None:
        for stream in self._unmatched.keys() - frame.stamps_ns.keys():
            self._unmatched[stream] += 1
        if not frame.complete:
            self.incomplete += 1
            return
        self.complete += 1
        for stream, gap_ns in gaps_ns.items():
            self._gaps_ns[stream].append(gap_ns)

    def statistics(self) -> dict[str, StreamStatistics]:
        return {
            stream: StreamStatistics(**Gaps.of(gaps).document(), unmatched=self._unmatched[stream])
            for stream, gaps in self._gaps_ns.items()
        }
