"""Monitors live streams for wrong rates, silences, clock offsets and drift."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from carla_sync.sync import clocks

RATE_TOLERANCE = 0.05
_WINDOW_NS = 4_000_000_000
_LEAST_MESSAGES = 8
_SILENCE_NS = 1_000_000_000
_SILENT_PERIODS = 5
# Measuring drift takes a long time span, so a subsampled history is kept too.
_HISTORY_LENGTH = 4000
_FIRST_HISTORY_STEP_NS = 50_000_000


class Health(NamedTuple):
    """Holds one stream's current rate, clock offset and drift, and a phrase for each problem."""

    rate_hz: float | None
    expected_hz: float | None
    # The offset and the drift are relative to the reference stream.
    offset_s: float | None
    drift_ppm: float | None
    problems: list[str]


def is_silent(silence_ns: int, period_ns: float) -> bool:
    """Says whether a stream with this period has sent nothing for long enough to count as
    stopped."""
    return silence_ns > max(_SILENCE_NS, _SILENT_PERIODS * period_ns)


class _Stream:
    def __init__(self, expected_hz: float | None) -> None:
        self.expected_hz = expected_hz
        self.recent: deque[tuple[int, int]] = deque()
        self.history: list[tuple[int, int]] = []
        self._history_step_ns = _FIRST_HISTORY_STEP_NS

    def add(self, stamp_ns: int, receive_ns: int) -> None:
        if self.recent and receive_ns < self.recent[-1][1]:  # a bag looped on simulated time
            self.recent.clear()
            self.history.clear()
        self.recent.append((stamp_ns, receive_ns))
        while len(self.recent) > _LEAST_MESSAGES and receive_ns - self.recent[1][1] >= _WINDOW_NS:
            self.recent.popleft()
        if not self.history or receive_ns - self.history[-1][1] >= self._history_step_ns:
            self.history.append((stamp_ns, receive_ns))
        if len(self.history) > _HISTORY_LENGTH:
            self.history, self._history_step_ns = self.history[::2], 2 * self._history_step_ns

    def rate_hz(self) -> float | None:
        """Returns the recent rate, or None until the window is full. It uses the header stamps,
        because transport can deliver messages in bursts."""
        if (
            len(self.recent) < _LEAST_MESSAGES
            or self.recent[-1][1] - self.recent[0][1] < _WINDOW_NS
        ):
            return None
        stamps_ns = [stamp_ns for stamp_ns, _ in self.recent]
        if stamps_ns[-1] <= stamps_ns[0]:
            return None
        if self.expected_hz is None and (period_ns := clocks.period_ns(stamps_ns)):
            self.expected_hz = 1e9 / period_ns
        return (len(stamps_ns) - 1) * 1e9 / (stamps_ns[-1] - stamps_ns[0])

    def timing(self) -> clocks.Timing:
        return clocks.Timing(*zip(*self.history, strict=True))


class HealthMonitor:
    """Checks the rate and the clock of each live stream. If a stream has no expected rate, its
    typical rate in its first seconds is used."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._started_ns: int | None = None

    def watch(self, expected_hz: Mapping[str, float | None], reference: str) -> None:
        """Sets the streams to monitor from now on. A stream that was already monitored keeps its
        history."""
        known = self._streams
        self._streams = {name: known.get(name) or _Stream(hz) for name, hz in expected_hz.items()}
        self._reference = self._streams[reference]

    def add(self, stream: str, stamp_ns: int, receive_ns: int) -> None:
        self._streams[stream].add(stamp_ns, receive_ns)

    def check(self, now_ns: int) -> dict[str, Health]:
        if not self._streams:
            return {}
        if self._started_ns is None:
            self._started_ns = now_ns
        return {name: self._check(s, now_ns, self._started_ns) for name, s in self._streams.items()}

    def _check(self, stream: _Stream, now_ns: int, started_ns: int) -> Health:
        rate_hz, problems = stream.rate_hz(), []
        expected_hz = stream.expected_hz
        if rate_hz and expected_hz and abs(rate_hz / expected_hz - 1) > RATE_TOLERANCE:
            problems.append(f"rate is {rate_hz:.3g} Hz, not {expected_hz:.3g} Hz")
        silent_ns = now_ns - (stream.recent[-1][1] if stream.recent else started_ns)
        if is_silent(silent_ns, 1e9 / expected_hz if expected_hz else _SILENCE_NS):
            problems.append(f"silent for {math.floor(silent_ns / 1e9)} s")
        if stream is self._reference or not (stream.history and self._reference.history):
            return Health(rate_hz, expected_hz, None, None, problems)
        timings = stream.timing(), self._reference.timing()
        offset_ns, drift = clocks.offset_ns(*timings), clocks.drift(*timings)
        if abs(offset_ns) > clocks.SAME_CLOCK_NS:
            problems.append(f"clock is {offset_ns / 1e9:+.3f} s from the reference sensor's")
        drift_ppm = drift.parts_per_billion / 1000 if drift else None
        if drift and drift.is_significant:
            problems.append(f"clock drifts {drift_ppm:+.3g} ppm from the reference sensor's")
        return Health(rate_hz, expected_hz, offset_ns / 1e9, drift_ppm, problems)
