"""Buffers one topic's messages for the synchroniser, and handles backward jumps of its clock."""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

# A message further behind its stream than this is an outlier or the start of a jump.
REORDER_NS = 250_000_000
# Each backward jump adds this to a stream's keys, so its time only grows and no gap that
# crosses a jump is ever within a threshold.
SEGMENT_NS = 1 << 66
_LEAP_NS = 120_000_000_000
_BOOKKEEPING_BYTES = 256

by_key = attrgetter("key")


@dataclass(slots=True)
class Entry:
    """Holds one buffered message. Its sort key is its stamp plus SEGMENT_NS for each time that the
    clock has jumped back, so that later messages still sort last."""

    stamp_ns: int
    payload: Any
    size_bytes: int
    key: int = 0


class StreamBuffer:
    """Holds one stream's waiting messages, sorted by key."""

    def __init__(self, *, keeps_duplicates: bool) -> None:
        self.entries: list[Entry] = []
        self.size_bytes = 0
        self.segment = 0
        self.newest_key: int | None = None
        self.evicted_key: int | None = None
        self.counts: Counter[str] = Counter()
        self._keeps_duplicates = keeps_duplicates
        self._previous_key: int | None = None
        self._suspect: Entry | None = None

    def add(self, entry: Entry) -> None:
        """Buffers a message. A stamp far behind the newest counts as a clock jump only if the next
        message continues from that earlier time."""
        self.counts["received"] += 1
        entry.key = entry.stamp_ns + self.segment * SEGMENT_NS
        if self.newest_key is None or entry.key >= self.newest_key - REORDER_NS:
            self.drop_suspect()
            self._insert(entry)
        elif self._suspect is None or entry.key <= self._suspect.key:
            self.drop_suspect()
            self._suspect = entry
        else:
            self._follow_jump(self._suspect, entry)

    def has_reached(self, key: int) -> bool:
        """Says whether the stream has delivered a message at or after `key`. A stamp far ahead may
        be an outlier, so it counts only once another follows it."""
        newest, previous = self.newest_key, self._previous_key
        if newest is not None and previous is not None and newest - previous > _LEAP_NS:
            newest = previous
        return newest is not None and newest >= key

    def drop_suspect(self) -> None:
        """Discards the message that was held as the possible start of a jump, and counts it as
        late."""
        if self._suspect is not None:
            self.counts["late"] += 1
            self._suspect = None

    def nearest(self, key: int) -> Entry | None:
        """Returns the entry nearest to `key`, or the earlier one on a tie. Returns None if the
        buffer is empty or the nearest entry was evicted."""
        index = bisect_left(self.entries, key, key=by_key)
        around = self.entries[max(index - 1, 0) : index + 1]
        best = min(around, key=lambda entry: abs(entry.key - key), default=None)
        if best is None or self.evicted_key is None:
            return best
        return best if abs(best.key - key) < abs(self.evicted_key - key) else None

    def pop_oldest(self) -> Entry:
        entry = self.entries.pop(0)
        self.size_bytes -= entry.size_bytes + _BOOKKEEPING_BYTES
        return entry

    def join_segment(self, segment: int) -> None:
        """Moves the messages since this stream's last clock jump into the given segment, so that
        they can be synchronised with another stream's. A segment is the period between two backward
        jumps. Older messages are dropped."""
        shift = (segment - self.segment) * SEGMENT_NS
        while self.entries and self.entries[0].key - self.entries[0].stamp_ns < (
            self.segment * SEGMENT_NS
        ):
            self.pop_oldest()
        self.drop_suspect()
        for entry in self.entries:
            entry.key += shift
        if self.newest_key is not None:
            self.newest_key += shift
        self.segment, self._previous_key, self.evicted_key = segment, None, None

    def _follow_jump(self, first: Entry, second: Entry) -> None:
        self._suspect = None
        if self._previous_key is not None and first.key > self._previous_key:
            self.newest_key = self._previous_key  # no jump: one stamp was in the future
        else:
            self.segment += 1
            self.counts["jumps"] += 1
            first.key += SEGMENT_NS
            second.key += SEGMENT_NS
        self._insert(first)
        self._insert(second)

    def _insert(self, entry: Entry) -> None:
        if self.newest_key is None or entry.key > self.newest_key:
            self._previous_key, self.newest_key = self.newest_key, entry.key
        elif not self._keeps_duplicates:
            index = bisect_left(self.entries, entry.key, key=by_key)
            if index < len(self.entries) and self.entries[index].key == entry.key:
                self.counts["duplicate"] += 1
                return
        insort(self.entries, entry, key=by_key)
        self.size_bytes += entry.size_bytes + _BOOKKEEPING_BYTES
