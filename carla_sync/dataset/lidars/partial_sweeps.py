"""Finds a LiDAR whose messages each hold a part of a turn, and joins those into whole sweeps.

CARLA gives only the wedge that the LiDAR swept during one tick, and ros-bridge and Isaac Sim
publish that as it is. Such a wedge starts where the one before it ended. A LiDAR with a narrow
field of view sees the same wedge every time, and is left alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag import Topic
from carla_sync.errors import Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.point_times import TIME_FIELDS, UnusablePointTimes, point_times
from carla_sync.sync.clocks import Times, as_times, stamp_fault

# A reader takes a message's number, and returns its points, or None if it does not decode.
Reader = Callable[[int], Array | None]

_LEAST_POINTS = 16
# A cloud that covers more than this is a whole sweep, perhaps with a mast in the way.
_WHOLE_DEG = 345.0
_FIRST_PROBES, _MOST_PROBES = 6, 200
# The next wedge may start this share of a wedge's width away from the end of the last.
_SEAM_SHARE = 0.25
# Wedges that miss a whole turn by less than this are taken to divide it evenly.
_EVEN_DEG = 3.0
_ROUNDING_DEG = 1e-3


class Arc(NamedTuple):
    """Holds the range of azimuths that a cloud covers, anticlockwise from `start_deg`."""

    start_deg: float
    width_deg: float

    @property
    def end_deg(self) -> float:
        return self.start_deg + self.width_deg

    def holds(self, azimuths_deg: Array) -> Array:
        return (
            azimuths_deg - self.start_deg + _ROUNDING_DEG
        ) % 360 <= self.width_deg + 2 * _ROUNDING_DEG


@dataclass(frozen=True, eq=False)
class PartialSweeps:
    """Says which messages of a topic make up each whole sweep, and joins them."""

    # The usual width of one message's wedge.
    wedge_deg: float
    # For each sweep, the numbers of its messages. Empty if the wedges make no whole sweep.
    sweeps: Sequence[range] = ()
    # If they do not divide a turn evenly, a sweep takes only a part of its first message.
    overlaps: bool = False

    def note(self, topic: str) -> Note:
        start = f"Each cloud of {topic} covers only about {self.wedge_deg:.0f} degrees of a sweep"
        if self.sweeps:
            sentence = (
                f"{start}, so they are joined into {counted(len(self.sweeps), 'whole sweep')}."
            )
        else:
            sentence = (
                f"{start}, and the rest was not recorded. In CARLA, set the LiDAR's sensor_tick to "
                "0 or its rotation_frequency to the tick rate; or use the clouds as they are."
            )
        return Note("partial-sweep", sentence, (Option("keep_partial_sweeps"),))

    def joined_topic(self, topic: Topic) -> Topic:
        """Returns the topic with one message for each sweep, which has its last part's times."""
        last = [parts[-1] for parts in self.sweeps]
        return replace(
            topic,
            stamps_ns=as_times(topic.timing.stamps_ns)[last],
            receive_ns=topic.receive_ns[last],
            arrival_ns=topic.arrival_ns[last],
            frame_numbers=None,
        )

    def join(self, topic: Topic, sweep: int, read: Callable[[int], Array]) -> Array:
        """Returns a sweep's points as they were measured. Their `time` is in seconds from the last
        part's stamp, so that de-skewing moves each part by its own pose. Raises DecodeError."""
        numbers, times_ns = self.sweeps[sweep], _times_ns(topic)
        parts = [
            _with_time(read(n).reshape(-1), int(times_ns[n]), int(times_ns[numbers[-1]]))
            for n in numbers
        ]
        if len({part.dtype for part in parts}) > 1:
            raise DecodeError("the parts of its sweep have different fields")
        if self.overlaps and len(parts) > 1 and (newer := arc_of(np.concatenate(parts[1:]))):
            parts[0] = parts[0][~newer.holds(_azimuths_deg(parts[0]))]
        return np.concatenate(parts)


def find_partial_sweeps(topic: Topic, read: Reader, image_stamps_ns: Times) -> PartialSweeps | None:
    """Works out how a topic's partial sweeps join, or returns None if each message already has all
    that the LiDAR sees. Where there is a choice, the sweeps end at `image_stamps_ns`."""
    arcs = _first_arcs(len(topic), read) if len(topic.frame_ids) <= 1 else {}
    pairs = [(arcs[number - 1], arc) for number, arc in arcs.items() if number - 1 in arcs]
    if len(pairs) < 2:
        return None
    wedge_deg = float(np.median([arc.width_deg for arc in arcs.values()]))
    view_deg = _covered_deg(list(arcs.values()))
    # CARLA centres a narrow view on the LiDAR's x axis, so one side alone is every second wedge.
    is_one_side = all(_apart_deg(2 * arc.start_deg, 0) < 10 for arc in arcs.values())
    if is_one_side and 170 < wedge_deg <= view_deg + 1 < 185 and "carla" in topic.name.split("/"):
        return PartialSweeps(180)
    advances_deg = [_advance_deg(*pair) for pair in pairs if _adjoin(*pair)]
    if len(advances_deg) < 0.6 * len(pairs):
        is_steady = all(abs(arc.width_deg - wedge_deg) < 0.1 * wedge_deg for arc in arcs.values())
        skips = all(_covered_deg(pair) > 1.9 * wedge_deg for pair in pairs)
        return PartialSweeps(wedge_deg) if is_steady and skips else None
    # The last point of a wedge lies one ray short of the next wedge, so a view looks that short.
    advance_deg = float(np.mean(advances_deg))
    view_deg = 360.0 if view_deg > _WHOLE_DEG else view_deg + max(advance_deg - wedge_deg, 0)
    steps_ns = np.diff(times_ns := _times_ns(topic), prepend=times_ns[0])
    tick_ns = max(float(np.median(steps_ns[1:])), 1)
    if np.mean(abs(steps_ns[1:] / tick_ns - (steps_ns[1:] / tick_ns).round()) < 0.1) < 0.9:
        shares, breaks = _measured_shares(len(topic), read, view_deg)
        return PartialSweeps(advance_deg, _sweeps(shares, breaks), overlaps=True)
    breaks = abs(steps_ns / tick_ns - 1) > 0.5
    count = round(view_deg / advance_deg)
    if count < 2 or (view_deg == 360 and abs(count * advance_deg - 360) > _EVEN_DEG):
        shares = np.full(len(topic), advance_deg / view_deg)
        return PartialSweeps(advance_deg, _sweeps(shares, breaks), overlaps=True)
    sweeps = [
        sweep
        for run in _runs(breaks)
        for sweep in _even_sweeps(run, count, times_ns, np.sort(image_stamps_ns))
    ]
    return PartialSweeps(view_deg / count, sweeps)


def arc_of(points: Array | None) -> Arc | None:
    """Returns the azimuths that a cloud covers, or None if it has too few points to tell."""
    if points is None or not all(_is_column(points, axis) for axis in "xy"):
        return None
    azimuths_deg = np.sort(_azimuths_deg(points))
    azimuths_deg = azimuths_deg[~np.isnan(azimuths_deg)]
    if len(azimuths_deg) < _LEAST_POINTS:
        return None
    gaps_deg = np.diff(azimuths_deg, append=azimuths_deg[0] + 360)
    widest = int(gaps_deg.argmax())
    return Arc(float(azimuths_deg[(widest + 1) % len(gaps_deg)]), float(360 - gaps_deg[widest]))


def _is_column(points: Array, name: str) -> bool:
    return name in (points.dtype.names or ()) and not points.dtype[name].shape


def _azimuths_deg(points: Array) -> Array:
    """Returns each point's azimuth, or NaN for a ray with no return."""
    x, y = (points[axis].reshape(-1).astype(float) for axis in "xy")
    return np.where((x != 0) | (y != 0), np.degrees(np.arctan2(y, x)), np.nan)


def _first_arcs(count: int, read: Reader) -> dict[int, Arc]:
    """Returns the azimuth range of each of a topic's first clouds, by message index, reading on
    while they cover new directions. The result is empty if any cloud is a whole sweep. Several are
    read because even a driver that sends whole sweeps may begin with a partial one."""
    arcs: dict[int, Arc] = {}
    covered_deg, grew_at = 0.0, 0
    for number in range(min(count, _MOST_PROBES)):
        if arc := arc_of(read(number)):
            if arc.width_deg > _WHOLE_DEG:
                return {}
            arcs[number] = arc
            if (now_deg := _covered_deg(list(arcs.values()))) > covered_deg + 0.5 * arc.width_deg:
                covered_deg, grew_at = now_deg, number
        if arcs and number >= grew_at + _FIRST_PROBES:
            break
    return arcs


def _covered_deg(arcs: Sequence[Arc]) -> float:
    """Returns how many degrees of azimuth the arcs cover together, counting narrow gaps between
    them as covered."""
    directions_deg = np.arange(0, 360, 0.25)
    seen_deg = directions_deg[np.any([arc.holds(directions_deg) for arc in arcs], axis=0)]
    gaps_deg = np.diff(seen_deg, append=seen_deg[:1] + 360)
    seam_deg = max(_SEAM_SHARE * min(_narrower_deg(arc) for arc in arcs), 0.25)
    return float(gaps_deg[gaps_deg <= seam_deg].sum())


def _narrower_deg(arc: Arc) -> float:
    return min(arc.width_deg, 360 - arc.width_deg)


def _apart_deg(one_deg: float, other_deg: float) -> float:
    return abs((one_deg - other_deg + 180) % 360 - 180)


def _seams_deg(one: Arc, following: Arc) -> tuple[float, float]:
    """Returns the gap between two arcs if the LiDAR spins anticlockwise, and if clockwise."""
    return (
        _apart_deg(one.end_deg, following.start_deg),
        _apart_deg(one.start_deg, following.end_deg),
    )


def _adjoin(one: Arc, following: Arc) -> bool:
    limit_deg = _SEAM_SHARE * min(_narrower_deg(one), _narrower_deg(following))
    return min(_seams_deg(one, following)) < limit_deg


def _advance_deg(one: Arc, following: Arc) -> float:
    """Returns the angle from the middle of one cloud's azimuth range to the middle of the next, in
    the direction that the LiDAR spins."""
    anticlockwise, clockwise = _seams_deg(one, following)
    moved_deg = following.start_deg - one.start_deg + (following.width_deg - one.width_deg) / 2
    return (moved_deg if anticlockwise <= clockwise else -moved_deg) % 360


def _times_ns(topic: Topic) -> Times:
    return as_times(topic.arrival_ns if stamp_fault(topic.timing) else topic.timing.stamps_ns)


def _measured_shares(count: int, read: Reader, view_deg: float) -> tuple[Array, Array]:
    """Returns two arrays: the fraction of a sweep that each cloud covers, and whether a cloud is
    missing before it. Both are measured from the points, because the stamps show neither if the
    simulator's time steps vary in length."""
    arcs = [arc_of(read(number)) for number in range(count)]
    seams_deg = np.array(
        [
            min(_seams_deg(a, b)) if a and b and _adjoin(a, b) else np.nan
            for a, b in pairwise([None, *arcs])
        ]
    )
    widths_deg = np.array([arc.width_deg if arc else 0.0 for arc in arcs])
    return (widths_deg + np.nan_to_num(seams_deg)) / view_deg, np.isnan(seams_deg)


def _runs(breaks: Array) -> list[range]:
    """Returns the ranges of consecutive messages, split wherever a message is missing."""
    edges = sorted({0, *np.flatnonzero(breaks).tolist(), len(breaks)})
    return [range(start, end) for start, end in pairwise(edges)]


def _sweeps(shares: Array, breaks: Array) -> list[range]:
    """Returns the range of messages that makes up each whole sweep. `shares` is the fraction of a
    revolution that each message covers, and `breaks` marks those that follow a gap."""
    sweeps = []
    for run in _runs(breaks):
        turns = np.cumsum(np.append(0, shares[run.start : run.stop]))
        ends = np.flatnonzero(np.diff(np.floor(turns + 1e-3))) + 1
        starts = np.searchsorted(turns, turns[ends] - 1 + 1e-3, "right") - 1
        sweeps += [run[start:end] for start, end in zip(starts, ends, strict=True)]
    return sweeps


def _even_sweeps(run: range, count: int, times_ns: Times, image_stamps_ns: Times) -> list[range]:
    """Cuts a run of messages into sweeps of `count` wedges that end as near to the images'
    timestamps as they can."""

    def gap_ms(first: int) -> float:
        ends_ns = times_ns[run[first + count - 1 :: count]]
        if not len(ends_ns) or not len(image_stamps_ns):
            return np.inf
        after = np.searchsorted(image_stamps_ns, ends_ns)
        beside = image_stamps_ns[np.clip([after - 1, after], 0, len(image_stamps_ns) - 1)]
        return round(float(np.median(abs(beside - ends_ns).min(axis=0))) / 1e6)

    first = min(range(count), key=gap_ms)
    return [run[start : start + count] for start in range(first, len(run) - count + 1, count)]


def _with_time(points: Array, stamp_ns: int, sweep_ns: int) -> Array:
    """Replaces any point times by `time`, in seconds from the sweep's stamp."""
    try:
        own = point_times(points, stamp_ns)
    except UnusablePointTimes:
        own = None
    kept = [name for name in points.dtype.names or () if name not in TIME_FIELDS]
    timed = np.empty(len(points), [*((name, points.dtype[name]) for name in kept), ("time", "<f4")])
    timed[kept] = points[kept]
    timed["time"] = (stamp_ns - sweep_ns) / 1e9 + (own.offsets_s if own else 0)
    return timed
