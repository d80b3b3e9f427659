"""Counts a live stream's lost messages from sequence numbers, a paired topic or its own rate."""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from carla_sync.sync.clocks import Timing, as_times
from carla_sync.sync.gaps import find_gaps
from carla_sync.sync.health import is_silent
from carla_sync.sync.streams import REORDER_NS

# If the stamps gain this much on the receive times in one step, the clock was set and no messages
# were lost.
_CLOCK_SET_NS = 10_000_000_000
# An image may be this far ahead of its camera_info, or behind it, when listening starts or ends.
_IN_FLIGHT_NS = 500_000_000
_LEAST_MESSAGES = 3
# A publisher's rate may differ by this fraction from its rate so far.
_RATE_TOLERANCE = 0.2
_NEWEST = attrgetter("newest")


class Losses(NamedTuple):
    """Describes how many messages a stream lost, and where."""

    # The number of messages missing in each gap, keyed by the stamp before the gap.
    gaps: Counter[int]
    # How many of those are known to have been published.
    known: int = 0
    # The stamp after which the stream stayed silent to the end.
    silent_after_ns: int | None = None


class Reported(NamedTuple):
    """Counts the messages that the middleware knows to be lost: in all, before the last message
    received, and before the first. `total` includes `before_last`, which includes
    `before_first`."""

    total: int = 0
    before_last: int = 0
    before_first: int = 0


@dataclass
class _Series:
    """Tracks the increasing sequence numbers of one publisher, and when they were sent."""

    first: int
    first_sent_ns: int
    # How long the recording had been running when the first message arrived.
    listened_ns: int
    newest: int
    newest_sent_ns: int
    # The messages that are missing if this series is no restart, and only continues the one below.
    skipped: int = 0

    def periods_since(self, sent_ns: int) -> float | None:
        """Returns how many of this publisher's periods lie between its newest message and
        `sent_ns`, or None if its rate is not known yet."""
        span_ns = self.newest_sent_ns - self.first_sent_ns
        if span_ns <= 0:
            return None
        return (sent_ns - self.newest_sent_ns) * (self.newest - self.first) / span_ns

    def is_on_time(self, number: int, sent_ns: int) -> bool:
        """Says whether this publisher would have sent this sequence number at about this time."""
        periods, step = self.periods_since(sent_ns), number - self.newest
        return periods is not None and abs(periods - step) <= 2 + _RATE_TOLERANCE * step

    def was_replaced(self, number: int, sent_ns: int) -> bool:
        """Says whether a message with this sequence number comes from a restarted publisher. That
        is so if the old publisher has been silent long enough for a new one to count up to the
        number, and would not have sent that number at this time itself."""
        periods = self.periods_since(sent_ns) or 0
        could_restart = periods >= max((1 - _RATE_TOLERANCE) * number, number - self.newest)
        return could_restart and not self.is_on_time(number, sent_ns)

    @property
    def before_connecting(self) -> int:
        """Returns how many messages a steady publisher sent before DDS connected it. That is zero
        if its rate shows that it started before the recording did."""
        earlier, span_ns = self.first - 1, self.newest_sent_ns - self.first_sent_ns
        return earlier if earlier * span_ns < self.listened_ns * (self.newest - self.first) else 0


class SequenceGaps:
    """Counts lost messages from the gaps in publishers' sequence numbers. A restarted or second
    publisher counts from 1 again, so each number continues the nearest series below it, unless its
    send time shows that this series has ended."""

    def __init__(self, *, is_late: bool) -> None:
        """Takes `is_late`, which says whether the topic appeared during the recording. A topic that
        already existed may have sent its first numbers long before, and then been idle."""
        self._is_late = is_late
        self._missing = 0
        self._series: list[_Series] = []
        self._first: _Series | None = None

    def add(self, number: int, sent_ns: int, listened_ns: int) -> None:
        below = bisect_left(self._series, number, key=_NEWEST)
        series = nearest = self._series[below - 1] if below else None
        if nearest and nearest.was_replaced(number, sent_ns):
            on_time = (one for one in self._series[:below] if one.is_on_time(number, sent_ns))
            # The very next number is from a publisher that was only idle.
            series = next(on_time, nearest if number == nearest.newest + 1 else None)
        if series:
            self._missing += number - series.newest - 1
            series.newest, series.newest_sent_ns = number, sent_ns
            if series is not nearest:
                self._series.sort(key=_NEWEST)
        else:
            skipped = number - nearest.newest - 1 if nearest else 0
            series = _Series(number, sent_ns, listened_ns, number, sent_ns, skipped)
            insort(self._series, series, key=_NEWEST)
            self._first = self._first or series

    def reported(self, *, has_rate: bool) -> Reported:
        if not (has_rate and self._first):
            total = self._missing + sum(one.skipped for one in self._series)
            return Reported(total, total)
        before_first = self._first.before_connecting if self._is_late else 0
        later = (one for one in self._series if one is not self._first)
        restarts = sum(max(one.before_connecting, one.skipped) for one in later)
        total = self._missing + restarts + before_first
        return Reported(total, total, before_first)


def estimate(stream: Timing, end_ns: int) -> Losses:
    """Estimates a stream's lost messages from its own rate. Its receive times must never decrease,
    and listening ended at `end_ns`."""
    stamps, received = as_times(stream.stamps_ns), as_times(stream.receive_ns)
    gaps: Counter[int] = Counter()
    steps = np.diff(stamps)
    cuts = np.flatnonzero((steps < -REORDER_NS) | (steps - np.diff(received) > _CLOCK_SET_NS)) + 1
    pieces = [np.unique(piece) for piece in np.split(stamps, cuts)]
    steps = np.concatenate([np.diff(piece) for piece in pieces])
    if len(steps) < _LEAST_MESSAGES - 1:
        return Losses(gaps)
    period_ns, missing, _ = find_gaps(steps)
    before_ns = np.concatenate([piece[:-1] for piece in pieces])
    for at in np.flatnonzero(missing):
        gaps[int(before_ns[at])] += int(missing[at])
    # Simulated time passes at any pace, so a silence is measured in periods as they were received.
    edges = pairwise([0, *cuts, len(stamps)])
    pace = sum(int(received[b - 1] - received[a]) for a, b in edges) / float(steps.sum())
    every_ns = period_ns * pace or period_ns
    for at in cuts:
        if is_silent(silence_ns := int(received[at] - received[at - 1]), every_ns):
            gaps[int(stamps[at - 1])] += round(silence_ns / every_ns) - 1
    if not is_silent(silence_ns := end_ns - int(received[-1]), every_ns):
        return Losses(gaps)
    gaps[int(stamps[-1])] += int(silence_ns / every_ns)
    return Losses(gaps, silent_after_ns=int(stamps[-1]))


def count_from_paired_topic(stream: Timing, paired: Timing, start_ns: int, end_ns: int) -> Losses:
    """Counts a stream's lost messages by comparing it with a paired topic that has the same stamps,
    as camera_info has an image's. If the stamps differ, the losses are estimated instead. Listening
    lasted from `start_ns` to `end_ns`."""
    stamps, seen = as_times(stream.stamps_ns), as_times(paired.stamps_ns)
    is_unseen = ~np.isin(stamps, seen)
    if len(np.unique(seen)) < _LEAST_MESSAGES or 2 * is_unseen.sum() > len(stamps):
        return estimate(stream, end_ns)
    seen_at, is_lost = as_times(paired.receive_ns), ~np.isin(seen, stamps)
    if len(stamps):
        is_lost &= (seen > stamps[0]) | (seen_at > start_ns + _IN_FLIGHT_NS)
        is_lost &= (seen < stamps[-1]) | (seen_at < end_ns - _IN_FLIGHT_NS)
    lost = np.unique(seen[is_lost])
    # What both lack is estimated from the two together.
    received = np.concatenate([seen_at, as_times(stream.receive_ns)[is_unseen]])
    both = np.concatenate([seen, stamps[is_unseen]])
    # A large message arrives after its paired one, so the stamps give the order unless they jump
    # back.
    jumps_back = any((np.diff(one) < -REORDER_NS).any() for one in (seen, stamps))
    order = np.argsort(received if jumps_back else both, kind="stable")
    rest = estimate(Timing(both[order], np.maximum.accumulate(received[order])), end_ns)
    # A gap is named after the stream's own last stamp before it, or 0 if there is none.
    own = np.concatenate([[0], np.unique(stamps)])
    gaps: Counter[int] = Counter()
    for stamp_ns, count in (Counter(lost.tolist()) + rest.gaps).items():
        gaps[int(own[max(np.searchsorted(own, stamp_ns, "right") - 1, 0)])] += count
    has_ended = len(stamps) and estimate(stream, end_ns).silent_after_ns is not None
    return Losses(gaps, len(lost), int(stamps[-1]) if has_ended else None)
