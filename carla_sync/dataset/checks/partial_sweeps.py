"""Checks that each of a LiDAR's clouds is a whole sweep."""

from collections.abc import Iterator

from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.dataset.checks.sensor import Sensor
from carla_sync.dataset.sources.bag_frames import BagFrames


def whole_sweeps(lidar: Sensor) -> Iterator[Finding]:
    """Reports the partial sweeps that were joined when the bag was read, and reports an error if
    the parts do not add up to a whole sweep."""
    frames, stream = lidar.frames, lidar.stream
    if not isinstance(frames, BagFrames) or not (found := frames.partial_sweeps.get(stream.name)):
        return
    note = found.note(stream.topic)
    figures = {"count": len(frames.bag.topics[stream.topic]), "degrees": round(found.wedge_deg)}
    yield (warning if found.sweeps else error)(
        note.code, stream.topic, note.sentence, *note.options, **figures
    )
