"""Matches the messages of several streams into frames by their timestamps.

For each message of the reference stream, every other stream gives its message nearest in stamp,
the earlier on a tie, provided that the gap is at most the threshold. A frame is complete when
every stream that is not optional matched.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from carla_sync.sync.clocks import Times
from carla_sync.sync.streams import REORDER_NS, SEGMENT_NS, Entry, StreamBuffer


@dataclass(frozen=True)
class MatchedFrame:
    """Holds one reference message, and the messages of the other streams that matched it."""

    reference_stamp_ns: int
    complete: bool
    # The streams that matched, without the reference.
    stamps_ns: Mapping[str, int]
    # What was passed to `add`, for the reference and the streams that matched.
    payloads: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Limits:
    """Limits the synchroniser's buffers. A buffer is full when it exceeds `max_bytes`, or both
    `queue_size` and `max_wait_ns`."""

    queue_size: int = 10
    max_wait_ns: int = 2_000_000_000
    max_bytes: int = 256 << 20
    # If no stream is ever further than this behind another, a slow one need not be waited for.
    max_lag_ns: int | None = None


class Synchroniser:
    """Groups the messages of several topics (streams) into frames by nearest timestamp. Each stream
    must arrive in stamp order, but the streams may interleave in any way.

    A frame comes out as soon as every stream has reached its stamp, since no closer message can
    follow. When a buffer is full, the oldest frame is decided with what has arrived.
    `offsets_ns` are added to stamps for matching, and frames give the stamps as they came.
    """

    def __init__(
        self,
        streams: Sequence[str],
        reference: str,
        threshold_ns: int,
        *,
        optional: Collection[str] = (),
        offsets_ns: Mapping[str, int] | None = None,
        limits: Limits | None = None,
    ) -> None:
        if reference not in streams:
            raise ValueError(f"The reference {reference!r} is not among {list(streams)}.")
        if threshold_ns < 0:
            raise ValueError(f"The threshold cannot be negative, got {threshold_ns} ns.")
        self._streams = {name: StreamBuffer(keeps_duplicates=name == reference) for name in streams}
        self._reference_name = reference
        self._reference = self._streams[reference]
        self._others = {name: s for name, s in self._streams.items() if name != reference}
        self._required = self._others.keys() - set(optional)
        self._threshold_ns = threshold_ns
        given_ns = dict.fromkeys(streams, 0) | dict(offsets_ns or {})
        self._offsets_ns = {name: given_ns[name] - given_ns[reference] for name in streams}
        self._limits = limits or Limits()
        self._split_since_key: int | None = None

    def add(
        self, stream: str, stamp_ns: int, payload: Any = None, size_bytes: int = 0
    ) -> list[MatchedFrame]:
        """Takes one message, and returns the frames that can now be decided, oldest first."""
        buffer = self._streams[stream]
        buffer.add(Entry(stamp_ns + self._offsets_ns[stream], payload, size_bytes))
        if buffer is self._reference:
            self._rejoin_segments()
        frames = self._make_room(buffer)
        while self._reference.entries and self._is_settled(self._reference.entries[0].key):
            frames.append(self._emit())
        return frames

    def flush(self) -> list[MatchedFrame]:
        """Decides and returns every waiting frame. Call it when no more messages will come."""
        for stream in self._streams.values():
            stream.drop_suspect()
        return [self._emit() for _ in range(len(self._reference.entries))]

    def counts(self) -> dict[str, Counter[str]]:
        """Returns each stream's counts of `received` messages, `unmatched` frames and clock
        `jumps`, and of the messages that were dropped as `late`, `duplicate` or `evicted`."""
        return {name: stream.counts.copy() for name, stream in self._streams.items()}

    def _is_settled(self, key: int) -> bool:
        """Says whether the frame at `key` can be decided, because no closer message can still
        arrive."""
        if all(stream.has_reached(key) for stream in self._others.values()):
            return True
        lag_ns = self._limits.max_lag_ns
        return lag_ns is not None and any(
            stream.has_reached(key + self._threshold_ns + lag_ns + 1)
            for stream in self._streams.values()
        )

    def _is_full(self, stream: StreamBuffer) -> bool:
        if len(stream.entries) < 2 or stream.newest_key is None:
            return False
        return stream.size_bytes > self._limits.max_bytes or (
            len(stream.entries) > self._limits.queue_size
            and stream.newest_key - stream.entries[0].key
            > self._limits.max_wait_ns + self._threshold_ns
        )

    def _make_room(self, stream: StreamBuffer) -> list[MatchedFrame]:
        frames = []
        waiting = self._reference.entries
        while self._is_full(stream):
            if waiting and waiting[0].key <= stream.entries[0].key + self._threshold_ns:
                frames.append(self._emit())
            else:
                stream.evicted_key = stream.pop_oldest().key
                stream.counts["evicted"] += 1
        return frames

    def _emit(self) -> MatchedFrame:
        reference = self._reference.pop_oldest()
        matches = {}
        for name, stream in self._others.items():
            entry = stream.nearest(reference.key)
            if entry is not None and abs(entry.key - reference.key) <= self._threshold_ns:
                matches[name] = entry
            else:
                stream.counts["unmatched"] += 1
            # A reference stamp far in the future must not empty the buffers.
            now = min(reference.key, stream.newest_key or 0)
            while stream.entries and stream.entries[0].key < now - self._threshold_ns - REORDER_NS:
                stream.pop_oldest()
        return MatchedFrame(
            reference.stamp_ns,
            self._required <= matches.keys(),
            {name: entry.stamp_ns - self._offsets_ns[name] for name, entry in matches.items()},
            {self._reference_name: reference.payload}
            | {name: entry.payload for name, entry in matches.items()},
        )

    def _rejoin_segments(self) -> None:
        """Moves any stream that has jumped a different number of times into the reference's
        segment, after a wait. When a bag loops, all streams jump together, but one that jumps alone
        or is silent through a jump would never match again."""
        segment, now = self._reference.segment, self._reference.newest_key
        apart = [stream for stream in self._others.values() if stream.segment != segment]
        if not apart or now is None:
            self._split_since_key = None
        elif self._split_since_key is None or now - self._split_since_key > SEGMENT_NS // 2:
            self._split_since_key = now
        elif now - self._split_since_key > self._limits.max_wait_ns:
            for stream in apart:
                stream.join_segment(segment)


NO_MATCH = -1


def match(stamps_ns: Mapping[str, Times], reference: str, threshold_ns: int) -> dict[str, Times]:
    """Synchronises complete lists of timestamps, and returns for each stream the index of its
    message in each frame, or NO_MATCH. There is a frame for each reference message, in stamp order.
    The stamps must not span a clock jump."""
    chosen = {name: np.full(len(stamps_ns[reference]), NO_MATCH, np.int64) for name in stamps_ns}
    for number, frame in enumerate(_frames(stamps_ns, reference, threshold_ns)):
        for name, index in frame.payloads.items():
            chosen[name][number] = index
    return chosen


def _frames(
    stamps_ns: Mapping[str, Times], reference: str, threshold_ns: int
) -> Iterator[MatchedFrame]:
    """Yields the matched frames. Only the two messages around each reference stamp are fed to the
    synchroniser, since no other can be nearest, so a fast IMU costs no more than a camera."""
    synchroniser = Synchroniser(list(stamps_ns), reference, threshold_ns)
    order = np.argsort(stamps_ns[reference], kind="stable")
    references_ns = stamps_ns[reference][order]
    others = {}
    for name in stamps_ns.keys() - {reference}:
        distinct, indices = np.unique(stamps_ns[name], return_index=True)
        others[name] = distinct, indices, np.searchsorted(distinct, references_ns)
    fed = dict.fromkeys(others, 0)
    for number, index in enumerate(order):
        for name, (distinct, indices, following) in others.items():
            after = int(following[number])
            for at in range(max(after - 1, fed[name]), min(after + 1, len(distinct))):
                yield from synchroniser.add(name, int(distinct[at]), indices[at])
                fed[name] = at + 1
        yield from synchroniser.add(reference, int(references_ns[number]), index)
    yield from synchroniser.flush()
