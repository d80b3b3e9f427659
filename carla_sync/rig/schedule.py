"""Works out when sensors report, in exact arithmetic. Time counts from the end of the warm-up."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from carla_sync.rig.model import Scenario

_ENDLESS_S = 1e9


def exact(value: float) -> Fraction:
    """Converts a rate or a time to a fraction, such as 0.1 to 1/10, so that schedules have no
    rounding errors."""
    return Fraction(value).limit_denominator(1_000_000)


def run_ticks(scenario: Scenario) -> int:
    duration_s = _ENDLESS_S if scenario.until_stopped else scenario.duration
    return math.floor(exact(duration_s) * exact(scenario.tick_hz))


def run_seconds(scenario: Scenario) -> Fraction:
    """Returns the run's duration, rounded down to whole ticks."""
    return run_ticks(scenario) / exact(scenario.tick_hz)


def reports_between(rate_hz: Fraction, after_s: Fraction, until_s: Fraction) -> int:
    """Counts the messages that a sensor at `rate_hz` sends after `after_s`, up to and including
    `until_s`. It sends one at each multiple of its period."""
    # Every sensor asks on every tick, and Fraction's own product is ten times as slow.
    before, by_the_end = (
        time_s.numerator * rate_hz.numerator // (time_s.denominator * rate_hz.denominator)
        for time_s in (after_s, until_s)
    )
    return by_the_end - before


def planned_messages(scenario: Scenario, rate_hz: float) -> int:
    """Counts a run's messages at a rate. Returns 0 for a run that goes on until it is stopped."""
    if scenario.until_stopped:
        return 0
    return reports_between(exact(rate_hz), Fraction(0), run_seconds(scenario))


def rays_per_channel(lidar_attributes: Mapping[str, Any], step_s: Fraction) -> int:
    """Returns how many rays each channel casts in a tick. As in CARLA, halves are rounded up."""
    share = lidar_attributes["points_per_second"] * step_s / lidar_attributes["channels"]
    return int(share + Fraction(1, 2))
