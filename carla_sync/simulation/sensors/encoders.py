"""Encodes each kind of sensor's readings as messages, with one table for each interface.

A sensor does not know which interface is in use. It hands its reading to the table's encoder.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np

from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.handedness import ros_azimuth
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, ros_bridge
from carla_sync.messages.clouds import encode_cloud, encode_grid
from carla_sync.messages.images import encode_image
from carla_sync.messages.motion import Placement, encode_fix, encode_imu, vector
from carla_sync.messages.status import WARN, Status, encode_statuses
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.labels import tag_colours
from carla_sync.rig.releases import Release
from carla_sync.simulation.protocol import RawCollision, RawLaneInvasion

# A parent frame, a child frame and the child's place in the parent.
Link = tuple[str, str, Placement]


class Context(NamedTuple):
    """Holds what an encoder needs besides the reading."""

    stamp_ns: int
    frame_id: str
    release: Release
    class_by_tag: Array


class Points(NamedTuple):
    """Holds a LiDAR's or radar's points in ROS axes. A `tag` column has CARLA's semantic tags."""

    xyz: Array
    columns: Mapping[str, Array]


class Impact(NamedTuple):
    event: RawCollision
    # Along the sensor's own ROS axes.
    impulse_n_s: Array


class Encoder(NamedTuple):
    message_type: str
    encode: Callable[[Context, Any], bytes]
    # The size of one pixel or point.
    item_bytes: int = 0


class Interface(NamedTuple):
    encoders: Mapping[SensorType, Encoder]
    # Gives a camera's links from its parent, its frame and its mount. The last ends in the frame
    # of its images.
    camera_links: Callable[[str, str, Array], list[Link]]


def _image(
    encoding: str, pixel_bytes: int, convert: Callable[[Context, Array], Array] = lambda _, p: p
) -> Encoder:
    def encode(at: Context, pixels: Array) -> bytes:
        return encode_image(at.stamp_ns, at.frame_id, convert(at, pixels), encoding)

    return Encoder(cdr.IMAGE, encode, pixel_bytes)


def _cloud(at: Context, points: Points) -> bytes:
    columns = dict(
        ("class_id", at.class_by_tag[column]) if name == "tag" else (name, column)
        for name, column in points.columns.items()
    )
    return encode_cloud(at.stamp_ns, at.frame_id, points.xyz, columns)


def _dvs_cloud(at: Context, events: Array) -> bytes:
    return encode_grid(at.stamp_ns, at.frame_id, events[None], is_dense=False)


def _collision(at: Context, impact: Impact) -> bytes:
    values = {"other_id": impact.event.other_id, "other_type": impact.event.other_type}
    impulse_n_s = (impact.impulse_n_s.round(3) + 0.0).tolist()
    values |= {f"impulse_{axis}": n_s for axis, n_s in zip("xyz", impulse_n_s, strict=True)}
    return encode_statuses(at.stamp_ns, at.frame_id, [Status("collision", values, WARN)])


def _lane_invasion(at: Context, event: RawLaneInvasion) -> bytes:
    status = Status("lane_invasion", {"markings": ",".join(event.markings)}, WARN)
    return encode_statuses(at.stamp_ns, at.frame_id, [status])


def _body_and_optical_links(parent: str, frame: str, parent_from_body: Array) -> list[Link]:
    return [
        (parent, frame, Placement.of(parent_from_body)),
        (frame, f"{frame}_optical", Placement.of(BODY_FROM_OPTICAL)),
    ]


_STANDARD = {
    SensorType.RGB: _image("bgr8", 3, lambda _, bgra: cv2.cvtColor(bgra, cv2.COLOR_BGRA2BGR)),
    SensorType.DEPTH: _image("32FC1", 4),
    SensorType.SEMANTIC: _image("mono8", 1, lambda at, tags: cv2.LUT(tags, at.class_by_tag)),
    SensorType.INSTANCE: _image("32SC1", 4),
    SensorType.DVS: Encoder(cdr.POINT_CLOUD, _dvs_cloud, 13),
    SensorType.LIDAR: Encoder(cdr.POINT_CLOUD, _cloud, 18),
    SensorType.SEMANTIC_LIDAR: Encoder(cdr.POINT_CLOUD, _cloud, 23),
    SensorType.RADAR: Encoder(cdr.POINT_CLOUD, _cloud, 28),
    SensorType.IMU: Encoder(cdr.IMU, lambda at, imu: encode_imu(at.stamp_ns, at.frame_id, **imu)),
    SensorType.GNSS: Encoder(
        cdr.NAV_SAT_FIX, lambda at, fix: encode_fix(at.stamp_ns, at.frame_id, *fix)
    ),
    SensorType.COLLISION: Encoder(cdr.DIAGNOSTICS, _collision),
    SensorType.LANE_INVASION: Encoder(cdr.DIAGNOSTICS, _lane_invasion),
}

# ros-bridge leaves four bytes unused before the elevation.
_RADAR_POINT = np.dtype(
    {
        "names": ["x", "y", "z", "Range", "Velocity", "AzimuthAngle", "ElevationAngle"],
        "formats": ["<f4"] * 7,
        "offsets": [0, 4, 8, 12, 16, 20, 28],
    }
)
# CARLA's types of lane marking, by their numbers.
_MARKINGS = (
    "Other", "Broken", "Solid", "SolidSolid", "SolidBroken", "BrokenSolid", "BrokenBroken",
    "BottsDots", "Grass", "Curb", "NONE",
)  # fmt: skip


def _in_palette(at: Context, tags: Array) -> Array:
    bgra = np.array([(b, g, r, 255) for r, g, b in tag_colours(at.release)], np.uint8)
    # CARLA, too, starts the palette again for a tag beyond its end.
    return bgra.view(np.uint32).ravel().take(tags, mode="wrap")[..., None].view(np.uint8)


def _bridge_cloud(at: Context, points: Points) -> bytes:
    """Encodes a cloud without `ring`, which ros-bridge lacks. It keeps `time` and the point labels
    if the rig asks for them."""
    columns = {name: column for name, column in points.columns.items() if name != "ring"}
    return _cloud(at, Points(points.xyz, columns))


def _bridge_semantic_cloud(at: Context, points: Points) -> bytes:
    rest = dict(points.columns)
    columns = {
        "CosAngle": rest.pop("cos_angle"),
        "ObjIdx": rest.pop("object_id"),
        "ObjTag": rest.pop("tag").astype(np.uint32),
    }
    return _bridge_cloud(at, Points(points.xyz, columns | rest))


def _bridge_radar_cloud(at: Context, points: Points) -> bytes:
    given, grid = points.columns, np.zeros((1, len(points.xyz)), _RADAR_POINT)
    to_the_right_rad = ros_azimuth(given["azimuth"])
    columns = *points.xyz.T, given["range"], given["velocity"], to_the_right_rad, given["elevation"]
    for name, column in zip(_RADAR_POINT.names or (), columns, strict=True):
        grid[name] = column
    return encode_grid(at.stamp_ns, at.frame_id, grid, is_dense=True)


def _bridge_collision(at: Context, impact: Impact) -> bytes:
    """Encodes a CarlaCollisionEvent. As in ros-bridge, the impulse stays in CARLA's left-handed
    world axes."""
    header, event = cdr.header(at.stamp_ns, at.frame_id), impact.event
    impulse = vector(event.impulse_n_s)
    return cdr.serialise(cdr.make(ros_bridge.COLLISION, header, event.other_id, impulse))


def _bridge_lane_invasion(at: Context, event: RawLaneInvasion) -> bytes:
    numbers = [_MARKINGS.index(name) if name in _MARKINGS else 0 for name in event.markings]
    header = cdr.header(at.stamp_ns, at.frame_id)
    return cdr.serialise(cdr.make(ros_bridge.LANE_INVASION, header, np.array(numbers, np.int32)))


def optical_link(parent: str, frame: str, parent_from_body: Array) -> list[Link]:
    """Returns a camera's one transform, straight from its parent to its optical frame."""
    return [(parent, frame, Placement.of(parent_from_body @ BODY_FROM_OPTICAL))]


_ROS_BRIDGE = _STANDARD | {
    SensorType.RGB: _image("bgra8", 4),
    SensorType.SEMANTIC: _image("bgra8", 4, _in_palette),
    SensorType.LIDAR: Encoder(cdr.POINT_CLOUD, _bridge_cloud, 16),
    SensorType.SEMANTIC_LIDAR: Encoder(cdr.POINT_CLOUD, _bridge_semantic_cloud, 24),
    SensorType.RADAR: Encoder(cdr.POINT_CLOUD, _bridge_radar_cloud, _RADAR_POINT.itemsize),
    SensorType.COLLISION: Encoder(ros_bridge.COLLISION, _bridge_collision),
    SensorType.LANE_INVASION: Encoder(ros_bridge.LANE_INVASION, _bridge_lane_invasion),
}

INTERFACES = {
    "standard": Interface(_STANDARD, _body_and_optical_links),
    "ros_bridge": Interface(_ROS_BRIDGE, optical_link),
}
