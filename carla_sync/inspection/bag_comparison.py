"""Compares the sensors of two bags, measure by measure."""

from collections.abc import Iterator, Mapping

from carla_sync.inspection.report import BagReport, ComparedMeasure, ComparedSensors, TopicReport

_NOTABLE_RATIO = 0.1
_NOTABLE_SHARE = 0.01
# Any difference in these measures is marked, however small.
_EXACT = ("channels", "width")


def compare(report: BagReport, other: BagReport) -> list[ComparedSensors]:
    """Returns one comparison for each sensor that either bag has."""
    mine, theirs = ({n: t for n, t in bag.topics.items() if t.examined} for bag in (report, other))
    return [
        ComparedSensors(
            topic=name,
            other_topic=other_name,
            measures=list(_measures(mine.get(name or ""), theirs.get(other_name or ""))),
        )
        for name, other_name in _counterparts(mine, theirs)
    ]


def _counterparts(
    mine: Mapping[str, TopicReport], theirs: Mapping[str, TopicReport]
) -> Iterator[tuple[str | None, str | None]]:
    """Pairs the bags' topics by name, and each remaining one with the next of its type."""
    spare = {name: _sensor_type(topic) for name, topic in theirs.items() if name not in mine}
    for name, topic in mine.items():
        alike = (other for other, found in spare.items() if found == _sensor_type(topic))
        other_name = name if name in theirs else next(alike, None)
        spare.pop(other_name or "", None)
        yield name, other_name
    yield from ((None, name) for name in spare)


def _sensor_type(topic: TopicReport) -> tuple[object, ...]:
    return topic.role, bool(topic.class_shares)


def _figures(topic: TopicReport) -> dict[str, str | float | None]:
    points, reach = topic.points, topic.range_m
    intensity, pixels = topic.values.get("intensity"), topic.values.get("pixels")
    return {
        "rate (Hz)": topic.rate_hz,
        "points per sweep": points.mean if points else None,
        "channels": topic.channels,
        "sweep (degrees)": topic.sweep_deg,
        **{f"range, {key} (m)": getattr(reach, key, None) for key in ("median", "max")},
        **{f"intensity, {key}": getattr(intensity, key, None) for key in ("min", "mean", "max")},
        "width": topic.width,
        "height": topic.height,
        "encoding": topic.encoding,
        **{f"pixels, {key}": getattr(pixels, key, None) for key in ("mean", "max")},
    }


def _measures(mine: TopicReport | None, theirs: TopicReport | None) -> Iterator[ComparedMeasure]:
    figures, other_figures = (_figures(topic) if topic else {} for topic in (mine, theirs))
    for label in figures | other_figures:
        a, b = figures.get(label), other_figures.get(label)
        if isinstance(a, int | float) and isinstance(b, int | float) and label not in _EXACT:
            differs = abs(a - b) > _NOTABLE_RATIO * max(abs(a), abs(b))
        else:
            differs = a != b
        if a is not None or b is not None:
            yield ComparedMeasure(measure=label, this=a, other=b, differs=differs)
    shares, other_shares = (topic.class_shares if topic else {} for topic in (mine, theirs))
    for name in shares | other_shares:
        a, b = shares.get(name, 0), other_shares.get(name, 0)
        differs = abs(a - b) > max(_NOTABLE_SHARE, _NOTABLE_RATIO * max(a, b)) or not a or not b
        yield ComparedMeasure(measure=f"share of class {name}", this=a, other=b, differs=differs)
