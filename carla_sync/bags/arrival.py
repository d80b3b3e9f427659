"""The order in which a topic's messages arrived, through clock restarts and several recorders."""

from collections.abc import Mapping

import numpy as np

from carla_sync.errors import BadInputError
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times
from carla_sync.sync.jumps import run_numbers


def arrival_times(receive_ns: Times, series_starts: list[int], bag_span_ns: int) -> Times:
    """The receive times, made to run on where a recorder's own clock restarted. Each series of
    files begins at one of `series_starts`, and may begin at any time."""
    runs = np.concatenate([run_numbers(own) for own in np.split(receive_ns, series_starts[1:])])
    return np.asarray(receive_ns + runs * (bag_span_ns + SAME_CLOCK_NS // 10))


def without_repeats(
    topic: str, receive_ns: Times, digests: Times, starts: Mapping[str, int], *, is_sensor: bool
) -> Times:
    """The numbers of the messages that no earlier series holds too. `starts` gives each series'
    first message by its first file. Two drives at the same time are refused."""
    is_repeat = np.zeros(len(receive_ns), bool)
    series = np.split(np.arange(len(receive_ns)), [*starts.values()][1:])
    earlier: dict[str, Times] = {}
    for name, own in zip(starts, series, strict=True):
        for other_name, other in earlier.items():
            from_ns, to_ns = receive_ns[other].min(), receive_ns[other].max()
            apart_ns = np.maximum(from_ns - receive_ns[own], receive_ns[own] - to_ns)
            near, during = own[apart_ns <= SAME_CLOCK_NS], own[apart_ns <= 0]
            if not len(near):
                continue
            is_repeat[near] |= np.isin(digests[near], digests[other])
            # A few messages may cross the seam between two splits.
            is_seam = len(during) < 2 or (
                np.ptp(receive_ns[during]) < SAME_CLOCK_NS and 2 * len(during) < len(own)
            )
            if is_sensor and not is_seam and is_repeat[during].mean() < 0.5:
                raise BadInputError(
                    f"{other_name} and {name} hold different messages of {topic} for the same "
                    "time, so they are not one drive; give one file, or a folder for each drive."
                )
        earlier[name] = own
    return np.flatnonzero(~is_repeat)
