"""Groups a bag's image and cloud topics by physical sensor.

A sensor has one main stream. Every other topic gets an `Origin`, which says how it comes from a
sensor or that it comes from none. Where the evidence is weak, a topic stays a sensor of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.dataset.cameras.camera_info import CameraHistory
from carla_sync.dataset.sensors.clouds import CloudGrouping
from carla_sync.dataset.sensors.images import group_images
from carla_sync.dataset.sensors.recorded import Reader, RecordedTopic
from carla_sync.dataset.streams import Origin, Role, Stream
from carla_sync.errors import Note
from carla_sync.messages.kinds import Kind

# A bag that is shorter than this may have caught just one message of its only camera or LiDAR.
_STREAMING_NS = 650_000_000
_DESCRIPTIONS = {
    Origin.COPY: "another form of {}",
    Origin.CAMERA_CLOUD: "a cloud made from the images of {}",
    Origin.MERGED: "a cloud merged from {}",
    Origin.PANORAMA: "a panoramic image made from the points of {}",
    Origin.MAP: "a map, not a sensor's measurements",
    Origin.SENT_ONCE: "sent only once, so it is not a running sensor",
    Origin.VISUALISATION: "a visualisation, not a camera's own images",
}


def with_origins(
    bag: Bag, streams: Sequence[Stream], read: Reader, cameras: Mapping[str, CameraHistory]
) -> dict[str, Stream]:
    """Returns these image and cloud streams by topic, with `origin` and `made_from` filled in."""
    topics = [RecordedTopic(stream, bag.topics[stream.topic], read) for stream in streams]
    running = [topic for topic in topics if topic.count > 2]
    is_long = any(np.ptp(topic.topic.arrival_ns) > _STREAMING_NS for topic in running)
    kinds = {topic.stream.kind for topic in (topics if is_long else running)}
    once = [topic for topic in topics if topic.stream.kind in kinds and _is_sent_once(topic)]
    images, clouds = (
        [topic for topic in topics if topic.stream.kind is kind and topic not in once]
        for kind in (Kind.IMAGE, Kind.CLOUD)
    )
    found = {topic: (Origin.SENT_ONCE, list[RecordedTopic]()) for topic in once}
    found |= group_images(images, clouds, cameras)
    found |= CloudGrouping(bag, clouds, [image for image in images if image not in found]).origins()
    result = {stream.topic: stream for stream in streams}
    for topic, (origin, sources) in found.items():
        # A source may itself have turned out to be a copy.
        mains = [m for s in sources for m in (found[s][1] if s in found else [s])]
        role = Role.PANORAMA if origin is Origin.PANORAMA else topic.stream.role
        made_from = tuple(dict.fromkeys(main.name for main in mains))
        result[topic.name] = replace(topic.stream, role=role, origin=origin, made_from=made_from)
    return result


def described(origin: Origin, made_from: Sequence[str]) -> str:
    """Returns a phrase that says where a topic's data comes from, such as "a cloud merged from
    front and rear"."""
    return _DESCRIPTIONS[origin].format(" and ".join(made_from) or "a sensor that was not recorded")


def set_aside_notes(streams: Iterable[Stream]) -> list[Note]:
    """Returns a note on each stream that is left out because it is not a sensor's main stream."""
    return [
        Note(
            "set-aside",
            f"{s} is left out unless you name it: it is {described(s.origin, s.made_from)}.",
        )
        for s in streams
        if s.origin
    ]


def _is_sent_once(topic: RecordedTopic) -> bool:
    """Says whether a topic sent only one message. A recorder may store a latched message again in
    each of a bag's files, so rare and identical messages count as one."""
    if topic.count == 1:
        return True
    steps_ns = np.diff(topic.topic.arrival_ns)
    is_rare = len(steps_ns) > 0 and np.median(steps_ns) > _STREAMING_NS
    if not is_rare or np.ptp(topic.stamps_ns) or topic.first is None:
        return False
    last = topic.values(len(topic.topic) - 1)
    return last is not None and last.tobytes() == topic.first.tobytes()
