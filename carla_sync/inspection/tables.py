"""The report as tables of text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from carla_sync.alignment.watch import ALIGNED, MISALIGNED, UNKNOWN
from carla_sync.inspection.report import Report
from carla_sync.sync.clocks import SAME_CLOCK_NS

DIFFERS = "differs"


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # The columns before this hold text, and the rest numbers.
    first_number: int = 1


def headline(report: Report) -> str:
    text = f"{report['messages']:,} messages over {report['duration_s']:,.1f} s."
    if threshold_ms := report["suggested_threshold_ms"]:
        text += (
            f" To match to {report['reference']}, the rates suggest --threshold-ms {threshold_ms}."
        )
    return text


def all_clear(report: Report) -> str:
    """For a report with no findings."""
    states = [mount["state"] for mount in report["mounts"].values()]
    if unknown := states.count(UNKNOWN):
        return f"No findings, but {unknown} of {len(states)} camera mounts could not be checked."
    return "Nothing wrong was found."


def mount_rows(report: Report) -> Iterator[tuple[str, str, str, str]]:
    """For each camera: the state, that state in words, the topic and the reason."""
    for camera, mount in report["mounts"].items():
        state = mount["state"]
        reason = "See the findings." if state == MISALIGNED else mount["reason"]
        words = {ALIGNED: "checked and good", UNKNOWN: "could not be checked"}.get(state, state)
        yield state, words, camera, reason


def tables(report: Report) -> list[Table]:
    topics = report["topics"]
    found = [
        Table(
            "Timing",
            ("topic", "count", "rate Hz", "jitter ms", "missing", "longest step ms", "latency ms"),
            [_timing_row(name, topic) for name, topic in topics.items()],
        ),
        Table("Sensors", ("topic", "holds"), list(_sensor_rows(topics)), 2),
        Table(
            "Values",
            ("topic", "field", "min", "max", "finite"),
            [
                (name if i == 0 else "", field, *_extent_cells(extent))
                for name, topic in topics.items()
                for i, (field, extent) in enumerate(topic.get("values", {}).items())
            ],
            2,
        ),
    ]
    if against := report.get("against"):
        columns = ("topic", "measure", "this bag", "other bag", "")
        found.insert(
            0, Table(f"Against {against['bag']}", columns, list(_against_rows(against)), 2)
        )
    return [table for table in found if table.rows]


def _number(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def _timing_row(name: str, topic: Report) -> tuple[str, ...]:
    keys = ("count", "rate_hz", "jitter_ms", "missing", "longest_step_ms")
    latency_ms = topic["latency_ms"] and topic["latency_ms"]["median"]
    on_another_clock = latency_ms and abs(latency_ms) * 1e6 > 10 * SAME_CLOCK_NS
    latency = "other clock" if on_another_clock else _number(latency_ms)
    return name, *(_number(topic[key]) for key in keys), latency


def _extent_cells(extent: Report) -> tuple[str, ...]:
    share = extent["finite_share"]
    # Rounded down, so that one bad value in a million does not read as none.
    finite = "-" if share is None else f"{int(share * 10_000) / 100:g}%"
    return _number(extent["min"]), _number(extent["max"]), finite


def _sensor_rows(topics: Report) -> Iterator[tuple[str, ...]]:
    for name, topic in topics.items():
        if "encoding" in topic:
            yield name, f"{topic['width']} x {topic['height']}, {topic['encoding']}"
        if points := topic.get("points"):
            facts = [
                f"{points['mean']:,.0f} points a sweep ({points['min']:,} to {points['max']:,})"
            ]
            facts += [f"{topic['channels']} channels"] if topic.get("channels") else []
            facts += [f"{topic['sweep_deg']} degrees"] if topic.get("sweep_deg") else []
            facts += [f"to {topic['range_m']['max']:,.1f} m"] if "range_m" in topic else []
            yield name, ", ".join(facts)
            if "point_times" in topic:
                yield "", topic["point_times"]


def _against_rows(against: Report) -> Iterator[tuple[str, ...]]:
    for pair in against["comparison"]:
        names = [pair["topic"] or "(absent)"]
        if pair["other_topic"] != pair["topic"]:
            names.append(f"  against {pair['other_topic'] or '(absent)'}")
        rows = [
            (m["measure"], _number(m["this"]), _number(m["other"]), DIFFERS * m["differs"])
            for m in pair["measures"]
        ]
        rows += [("", "", "", "")] * (len(names) - len(rows))
        yield from ((names[i] if i < len(names) else "", *row) for i, row in enumerate(rows))
