"""Defines the message types that we use, and serialises them to and from CDR bytes."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from carla_sync.errors import Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages import ros_bridge

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
PICTURES = (IMAGE, COMPRESSED_IMAGE)
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
IMU = "sensor_msgs/msg/Imu"
NAV_SAT_FIX = "sensor_msgs/msg/NavSatFix"
ODOMETRY = "nav_msgs/msg/Odometry"
TF = "tf2_msgs/msg/TFMessage"
DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"
CLOCK = "rosgraph_msgs/msg/Clock"
FLOAT32 = "std_msgs/msg/Float32"
STRING = "std_msgs/msg/String"
MARKERS = "visualization_msgs/msg/MarkerArray"
BOXES_2D = "vision_msgs/msg/Detection2DArray"
BOXES_3D = "vision_msgs/msg/Detection3DArray"

# Deserialising bad bytes raises one of these. Early releases of rosbags 0.11 do not wrap them in
# SerdeError.
MALFORMED = (SerdeError, struct.error, ValueError, IndexError, AssertionError)
NO_BYTES = np.empty(0, np.uint8)
# CDR aligns each number to its size, counting from the end of these four bytes.
LITTLE_ENDIAN = b"\0\1\0\0"

# The fields of vision_msgs 4, which Humble and Jazzy share and rosbags does not ship.
_DETECTION = (
    "std_msgs/Header header;ObjectHypothesisWithPose[] results;BoundingBox{}D bbox;string id"
)
_VISION_FIELDS = {
    "ObjectHypothesis": "string class_id;float64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis;geometry_msgs/PoseWithCovariance pose",
    "Point2D": "float64 x;float64 y",
    "Pose2D": "Point2D position;float64 theta",
    "BoundingBox2D": "Pose2D center;float64 size_x;float64 size_y",
    "BoundingBox3D": "geometry_msgs/Pose center;geometry_msgs/Vector3 size",
    "Detection2D": _DETECTION.format(2),
    "Detection3D": _DETECTION.format(3),
    "Detection2DArray": "std_msgs/Header header;Detection2D[] detections",
    "Detection3DArray": "std_msgs/Header header;Detection3D[] detections",
}
# Other packages' sensor messages. A bag need not carry their definitions.
_SENSOR_FIELDS = {
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header;int32 width;"
    "int32 height;string encoding;uint64 pts;uint8 flags;bool is_bigendian;uint8[] data",
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp;string frame_id;"
    "uint8[] data;string format",
    "velodyne_msgs/msg/VelodynePacket": "builtin_interfaces/Time stamp;uint8[1206] data",
    "velodyne_msgs/msg/VelodyneScan": "std_msgs/Header header;VelodynePacket[] packets",
}


class Message(NamedTuple):
    """Holds a serialised message with its topic and time."""

    topic: str
    stamp_ns: int
    data: bytes


@cache
def typestore() -> Typestore:
    store = get_typestore(Stores.ROS2_HUMBLE)
    vision = {f"vision_msgs/msg/{name}": fields for name, fields in _VISION_FIELDS.items()}
    for name, fields in (
        vision | _SENSOR_FIELDS | ros_bridge.FIELDS | ros_bridge.OLDER_FIELDS
    ).items():
        store.register(get_types_from_msg(fields.replace(";", "\n"), name))
    return store


def prepare(type_names: Iterable[str]) -> None:
    """Compiles these types' serialisers now. rosbags does so on first use, which would delay a
    run's first frame."""
    for name in type_names:
        typestore().get_msgdef(name)


def make(type_name: str, *values: Any, **fields: Any) -> Any:
    """Creates a message of the named type from its field values."""
    return typestore().types[type_name](*values, **fields)


def header(stamp_ns: int, frame_id: str) -> Any:
    stamp = make("builtin_interfaces/msg/Time", *divmod(stamp_ns, 1_000_000_000))
    return make("std_msgs/msg/Header", stamp, frame_id)


def packed_string(text: str) -> bytes:
    """Encodes a CDR string: its length, its characters and a zero, padded to a multiple of four
    bytes."""
    data = text.encode()
    return struct.pack("<I", len(data) + 1) + data + bytes(4 - len(data) % 4)


def packed_header(stamp_ns: int, frame_id: str) -> bytes:
    return struct.pack("<iI", *divmod(stamp_ns, 1_000_000_000)) + packed_string(frame_id)


def serialise(message: Any) -> bytes:
    return _padded(_unpadded(message))


def serialise_around(message: Any, payload: Array, tail_bytes: int = 0) -> bytes:
    """Serialises a message with `payload` in its empty `data` field, which `tail_bytes` more bytes
    follow. The general path would copy an image three times; this copies it once."""
    outline = _unpadded(message)
    data_at = len(outline) - tail_bytes
    length = struct.pack("<I", payload.nbytes)
    flat = np.ascontiguousarray(payload).reshape(-1).view(np.uint8)
    return _padded(outline[: data_at - 4], length, flat.data, outline[data_at:])


def _unpadded(message: Any) -> memoryview:
    return typestore().serialize_cdr(message, message.__msgtype__, little_endian=True)


def _padded(*pieces: bytes | memoryview) -> bytes:
    """Joins the pieces and pads them to a multiple of four bytes, as DDS does, so that a message is
    stored the same with and without ROS."""
    return b"".join((*pieces, bytes(-sum(map(len, pieces)) % 4)))


def deserialise(data: bytes | memoryview, type_name: str) -> Any:
    return typestore().deserialize_cdr(data, type_name)


def stamp_ns_of(message_header: Any) -> int:
    return int(message_header.stamp.sec * 1_000_000_000 + message_header.stamp.nanosec)


def peek_stamp_ns(data: bytes | memoryview, type_name: str = "") -> int:
    """Reads the stamp in a message's header, or in that of its first transform or marker."""
    byte_order = "<" if data[1] & 1 else ">"
    offset = 8 if type_name in (TF, MARKERS) else 4
    seconds, nanoseconds = struct.unpack_from(f"{byte_order}iI", data, offset)
    return int(seconds * 1_000_000_000 + nanoseconds)


def with_stamp(data: bytes, stamp_ns: int) -> bytes:
    """Returns a copy of a serialised message with a new header stamp. The message must be
    little-endian and start with a header."""
    stamp = struct.pack("<iI", *divmod(stamp_ns, 1_000_000_000))
    return b"".join((data[:4], stamp, memoryview(data)[4 + len(stamp) :]))


class DecodeError(Exception):
    """Reports why one message cannot be used, as a clause to follow the topic's name."""

    def __init__(self, clause: str, *options: Option) -> None:
        super().__init__(clause)
        self.options = options


class Payload(NamedTuple):
    """Holds a serialised message from a bag or a topic, with its type and encoding."""

    type: str
    # `cdr` or `ros1`.
    encoding: str
    data: bytes | memoryview

    def message(self) -> Any:
        """Deserialises the message, with ROS 2's field names. It uses our own definitions, because
        a bag may carry none."""
        try:
            if self.encoding == "ros1":
                return deserialise(typestore().ros1_to_cdr(self.data, self.type), self.type)
            return deserialise(self.data, self.type)
        except MALFORMED:
            if self.type == ros_bridge.OBJECTS:
                with suppress(DecodeError):
                    return self._replace(type=ros_bridge.OLDER_OBJECTS).message()
            raise DecodeError(f"its {len(self.data):,} bytes are not a {self.type}") from None


def frame_name(frame_id: str) -> str:
    """Returns a frame id without the leading slash that ROS 1 allowed and tf ignores."""
    return frame_id.removeprefix("/")
