"""Header stamps that cannot be matched on at all."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, Timing, as_times


class StampFault(NamedTuple):
    code: str
    cause: str


def is_unset(stamps_ns: Times) -> NDArray[Any]:
    """Zero stamps, except at the start of a clock that really counts from zero."""
    following = np.append(stamps_ns[1:], 0)
    return (stamps_ns == 0) & ~((following > 0) & (following <= SAME_CLOCK_NS))


def stamp_fault(stream: Timing) -> StampFault | None:
    stamps, received = as_times(stream.stamps_ns), as_times(stream.receive_ns)
    stamped = ~is_unset(stamps)
    if len(stamps) and not stamped.any():
        return StampFault("zero-stamps", "every header stamp is zero")
    steps, receive_steps = np.diff(stamps[stamped]), np.diff(received[stamped])
    if len(steps) < 2:
        return None
    if (repeated := float(np.mean(steps == 0))) > 0.6:
        return StampFault(
            "constant-stamps", f"{repeated:.0%} of the header stamps repeat the one before"
        )
    step, receive_step = float(np.median(steps)), float(np.median(receive_steps))
    # No sensor reports this fast or this slowly, while the receive times look like one.
    if step > 0 and not 500_000 < step < 2e9 and 1e6 <= receive_step <= 5e9:
        thousands = math.log10(step / receive_step) / 3
        if round(thousands) and abs(thousands - round(thousands)) < 0.1:
            pace = "fast" if thousands > 0 else "slowly"
            return StampFault(
                "stamp-unit",
                f"the header stamps advance {1000 ** abs(round(thousands)):,} times too {pace}, "
                "so the driver fills them in the wrong unit",
            )
    return None
