"""Lays out the report as tables of text, for both the terminal and the HTML page."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from carla_sync.alignment.drift import ALIGNED, MISALIGNED, NOT_CHECKED, UNKNOWN
from carla_sync.dataset.sensors.grouping import described
from carla_sync.errors import Note, Option
from carla_sync.files.text import counted
from carla_sync.inspection.report import BagReport, ComparedSensors, TopicReport, ValueRange
from carla_sync.sync.clocks import SAME_CLOCK_NS

DIFFERS = "differs"
# Shown in place of a latency that is too large to be one.
OTHER_CLOCK = "other clock"


class TextTable(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # How many of the last columns hold numbers.
    figures: int


def headline(report: BagReport) -> Note:
    """Returns the report's first line, with the number of messages and the duration. It also
    suggests a larger synchronisation threshold if that would pair more messages."""
    text = f"{counted(report.messages, 'message')} over {report.duration_s:,.1f} s of log time."
    if not report.needs_threshold or not (threshold_ms := report.suggested_threshold_ms):
        return Note("headline", text)
    text += (
        " At these rates, a larger threshold would synchronise more messages of "
        f"{report.reference} with the other sensors."
    )
    return Note("headline", text, (Option("threshold_ns", threshold_ms * 10**6),))


def all_clear(report: BagReport) -> str:
    """Returns the closing sentence of a report that has no findings."""
    states = [mount.state for mount in report.mounts.values()]
    if NOT_CHECKED in report.mounts.values():
        return "No findings, but the camera mounts were not checked."
    if unknown := states.count(UNKNOWN):
        return f"No findings, but {unknown} of {len(states)} camera mounts could not be checked."
    return "Nothing wrong was found."


def mount_rows(report: BagReport) -> Iterator[tuple[str, str, str, str]]:
    """Yields a table row for each camera whose calibration against the LiDAR was checked: the
    result's code, the result in words, the camera's topic and the reason."""
    words = {ALIGNED: "checked and good", UNKNOWN: "could not be checked"}
    for camera, mount in report.mounts.items():
        if mount == NOT_CHECKED:
            continue
        reason = "See the findings." if mount.state == MISALIGNED else mount.reason
        yield mount.state, words.get(mount.state, mount.state), camera, reason


def tables(report: BagReport) -> list[TextTable]:
    topics = report.topics.items()
    timing = ("topic", "count", "rate Hz", "jitter ms", "missing", "longest step ms", "latency ms")
    sensors = [row for name, topic in topics for row in _sensor_rows(name, topic)]
    values = [
        (name if i == 0 else "", field, *_range_cells(field, found))
        for name, topic in topics
        for i, (field, found) in enumerate(topic.values.items())
    ]
    found = [
        TextTable("Timing", timing, [_timing_row(name, topic) for name, topic in topics], 6),
        TextTable("Sensors", ("topic", "holds"), sensors, 0),
        TextTable("Values", ("topic", "field", "min", "max", "finite"), values, 3),
    ]
    if other := report.against:
        columns = ("topic", "measure", "this bag", "other bag", "")
        rows = list(_comparison_rows(other.comparison))
        found.insert(0, TextTable(f"Against {other.bag}", columns, rows, 3))
    return [table for table in found if table.rows]


def _number(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    # Rounding hides floating-point dust such as 6e-17, and adding zero turns -0 into 0.
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{round(value, 15) + 0.0:.4g}"


def _timing_row(name: str, topic: TopicReport) -> tuple[str, ...]:
    figures = topic.count, topic.rate_hz, topic.jitter_ms, topic.missing, topic.longest_step_ms
    latency_ms = topic.latency_ms.median if topic.latency_ms else None
    on_another_clock = latency_ms and abs(latency_ms) * 1e6 > 10 * SAME_CLOCK_NS
    return name, *map(_number, figures), OTHER_CLOCK if on_another_clock else _number(latency_ms)


def _range_cells(field: str, values: ValueRange) -> tuple[str, ...]:
    share = values.finite_share
    # Rounded down, so that one bad value in a million does not read as none.
    finite = "-" if share is None else f"{int(share * 10_000) / 100:g}%"
    # Four digits of a latitude would not tell two places a kilometre apart.
    if field in ("latitude_deg", "longitude_deg") and None not in (values.min, values.max):
        return f"{values.min:.5f}", f"{values.max:.5f}", finite
    return _number(values.min), _number(values.max), finite


def _sensor_rows(name: str, topic: TopicReport) -> Iterator[tuple[str, ...]]:
    if topic.encoding is not None:
        yield name, f"{topic.width} x {topic.height}, {topic.encoding}"
    if points := topic.points:
        varying = f" ({points.min:,} to {points.max:,})" if points.min != points.max else ""
        facts = [f"{points.mean:,.0f} points a sweep{varying}"]
        facts += [f"{topic.channels} channels"] if topic.channels else []
        facts += [f"{topic.sweep_deg} degrees"] if topic.sweep_deg else []
        facts += [f"to {topic.range_m.max:,.1f} m"] if topic.range_m else []
        yield name, ", ".join(facts)
    if topic.origin:
        yield "" if topic.examined else name, described(topic.origin, topic.made_from)
    if topic.point_times:
        yield "", topic.point_times


def _comparison_rows(comparison: Sequence[ComparedSensors]) -> Iterator[tuple[str, ...]]:
    for pair in comparison:
        names = [pair.topic or "(absent)"]
        if pair.other_topic != pair.topic:
            names.append(f"  against {pair.other_topic or '(absent)'}")
        rows = [
            (m.measure, _number(m.this), _number(m.other), DIFFERS * m.differs)
            for m in pair.measures
        ]
        for name, row in zip_longest(names, rows):
            yield name or "", *(row or ("",) * 4)
