"""Orders a topic's messages by arrival, across clock restarts and overlapping recordings.

A series is a set of files that one recorder wrote one after the other. Two series may overlap.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from carla_sync.errors import BadInputError
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, period_ns
from carla_sync.sync.jumps import run_numbers


class Arrivals:
    """Finds the arrival order of one topic's messages, and those that were recorded twice. Messages
    are numbered in the order in which they are stored."""

    def __init__(self, receive_ns: Times, stamps_ns: Times, series: Times) -> None:
        """Takes each message's receive time, its header stamp (zero if it has no header), and in
        `series` a number for the recorder whose files hold it."""
        self._receive_ns, self._stamps_ns = receive_ns, stamps_ns
        # Only the series that hold this topic count here, and they are numbered from zero.
        self._series_numbers, self._series = np.unique(series, return_inverse=True)
        grouped = np.argsort(self._series, kind="stable")
        self._members = np.split(grouped, np.cumsum(np.bincount(self._series))[:-1])
        spans = [
            (receive_ns[own].min(), receive_ns[own].max()) for own in self._members if len(own)
        ]
        self._from_ns, self._to_ns = np.array(spans, float).reshape(-1, 2).T

    def times_ns(self, bag_span_ns: int) -> Times:
        """Returns the receive times, shifted after each restart of the recorder's clock so that
        they keep increasing."""
        runs = np.zeros(len(self._receive_ns), np.int64)
        for own in self._members:
            runs[own] = run_numbers(self._receive_ns[own])
        return self._receive_ns + runs * (bag_span_ns + SAME_CLOCK_NS // 10)

    def possible_repeats(self) -> Times:
        """Returns the messages that another recorder's files may hold too, judging by their times
        alone."""
        if len(self._members) < 2:
            return np.empty(0, np.int64)
        begun = np.searchsorted(np.sort(self._from_ns) - SAME_CLOCK_NS, self._receive_ns, "right")
        ended = np.searchsorted(np.sort(self._to_ns) + SAME_CLOCK_NS, self._receive_ns)
        near = np.flatnonzero(begun - ended > 1)
        _, alike, counts = np.unique(self._stamps_ns[near], return_inverse=True, return_counts=True)
        return near[counts[alike] > 1]

    def repeats(self, digests: Mapping[int, bytes]) -> Times:
        """Returns a mask of the messages that an earlier recorder's files also hold. `digests` maps
        each possible repeat to a hash of its whole content."""
        is_repeat = np.zeros(len(self._receive_ns), bool)
        equals = defaultdict(list)
        for number in sorted(digests, key=self._receive_ns.__getitem__):
            equals[digests[number]].append(number)
        half_period_ns = 0
        if equals:
            half_period_ns = (period_ns(self._receive_ns[max(self._members, key=len)]) or 0) // 2
        for numbers in equals.values():
            is_distinctive = len(set(self._series[numbers].tolist())) == len(numbers)
            recordings = [numbers[:1]]
            for number in numbers[1:]:
                if self._is_one_message(recordings[-1], number, is_distinctive, half_period_ns):
                    recordings[-1].append(number)
                else:
                    recordings.append([number])
            for same in recordings:
                is_repeat[sorted(same, key=self._series.__getitem__)[1:]] = True
        return is_repeat

    def _is_one_message(
        self, known: list[int], number: int, is_distinctive: bool, half_period_ns: int
    ) -> bool:
        """Says whether message `number` and the messages in `known`, which have the same bytes, are
        one published message that several recorders stored. Equal bytes are not enough, because a
        publisher that sets no stamps may repeat itself. `is_distinctive` says that no single
        recorder stored these bytes twice."""
        if self._series[number] in self._series[known]:
            return False
        apart_ns = int(self._receive_ns[number]) - int(self._receive_ns[known[0]])
        if not apart_ns or (is_distinctive and self._stamps_ns[number]):
            return True
        both = self._series[[known[0], number]]
        ran_together = self._from_ns[both].max() < self._to_ns[both].min()
        return bool(ran_together and (is_distinctive or apart_ns <= half_period_ns))

    def require_one_drive(self, topic: str, is_repeat: Times, names: Sequence[str]) -> None:
        """Raises an error if two recorders' files hold different messages of this topic for the
        same time, which means that they are different drives."""
        for later, own in enumerate(self._members[1:], 1):
            from_ns, to_ns, receive_ns = self._from_ns, self._to_ns, self._receive_ns[own]
            overlaps = (from_ns[:later] <= to_ns[later]) & (to_ns[:later] >= from_ns[later])
            for earlier in np.flatnonzero(overlaps):
                during = own[(receive_ns >= from_ns[earlier]) & (receive_ns <= to_ns[earlier])]
                # Consecutive split files may overlap by a few messages.
                is_split_overlap = len(during) < 2 or (
                    np.ptp(self._receive_ns[during]) < SAME_CLOCK_NS and 2 * len(during) < len(own)
                )
                if not is_split_overlap and is_repeat[during].mean() < 0.5:
                    first, second = (names[self._series_numbers[n]] for n in (int(earlier), later))
                    raise BadInputError(
                        f"{first} and {second} hold different messages of {topic} for the same "
                        "time, so they are not one drive; give one file, or a folder for each "
                        "drive."
                    )
