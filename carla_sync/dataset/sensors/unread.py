"""Finds the camera and LiDAR topics that cannot be decoded, and says how to convert them."""

import re
from collections.abc import Iterable

from carla_sync.bags.bag import Topic
from carla_sync.errors import Note
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.kinds import Kind, packet_decoder

_REPUBLISH = "republish it as raw images with image_transport"
# This maps a pattern for a message type to the data that it carries, and how to convert it.
_CONVERTERS = {
    r"sensor_msgs/msg/(MultiEcho)?LaserScan": (Kind.CLOUD, "convert it with laser_geometry"),
    r"sensor_msgs/msg/PointCloud": (Kind.CLOUD, "convert it to PointCloud2"),
    r".*/Compressed\w*PointCloud2?": (Kind.CLOUD, "republish it with point_cloud_transport"),
    r"(?!sensor_msgs).*[./](Point(Cloud|Packet)2?|CustomMsg|LidarScan)": (
        Kind.CLOUD,
        "convert it to PointCloud2",
    ),
    r"(theora_image_transport/.*Packet|.*(H26[45]|FFMPEG|Video)\w*)": (Kind.IMAGE, _REPUBLISH),
    r".*[./](Raw|Compressed|Nitros)?Image\d*m?": (Kind.IMAGE, "convert it to sensor_msgs/Image"),
    r"(event_camera|dvs|prophesee_event)_msgs/.*Event(Packet|Array)": (
        Kind.IMAGE,
        "render its events as images",
    ),
}
_COMMON_WORDS = {"lidar", "points", "packets", "node", "sensing", "scan", "driver"}


def carried_kind(topic: Topic) -> Kind | None:
    """Says whether a topic of another type, such as packets or video, carries images or clouds.
    Returns None if it carries neither."""
    if topic.kind is Kind.PACKETS:  # Ouster sends its IMU's packets in the same message type
        return None if "imu" in topic.name else Kind.CLOUD
    found = _converter(topic)
    return found[0] if found else None


def is_recorded_twice(topic: Topic, decoded: Iterable[Topic]) -> bool:
    """Says whether the sensor of an unreadable topic is also recorded on one of the `decoded`
    topics, as ordinary images or clouds."""
    kind, folder = carried_kind(topic), topic.name.rpartition("/")[0]
    for other in (other for other in decoded if other.kind is kind):
        if kind is Kind.IMAGE:
            is_same = folder in (other.name, other.name.rpartition("/")[0])
            is_same &= other.frame_ids == topic.frame_ids
        elif any(topic.frame_ids):
            is_same = not set(topic.frame_ids).isdisjoint(other.frame_ids)
            is_same |= bool(folder) and other.name.startswith(f"{folder}/")
        else:
            is_same = bool(_words(topic.name) & _words(" ".join([other.name, *other.frame_ids])))
        if is_same:
            return True
    return False


def unread_note(topic: Topic, problem: DecodeError | None = None) -> Note:
    """Returns a note on how to make a topic readable. `problem` is why our own decoder failed."""
    if topic.kind is Kind.PACKETS:
        ours = f"{problem}; or else " if problem else ""
        sentence = (
            f"{topic.name} holds raw LiDAR packets, not points; {ours}play the bag through "
            f"{packet_decoder(topic.type)} and record its PointCloud2 first."
        )
        return Note("packets-only", sentence)
    found = _converter(topic)
    fix = problem or topic.fix or f"{found[1] if found else 'convert it'} first"
    return Note("not-decoded", f"{topic.name}, a {topic.type}, is left out: {fix}.")


def _converter(topic: Topic) -> tuple[Kind, str] | None:
    is_other = topic.kind in (Kind.OTHER, Kind.VIDEO)
    found = (how for pattern, how in _CONVERTERS.items() if re.fullmatch(pattern, topic.type))
    return next(found, None) if is_other else None


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", text.lower())) - _COMMON_WORDS
