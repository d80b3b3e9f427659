"""Works out what kind of sensor a message comes from.

The content decides, and the topic's name only chooses among the roles that the content allows. The
functions need no bag, so live nodes follow the same rules.
"""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from carla_sync.dataset.streams import Role, Stream
from carla_sync.files.text import file_names
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, ros_bridge
from carla_sync.messages.cdr import Payload, frame_name
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import VELODYNE_SCAN, Kind, kind_of

RING_FIELDS = ("ring", "channel", "laser_id", "line")

_BY_TYPE = {
    cdr.IMU: Role.IMU,
    cdr.NAV_SAT_FIX: Role.GNSS,
    cdr.ODOMETRY: Role.ODOMETRY,
    cdr.BOXES_3D: Role.BOXES_3D,
    ros_bridge.OBJECTS: Role.BOXES_3D,
    cdr.BOXES_2D: Role.BOXES_2D,
}
_BY_KIND = {Kind.IMAGE: Role.COLOUR, Kind.CLOUD: Role.LIDAR}
# The most reliable names come first. A variance, a component or a compensated value is not the
# range rate.
_RANGE_RATE = [
    re.compile(f"(?!.*(comp|ground|abs|var|std|rms|cov|_[xyz]$)).*({words})", re.IGNORECASE)
    for words in ("range_?rate|radial_?(vel|speed)|^v_?r$", "doppler", "velocity|speed")
]
# Some LiDARs measure velocity too, but with far more points.
_MOST_RADAR_POINTS = 20_000
# Noise and shading keep most neighbouring pixels of a photo apart.
_FLAT_SHARE = 0.8
_SAMPLED_ROWS = 128
_MOST_CLASSES, _NO_CLASS = 64, 255
_CITYSCAPES_ROAD = (128, 64, 128)


def stream_of_type(topic: str, type_name: str) -> Stream:
    """Describes a topic from its message type alone, before any message has been seen."""
    kind = kind_of(type_name)
    role = _BY_TYPE.get(type_name) or role_by_kind(kind)
    return Stream(file_names([topic])[0], kind, topic, type_name, role=role)


def examined(
    topic: str, payload: Payload, encoding: str | None = None
) -> tuple[Stream, Array | None]:
    """Describes a topic from one of its messages, and also returns that message's pixels or points.
    `encoding` replaces the one that a raw image declares. Raises DecodeError."""
    stream = stream_of_type(topic, payload.type)
    if stream.kind is Kind.IMAGE:
        image = decode_image(payload, encoding)
        pixels = image.pixels()
        role = image_role(topic, image.encoding, pixels)
        return replace(stream, frame_id=image.frame_id, encoding=image.encoding, role=role), pixels
    if stream.kind is Kind.CLOUD or payload.type == VELODYNE_SCAN:
        cloud = decode_cloud(payload)
        role = cloud_role(topic, cloud.points)
        return replace(stream, kind=Kind.CLOUD, frame_id=cloud.frame_id, role=role), cloud.points
    return replace(stream, frame_id=frame_name(payload.message().header.frame_id)), None


def image_role(name: str, encoding: str, pixels: Array) -> Role:
    """Classifies an image as colour, depth, labels, instances or events, from its pixels and its
    topic's name. Colour pixels are in BGR(A) order."""

    def says(words: str) -> bool:
        return bool(re.search(words, name, re.IGNORECASE))

    channels = np.atleast_3d(pixels[:: 1 + len(pixels) // _SAMPLED_ROWS])
    is_grey = channels.shape[2] < 3
    channels = channels[..., : 1 if is_grey else 3]
    if is_grey and pixels.dtype.kind == "f":
        return Role.DEPTH
    if is_grey and pixels.itemsize >= 4:
        return Role.LABELS if says("semantic|label|class") else Role.INSTANCES
    repeats = (channels[:, 1:] == channels[:, :-1]).all(axis=2)
    is_flat = repeats.sum() >= _FLAT_SHARE * repeats.size
    if is_flat and says("instance|panoptic"):
        return Role.INSTANCES
    if is_flat and says("semantic|semseg|(?<![a-z])seg|label|class|mask"):
        return Role.LABELS
    if is_grey and pixels.itemsize == 2:
        return Role.DEPTH if encoding.upper().startswith("16UC1") or says("depth") else Role.COLOUR
    if is_grey:
        return Role.LABELS if is_flat and _holds_class_ids(channels[..., 0]) else Role.COLOUR
    # Events are drawn in full blue and full red on black.
    if not channels[..., 1].any() and np.isin(channels, (0, 255)).all():
        is_sparse = 0 < channels.any(axis=2).mean() < 0.5
        return Role.EVENTS if is_sparse or says("dvs|event") else Role.COLOUR
    if _is_packed_depth(channels):
        return Role.DEPTH
    is_palette = is_flat and (channels == _CITYSCAPES_ROAD).all(2).any()
    return Role.LABELS if is_palette else Role.COLOUR


def _is_packed_depth(pixels: Array) -> bool:
    """Says whether an image is CARLA's raw depth. That has its lowest byte in red, which looks like
    noise, and its highest in blue, whereas a photo's channels change together."""
    blue, _, red = abs(np.diff(pixels.astype(float), axis=0)).sum(axis=(0, 1))
    return bool(pixels.dtype == np.uint8 and red > max(5 * blue, 20 * pixels[..., 0].size))


def _holds_class_ids(pixels: Array) -> bool:
    """Says whether a grey image holds class ids: a few small values that jump at outlines. A dark
    photo changes in steps of one instead."""
    ids = np.unique(pixels[pixels != _NO_CLASS])
    steps = abs(np.diff(pixels.astype(int)))
    is_few = 2 <= len(ids) <= _MOST_CLASSES and np.median(pixels) < _MOST_CLASSES
    return bool(is_few and (steps == 1).sum() < 2 * (steps > 1).sum())


def cloud_role(name: str, points: Array) -> Role:
    """Classifies a cloud as LiDAR, radar or events, from its fields, size and topic's name."""
    fields = set(points.dtype.names or ())
    if fields & {"pol", "polarity"} and "z" not in fields:
        return Role.EVENTS
    signs = (
        "radar" in name.lower(),
        bool(range_rate_field(fields) or rcs_field(fields)),
        points.size < _MOST_RADAR_POINTS and fields.isdisjoint(RING_FIELDS),
    )
    return Role.RADAR if sum(signs) >= 2 else Role.LIDAR


def range_rate_field(fields: Collection[str]) -> str | None:
    """Returns the name of the radar field that holds the velocity along the ray, if any."""
    return next((name for rule in _RANGE_RATE for name in fields if rule.match(name)), None)


def rcs_field(fields: Collection[str]) -> str | None:
    """Returns the name of the field that holds the radar cross-section, if any."""
    return next((name for name in fields if "rcs" in name.lower()), None)


def role_by_kind(kind: Kind) -> Role:
    """Returns the default role for a kind of message: colour for images, and LiDAR for clouds."""
    return _BY_KIND.get(kind, Role.OTHER)
