"""Reports where a bag departs from ROS's conventions. Our readers resolve or refuse each of these,
but other tools may not, so it is best corrected at the source."""

from collections.abc import Iterator

from carla_sync.dataset.checks.findings import Finding, error, info, warning
from carla_sync.dataset.checks.sensor import Sensor
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.files.text import counted


def mixed_frames(sensor: Sensor) -> Iterator[Finding]:
    """Warns if the messages of one topic have more than one `frame_id`."""
    if len(frame_ids := _frame_ids(sensor)) > 1:
        message = (
            f"Its messages name {len(frame_ids):,} tf frames, such as {frame_ids[0]} and "
            f"{frame_ids[1]}. Each message is transformed by its own frame_id, but every sensor "
            "should have its own topic."
        )
        yield warning("mixed-frames", sensor.topic, message, count=len(frame_ids))


def changing_intrinsics(sensor: Sensor) -> Iterator[Finding]:
    """Reports a camera whose camera_info changes during the bag."""
    frames = sensor.frames
    history = frames.catalogue.cameras.get(sensor.topic) if isinstance(frames, BagFrames) else None
    if history and (changes := len(history.models) - max(len(_frame_ids(sensor)), 1)) > 0:
        message = (
            f"Its camera_info holds {changes + 1:,} different calibrations during the bag. "
            "carla_sync uses the one that was valid at each image's time, but most tools read "
            "only the first; keep the zoom and the calibration constant while recording."
        )
        yield info("camera-info-changes", sensor.topic, message, count=changes)


def transform_tree(sensor: Sensor) -> Iterator[Finding]:
    """Reports the bag's transforms that tf2 would get wrong or ignore, such as a frame with two
    parents. It runs only for the reference sensor, so that each is reported once."""
    frames = sensor.frames
    if not isinstance(frames, BagFrames) or sensor.stream.name != frames.reference:
        return
    links = sensor.tree.links
    for link in links.recorded:
        if link.dispute:
            yield error(link.dispute.code, None, link.dispute.sentence)
    disputed = {link.child for link in links.recorded if link.dispute}
    for child in dict.fromkeys(link.child for link in links.recorded):
        if child not in disputed and len(parents := links.parents_of(child)) > 1:
            message = (
                f"{child} has two parents, {' and '.join(parents)}. carla_sync can read both "
                "links, but tf2 keeps only the last; publish one of them."
            )
            yield warning("two-parents", None, message)
    for parent, child in {(t.parent, t.child): t for t in frames.static_transforms if t.since_ns}:
        message = (
            f"{parent} -> {child} changes on /tf_static. carla_sync uses the transform that was "
            "valid at each message's time, but tf2 applies the last one to all messages; if the "
            "transform is meant to change, publish it on /tf instead."
        )
        yield warning("static-changes", None, message)
    for topic in sorted(frames.transforms.descriptions):
        yield info(
            "urdf-mounts",
            topic,
            "The fixed joints of this URDF give the sensor transforms that tf lacks.",
        )
    for topic, count in frames.transforms.ignored.items():
        if count:
            message = (
                f"Ignored {counted(count, 'pose')} on this topic, as tf2 would, for lacking a "
                "frame name, linking a frame to itself or holding invalid numbers; correct the "
                "publisher."
            )
            yield warning("invalid-transforms", topic, message, count=count)


def _frame_ids(sensor: Sensor) -> list[str]:
    if not isinstance(sensor.frames, BagFrames):
        return []
    return list(filter(None, sensor.frames.bag.topics[sensor.topic].frame_ids))
