"""Two bags' sensors, side by side."""

from collections.abc import Iterator
from typing import Any

from carla_sync.inspection.report import Report

# A label, and the keys that lead to the figure.
_MEASURES = {
    "rate (Hz)": ("rate_hz",),
    "points per sweep": ("points", "mean"),
    "channels": ("channels",),
    "sweep (degrees)": ("sweep_deg",),
    "range, median (m)": ("range_m", "median"),
    "range, max (m)": ("range_m", "max"),
    **{f"intensity, {key}": ("values", "intensity", key) for key in ("min", "mean", "max")},
    "width": ("width",),
    "height": ("height",),
    "encoding": ("encoding",),
    **{f"pixels, {key}": ("values", "pixels", key) for key in ("mean", "max")},
}
_NOTABLE_RATIO = 0.1
_NOTABLE_SHARE = 0.01


def compare(report: Report, other: Report) -> list[dict[str, Any]]:
    """An entry for each sensor of either bag. Where it has no counterpart, that topic is None."""
    mine, theirs = (
        {name: topic for name, topic in bag["topics"].items() if "values" in topic}
        for bag in (report, other)
    )
    return [
        {
            "topic": name,
            "other_topic": other_name,
            "measures": list(_measures(mine.get(name, {}), theirs.get(other_name, {}))),
        }
        for name, other_name in _counterparts(mine, theirs)
    ]


def _counterparts(mine: Report, theirs: Report) -> Iterator[tuple[Any, Any]]:
    """By name, and then each of the rest with the next of the same sort."""
    spare = [name for name in theirs if name not in mine]
    for name, topic in mine.items():
        alike = (other for other in spare if _sort(theirs[other]) == _sort(topic))
        other_name = name if name in theirs else next(alike, None)
        if other_name in spare:
            spare.remove(other_name)
        yield name, other_name
    yield from ((None, name) for name in spare)


def _sort(topic: Report) -> tuple[object, ...]:
    if "points" in topic:
        return "cloud", "channels" in topic, "class_shares" in topic
    if "pixels" in topic["values"]:
        is_measure = topic["encoding"][:2] in ("16", "32")
        return "image", is_measure, "class_shares" in topic
    return (topic["type"],)


def _measures(mine: Report, theirs: Report) -> Iterator[dict[str, Any]]:
    for label, keys in _MEASURES.items():
        a, b = (_at(topic, keys) for topic in (mine, theirs))
        if a is not None or b is not None:
            is_exact = isinstance(a, str) or None in (a, b) or keys[0] in ("channels", "width")
            differs = a != b if is_exact else abs(a - b) > _NOTABLE_RATIO * max(abs(a), abs(b))
            yield {"measure": label, "this": a, "other": b, "differs": differs}
    shares, other_shares = (topic.get("class_shares", {}) for topic in (mine, theirs))
    for name in shares | other_shares:
        a, b = shares.get(name, 0), other_shares.get(name, 0)
        differs = abs(a - b) > max(_NOTABLE_SHARE, _NOTABLE_RATIO * max(a, b)) or not a or not b
        yield {"measure": f"share of class {name}", "this": a, "other": b, "differs": differs}


def _at(topic: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        topic = (topic or {}).get(key)
    return topic
