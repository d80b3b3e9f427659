"""Finds where a recorded clock jumped, and splits the topics' messages at each jump, so that no two
messages are synchronised across one."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, Timing, as_times
from carla_sync.sync.streams import REORDER_NS

# A clock jump persists, whereas after a late message or an outlier the stamps return to normal.
_MIN_MESSAGES = 3
_WINDOW = 50
_RESTART_MESSAGES = 5


class Jump(NamedTuple):
    """Describes one jump of a stream's clock."""

    # The first message on the new clock.
    at: int
    step_ns: int


def run_numbers(receive_ns: Times) -> Times:
    """Returns, for each message in stored order, how many times the recorder's clock had restarted,
    as it does when a simulation is reset. Messages that are only stored out of order are not a
    restart."""
    runs = np.zeros(len(receive_ns), np.int64)
    for at in np.flatnonzero(np.diff(receive_ns) < -SAME_CLOCK_NS) + 1:
        before = receive_ns[max(at - _RESTART_MESSAGES, 0) : at]
        after = receive_ns[at : at + _RESTART_MESSAGES]
        runs[at] = (
            len(before) == len(after) == _RESTART_MESSAGES
            and after[-1] < before[-1]
            and after[0] < before[0]
            and min(np.diff(before).min(), np.diff(after).min()) >= 0
        )
    return runs.cumsum()


def find_jumps(stream: Timing) -> list[Jump]:
    """Returns the lasting jumps of the header stamps, backward or forward, that the receive times
    do not share."""
    stamps = as_times(stream.stamps_ns)
    leads = stamps - as_times(stream.receive_ns)
    steps, lead_steps = np.diff(stamps), np.diff(leads)
    if not len(steps):
        return []
    usual = max(int(np.median(steps)), 0)
    suspects = (steps < -REORDER_NS) | (np.minimum(steps - usual, lead_steps) > REORDER_NS)
    return [
        Jump(at, int(steps[at - 1]) - usual if steps[at - 1] < 0 else int(lead_steps[at - 1]))
        for at in (np.flatnonzero(suspects) + 1).tolist()
        if _lasts(leads, at)
    ]


def epochs(streams: Mapping[str, Timing]) -> list[dict[str, slice]]:
    """Splits the streams into periods with no clock jump, and returns a slice of each stream for
    each period. Streams that jump together are each cut at their own jump, and the others at the
    time of that jump."""
    received = {name: as_times(stream.receive_ns) for name, stream in streams.items()}
    jumps = sorted(
        (int(received[name][jump.at]), int(received[name][jump.at - 1]), name, jump.at)
        for name, stream in streams.items()
        for jump in find_jumps(stream)
        if not 0 < jump.step_ns <= SAME_CLOCK_NS  # these leave the stamps in order, and near
    )
    events: list[tuple[int, dict[str, int]]] = []
    for after_ns, before_ns, name, at in jumps:
        if not events or name in events[-1][1] or before_ns > events[-1][0] + SAME_CLOCK_NS:
            events.append((after_ns, {}))
        events[-1][1][name] = at
    slices = {}
    for name, times in received.items():
        cuts = [own.get(name, int(np.searchsorted(times, when))) for when, own in events]
        slices[name] = [slice(*ends) for ends in pairwise([0, *sorted(cuts), len(times)])]
    return [{name: slices[name][i] for name in streams} for i in range(len(events) + 1)]


def _lasts(leads: Times, at: int) -> bool:
    """Says whether the change in clock offset at message `at` persists."""
    if not _MIN_MESSAGES <= at <= len(leads) - _MIN_MESSAGES:
        return False
    # In units of the step: 0 is the old clock and 1 the new.
    old, step = leads[at - 1], float(leads[at] - leads[at - 1])
    before = (leads[max(at - _WINDOW, 0) : at] - old) / step
    after = (leads[at : at + _WINDOW] - old) / step
    if after[:_MIN_MESSAGES].min() - before[-_MIN_MESSAGES:].max() < 0.5:
        return False
    shift = np.quantile(after, 0.1) - np.quantile(before, 0.9)
    # A simulation that outruns the recorder's clock gains on it all the time.
    return bool(shift > 0.5 and (step < 0 or np.median(after[:10]) - np.median(before[-10:]) < 1.5))
