"""Works out when each point of a LiDAR sweep was measured.

Drivers agree on neither the field, its unit, its origin nor which end of the sweep the header
marks. Neither name nor type settles these, so they are worked out from the values.
"""

import re
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array

_NAMES = ("time", "t", "timestamp", "time_stamp", "offset_time", "time_offset", "timestamps")
# A time is in two fields, as seconds and nanoseconds, or in one.
_FIELDS = (("time_sec", "time_nsec"), *((name,) for name in _NAMES))
TIME_FIELDS = tuple(name for group in _FIELDS for name in group)
TIME_UNITS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_LONGEST_SWEEP_S = 1.5
SHARE_OF_SWEEP = {"start": 0.0, "middle": 0.5, "end": 1.0}
_ROBOSENSE = re.compile("rs_?lidar|robosense", re.IGNORECASE)


def no_point_times(topic: str, frame_id: str) -> str:
    """Returns the clause which tells the user that a cloud has no per-point times. It adds the fix
    for RoboSense, the only driver that leaves them out by default."""
    clause = "no point times, so it cannot be de-skewed"
    if _ROBOSENSE.search(f"{topic} {frame_id}"):
        return f"{clause}; build rslidar_sdk with POINT_TYPE XYZIRT to add them"
    return clause


class UnusablePointTimes(Exception):
    """Reports why a cloud's per-point times cannot be used, as a clause to follow the topic's
    name."""


class PointTimes(NamedTuple):
    """Holds each point's time relative to the header stamp, and how the driver stored those
    times."""

    fields: tuple[str, ...]
    unit: str
    is_absolute: bool
    # One for each point, from the header stamp, so a clock offset moves them with it.
    offsets_s: Array
    first_s: float
    last_s: float

    @property
    def stamp_marks(self) -> str:
        """Says whether the header stamp marks the `start`, `middle` or `end` of the sweep."""
        share = -self.first_s / (self.last_s - self.first_s)
        return "start" if share < 0.25 else "end" if share > 0.75 else "middle"

    def describe(self) -> str:
        origin = "absolute" if self.is_absolute else "relative"
        return (
            f"point times in `{', '.join(self.fields)}` are {origin} {self.unit} over "
            f"{(self.last_s - self.first_s) * 1e3:.1f} ms, and the header stamp marks the "
            f"{self.stamp_marks} of the sweep"
        )


def has_time_field(points: Array) -> bool:
    return any(set(group) <= set(points.dtype.names or ()) for group in _FIELDS)


def point_times(
    points: Array, stamp_ns: int, unit: str | None = None, stamp_marks: str | None = None
) -> PointTimes | None:
    """Returns a cloud's per-point times, or None if it has no time field or too few points. `unit`
    and `stamp_marks` override what is inferred from the values."""
    names = points.dtype.names or ()
    fields = next((group for group in _FIELDS if set(group) <= set(names)), None)
    if not fields or points.size < 2:
        return None
    field, values = ", ".join(fields), points[fields[0]].astype(np.float64)
    if len(fields) == 2:
        values += points[fields[1]] * 1e-9
    known = values[np.isfinite(values)]
    measured = known[known != 0]
    if len(measured) > 1 and 0 < 100 * np.ptp(measured) < measured.min():
        known = measured  # among absolute times, zero marks a ray with no return
    if not len(known) or known.min() == known.max():
        raise UnusablePointTimes(f"every point has the same time in `{field}`")
    first, last = float(known.min()), float(known.max())
    fitting = [u for u, s in TIME_UNITS.items() if (last - first) * s <= _LONGEST_SWEEP_S]
    if not fitting or unit not in (None, *fitting):
        raise UnusablePointTimes(
            f"the times in `{field}` span more than a sweep in {unit or 'any unit'}"
        )
    unit = unit or fitting[0]
    scale, stamp_s = TIME_UNITS[unit], stamp_ns / 1e9
    first_s, last_s = first * scale, last * scale
    # Near the start of a clock both readings are close; relative times begin or end at zero.
    is_absolute = _distance(stamp_s, first_s, last_s) < _distance(0, first_s, last_s)
    origin_s = stamp_s if is_absolute else 0.0
    if stamp_marks:
        origin_s = first_s + (last_s - first_s) * SHARE_OF_SWEEP[stamp_marks]
    if (apart_s := _distance(origin_s, first_s, last_s)) > _LONGEST_SWEEP_S:
        raise UnusablePointTimes(
            f"the times in `{field}` are on another clock, {apart_s:,.1f} s from the header stamp"
        )
    offsets_s = values * scale - origin_s
    return PointTimes(fields, unit, is_absolute, offsets_s, first_s - origin_s, last_s - origin_s)


def _distance(time_s: float, first_s: float, last_s: float) -> float:
    return max(first_s - time_s, time_s - last_s, 0.0)
