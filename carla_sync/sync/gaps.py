"""Estimates how many messages each step between a stream's stamps skips.

A steady sensor stamps its messages near the ticks of its own clock. The ticks are found from many
stamps together, so that jitter averages out, and a tick without a message is a lost one. A stream
that has no such ticks shows only the gaps that are longer than its jitter can explain.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from carla_sync.sync.clocks import Times

Floats = NDArray[np.float64]

# When most messages are lost, the usual step is several periods, so shorter ones are tried too.
_PERIOD_QUANTILES = (0.5, 0.25, 0.1, 0.03)
_MOST_PERIODS_PER_STEP = 20
# How many stamps on each side of a step may be averaged. The first pass only refines the period.
_WINDOWS = (1, 1, 2, 4, 8, 16, 32, 64)
_LEAST_WINDOWS = 6
# The number of false losses that jitter may be expected to cause in a complete stream, and the
# share of the losses found that may be false in any other.
_FALSE_LOSSES, _FALSE_SHARE = 0.003, 0.05
# These are in periods. A clock is rejected if its typical error is above the first, and needs no
# longer window if every error is below the second.
_MOST_PHASE_ERROR, _SAFE_PHASE_ERROR = 0.2, 0.15
_MOST_SHARED_TICKS = 0.2
# Stamps that are further from their ticks on average, in periods, now and then pass the next tick.
_CLEAN_ERROR = 0.11
_END_STEPS = 3
# A run of this many late stamps, or of early ones, still counts as jitter if the stream recovers.
_LONGEST_LATE, _LONGEST_EARLY, _LONGEST_IRREGULAR_LATE = 200, 4, 6


class _Clock(NamedTuple):
    """Describes a periodic clock that was fitted to a stream's stamps."""

    period_ns: float
    # The number of stamps whose average best gives the ticks' phase. That is many where each stamp
    # has its own error, and one where the errors add up.
    window: int
    # In periods, how far the stamps after a step typically disagree with those before it.
    phase_error: float


class Gaps(NamedTuple):
    """Holds a stream's period, and the number of messages missing between each two stamps."""

    period_ns: float
    # For each step, the number of messages that it skips.
    missing: Times
    # False for a stream so irregular that it seems to report on events, and not at a rate.
    has_rate: bool = True


def find_gaps(steps_ns: Times) -> Gaps:
    """Estimates a stream's period and its missing messages from the intervals between its sorted,
    distinct stamps. There must be at least two intervals."""
    times_ns = np.append(0, np.cumsum(steps_ns, dtype=float))
    for clock in _likely_clocks(steps_ns, times_ns):
        if (missing := _empty_ticks(times_ns, clock)) is not None:
            return Gaps(clock.period_ns, missing)
    return _gaps_beyond_jitter(steps_ns)


def _likely_clocks(steps_ns: Times, times_ns: Floats) -> Iterator[_Clock]:
    """Gives the periodic clocks that fit the stamps better than chance would, the slowest first."""
    ordered = np.sort(steps_ns)
    for share in _PERIOD_QUANTILES:
        step_ns = ordered[int(share * (len(ordered) - 1))]
        if ordered[3 * (len(ordered) - 1) // 4] / step_ns > _MOST_PERIODS_PER_STEP:
            return
        guess_ns = float(ordered[abs(ordered / step_ns - 1) < 0.5].mean())
        clock = _fit_clock(times_ns, guess_ns)
        if abs(clock.period_ns / guess_ns - 1) > 0.25 or clock.phase_error > _MOST_PHASE_ERROR:
            continue
        # It takes more evidence to conclude that most messages are lost.
        is_usual = np.median(ordered) < 1.5 * clock.period_ns
        limits = (0, 0.5) if is_usual else (0.3, 0.95)
        agreement = np.cos(2 * np.pi * steps_ns / clock.period_ns).mean()
        if agreement > np.clip(2.7 / math.sqrt(len(steps_ns)), *limits):
            yield clock


def _empty_ticks(times_ns: Floats, clock: _Clock) -> Times | None:
    """Counts the clock's ticks that have no message, for each step between stamps. Returns None if
    the stamps do not follow this clock."""
    periods = times_ns / clock.period_ns
    around = _window_sums(np.exp(2j * np.pi * periods), clock.window - 1, clock.window)
    periods -= np.unwrap(np.angle(around)) / (2 * np.pi)
    ticks = np.rint(periods).astype(np.int64)
    if (np.diff(ticks) <= 0).mean() > _MOST_SHARED_TICKS or _is_a_slower_rate(np.diff(ticks)):
        return None
    missing = np.diff(_without_spikes(ticks - np.arange(len(ticks)), _LONGEST_LATE)).clip(0)
    # Nothing beyond the ends can show that the stamps there are only early or late.
    errors = abs(periods - ticks)
    if errors.mean() > _CLEAN_ERROR:
        for ends in (missing[:_END_STEPS], missing[-_END_STEPS:]):
            ends[ends <= 2] = 0
    if clock.window == 1:  # each stamp then sets the phase itself, and only its step has an error
        errors = abs(np.diff(times_ns / clock.period_ns - ticks))
    for end in (0, -1):
        if missing[end] == 1 and errors[end] > 0.25:
            missing[end] = 0
    # A step is miscounted where the phase is wrong by half a period.
    miscounted = len(missing) * math.erfc(0.5 / math.sqrt(2) / max(clock.phase_error, 1e-9)) / 2
    is_sure = miscounted < _FALSE_LOSSES + _FALSE_SHARE * np.count_nonzero(missing)
    return missing if is_sure else None


def _fit_clock(times_ns: Floats, period_ns: float) -> _Clock:
    """Fits a periodic clock to the stamps, starting from `period_ns`. It averages the stamps' phase
    over ever more messages, and returns the fit with the smallest phase error."""
    count, fits = len(times_ns), []
    for window in (w for w in _WINDOWS if w == 1 or w * _LEAST_WINDOWS <= count):
        phases = np.exp(2j * np.pi * times_ns / period_ns)
        before, after = _window_sums(phases, window - 1, 1), _window_sums(phases, 0, window)
        changes = after[1:] * before[:-1].conj()
        drift = np.angle(changes.sum())
        apart_ns = times_ns[window:] - times_ns[:-window]
        usual_ns = apart_ns[apart_ns <= 3 * np.median(apart_ns)].mean()
        period_ns = 1 / (1 / period_ns - drift / (2 * np.pi * usual_ns))
        errors = np.angle(changes * np.exp(-1j * drift)) / (2 * np.pi)
        # A long window gives few independent errors, which may be small by chance.
        margin = 1 + 2 * math.sqrt((window - 1) / count)
        fits.append(_Clock(period_ns, window, margin * math.sqrt(np.mean(errors**2))))
        if len(fits) > 1 and abs(errors).max() < _SAFE_PHASE_ERROR:
            break
    return min(fits[1:], key=lambda fit: fit.phase_error)


def _window_sums(values: NDArray[Any], back: int, on: int) -> NDArray[Any]:
    """Sums `values[i - back : i + on]` for each i."""
    totals = np.pad(np.append(0, values.cumsum()), (back, on), mode="edge")
    return totals[back + on :][: len(values)] - totals[: len(values)]


def _is_a_slower_rate(steps: Times) -> bool:
    """Says whether the intervals between stamps, counted in ticks of the fitted clock, show a
    sensor slower than that clock and not lost messages. A rate of 12 Hz in a simulation that ticks
    at 20 Hz takes two ticks for most steps. Losses at random never make one long step so common."""
    lengths, counts = np.unique(steps, return_counts=True)
    return bool(lengths[counts.argmax()] > 1 and counts.max() > 0.45 * len(steps))


def _without_spikes(delays: NDArray[Any], longest_late: int) -> NDArray[Any]:
    """Removes short spikes from the messages' delays behind a steady clock, and keeps the lasting
    rises. A lost message delays all later ones by a period, while a late or early stamp moves only
    itself."""
    from scipy.ndimage import grey_closing, grey_opening  # slow to import, and needed only here

    padded = np.pad(delays, longest_late, mode="edge")
    # Single late stamps go first, or the stamps between one and a loss would pass for early ones.
    filled = grey_closing(grey_opening(padded, 2), _LONGEST_EARLY + 1)
    levelled = grey_opening(filled, longest_late + 1)
    return levelled[longest_late:-longest_late]


def _gaps_beyond_jitter(steps_ns: Times) -> Gaps:
    """Counts missing messages in a stream with no steady clock, using only the gaps that are too
    long to be jitter."""
    period_ns = float(steps_ns[steps_ns <= 3 * np.quantile(steps_ns, 0.75)].mean())
    periods = steps_ns / period_ns
    low, high = np.quantile(periods, (0.05, 0.9))
    spread = min(max(1 - low, high - 1), 0.99)
    # Even messages at random times hardly ever leave a longer gap than this.
    longest = math.log(len(periods) / _FALSE_LOSSES)
    jitter = np.clip(2 * spread / (1 - spread), 0.5, longest)
    rises = np.diff(_without_spikes(np.append(0, np.cumsum(periods - 1)), _LONGEST_IRREGULAR_LATE))
    missing = np.where(rises > jitter, np.rint(rises), 0).astype(np.int64)
    return Gaps(period_ns, missing, has_rate=bool(jitter < longest))
