"""Measures a stream's rate, clock offset and drift from its header stamps and receive times.

Every function takes any sequence of integer nanoseconds: a whole bag, or a live window. Receive
time includes the transport delay, so an offset measured against it is only as good as that.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]
AnyTimes = Times | Sequence[int]

# Transport delays stay below this, so streams further apart are on different clocks.
SAME_CLOCK_NS = 1_000_000_000
TAI_MINUS_UTC_NS = 37_000_000_000
_MIN_DRIFT_NS = 5_000_000
_DRIFT_BINS = 32
_MIN_DRIFT_BINS = 8


class Timing(NamedTuple):
    """Holds the header stamps and receive times of one stream's messages, in order of arrival."""

    stamps_ns: AnyTimes
    receive_ns: AnyTimes


class ClockDrift(NamedTuple):
    """Holds a straight line fitted to a clock's offset over time. A positive rate means that the
    clock runs fast."""

    parts_per_billion: int
    # The line's offset at the first message and at the last.
    start_ns: int
    end_ns: int
    # How far a typical message is from the line.
    residual_ns: int
    # Whether the drift is large enough to matter, and too steady to be jitter or a change in
    # transport delay.
    is_significant: bool


def as_times(times_ns: AnyTimes) -> Times:
    return np.asarray(times_ns, np.int64)


def period_ns(stamps_ns: AnyTimes) -> int | None:
    """Returns the typical interval between messages, which dropped and reordered messages do not
    affect. Returns None with fewer than two distinct stamps."""
    steps = np.diff(np.unique(as_times(stamps_ns)))
    if not len(steps):
        return None
    middle = np.sort(steps)[(len(steps) - 1) // 2]
    return round(steps[abs(steps - middle) <= middle // 2].mean())


def jitter_ns(stamps_ns: AnyTimes, period: int) -> int:
    """Returns the standard deviation of the intervals between stamps, leaving out those that skip a
    message."""
    steps = np.diff(np.unique(as_times(stamps_ns)))
    usual = steps[2 * steps < 3 * period]
    return round(usual.std()) if len(usual) else 0


def leads_ns(stream: Timing, other: Timing | None = None) -> tuple[Times, Times]:
    """Returns a topic's receive times, and its clock offset at each: how far its header stamps were
    ahead of those of `other`, or by default of the receiver's clock. Two streams are compared only
    over the time in which both ran, which cancels the receiver's clock even if simulated time ran
    at another speed."""
    received = as_times(stream.receive_ns)
    leads = as_times(stream.stamps_ns) - received
    if other is None:
        return received, leads
    other_received, other_leads = leads_ns(other)
    base, origin = _median(other_leads), other_received[0]
    shared = (received >= origin) & (received <= other_received[-1])
    if not shared.any():
        return received, leads - base
    wander = np.interp(received[shared] - origin, other_received - origin, other_leads - base)
    return received[shared], leads[shared] - base - wander.astype(np.int64)


def offset_ns(stream: Timing, other: Timing | None = None) -> int:
    """Returns the median of the stream's clock minus the other stream's, or minus the receiver's.
    Neither stream may be empty."""
    return _median(leads_ns(stream, other)[1])


def is_tai_shift(offset: int) -> bool:
    """Says whether an offset in nanoseconds is close to the 37 s between TAI and UTC."""
    return abs(abs(offset) - TAI_MINUS_UTC_NS) < SAME_CLOCK_NS


def drift(stream: Timing, other: Timing | None = None) -> ClockDrift | None:
    """Fits the drift of the stream's clock against the other stream's, or the receiver's. Returns
    None if there are too few messages."""
    return fit_drift(*leads_ns(stream, other))


def pair_gaps_ns(stamps_ns: AnyTimes, other_ns: AnyTimes) -> tuple[Times, Times] | None:
    """Measures how two topics' timestamps slide against each other. Returns the slower topic's
    stamps and, at each, the time by which `stamps_ns` is later than `other_ns`, unwrapped across
    periods. Returns None unless one rate is a multiple of the other and there are enough
    messages."""
    own, other = np.unique(as_times(stamps_ns)), np.unique(as_times(other_ns))
    own_period, other_period = period_ns(own), period_ns(other)
    if own_period is None or other_period is None:
        return None
    sign, slow, fast = (1, other, own) if own_period < 1.5 * other_period else (-1, own, other)
    period = min(own_period, other_period)
    slow = slow[(slow >= fast[0]) & (slow <= fast[-1])]
    if len(slow) < 3 * _DRIFT_BINS:
        return None
    turns = np.exp(2j * np.pi * sign * (fast[np.searchsorted(fast, slow)] - slow) / period)
    bins = np.array_split(turns, _DRIFT_BINS)
    means = np.array([part.mean() for part in bins])
    if np.median(abs(means)) < 0.7:
        return None
    centres = np.repeat(np.unwrap(np.angle(means)), [len(part) for part in bins])
    angles = centres + np.angle(turns * np.exp(-1j * centres))
    return slow, (angles / (2 * np.pi) * period).astype(np.int64)


def fit_drift(times_ns: Times, leads: Times) -> ClockDrift | None:
    """Fits a line to clock offsets over time, or returns None if there are too few. It uses the
    medians of equal groups of messages, so stalls and outliers do not move it."""
    count = min(_DRIFT_BINS, len(leads) // 3)
    if count < _MIN_DRIFT_BINS:
        return None
    base = _median(leads)
    elapsed, change = (times_ns - times_ns[0]).astype(float), (leads - base).astype(float)
    x, y = (
        np.array([np.median(part) for part in np.array_split(values, count)])
        for values in (elapsed, change)
    )
    if x[-1] <= x[0]:
        return None
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1)
    start = y.mean() - slope * x.mean()
    total = abs(slope * elapsed[-1])
    return ClockDrift(
        round(slope * 1e9),
        base + round(start),
        base + round(start + slope * elapsed[-1]),
        round(np.median(abs(change - start - slope * elapsed))),
        bool(total >= _MIN_DRIFT_NS and total > 12 * (y - slope * x).std()),
    )


def _median(values: Times) -> int:
    """Returns the median as an exact integer. A float would round a Unix time to 256 ns."""
    return int(np.partition(values, len(values) // 2)[len(values) // 2])


class StampFault(NamedTuple):
    """Describes why a stream's header stamps are unusable."""

    code: str
    cause: str


def is_unset(stamps_ns: Times) -> NDArray[Any]:
    """Returns a mask of the stamps that were never set: the zeros, except at the start of a clock
    that really counts from zero."""
    following = np.append(stamps_ns[1:], 0)
    return (stamps_ns == 0) & ~((following > 0) & (following <= SAME_CLOCK_NS))


def stamp_fault(stream: Timing) -> StampFault | None:
    """Returns the fault if a stream's stamps are all zero, mostly constant or in the wrong unit,
    and otherwise None."""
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
