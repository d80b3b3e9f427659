"""What a message type is to us, and where its stamp is."""

import re
import struct
from collections.abc import Callable
from enum import Enum

from carla_sync.messages import cdr

LIVOX = tuple(
    f"{package}/msg/CustomMsg"
    for package in ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
)
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
FOXGLOVE_VIDEO = "foxglove_msgs/msg/CompressedVideo"
VELODYNE_SCAN = "velodyne_msgs/msg/VelodyneScan"
# By package: what turns its packets into clouds.
_PACKET_DECODERS = {
    "velodyne_msgs": "velodyne_pointcloud's transform node",
    "ouster_ros": "ouster_ros's replay launch file",
    "ouster_sensor_msgs": "ouster_ros's replay launch file",
    "pandar_msgs": "the Hesai or Nebula driver",
    "hesai_lidar": "the Hesai driver",
    "hesai_ros_driver": "the Hesai driver",
    "rslidar_msg": "rslidar_sdk",
    "rslidar_msgs": "rslidar_sdk",
    "robosense_msgs": "the Nebula driver",
    "nebula_msgs": "the Nebula driver",
}
_LONGEST_FRAME_ID = 512
_FIRST_FIELD = re.compile(r"^[ \t]*([\w/]+)\S*[ \t]+\w+[ \t]*(?:[^=\w\s].*)?\r?$", re.MULTILINE)


class Kind(str, Enum):
    """The first three values name folders of an unpacked bag."""

    IMAGE = "image"
    CLOUD = "pointcloud"
    SAMPLE = "samples"
    INTRINSICS = "intrinsics"
    TRANSFORMS = "transforms"
    BOXES = "boxes"
    PACKETS = "packets"
    # Its messages decode only in sequence, so none may be dropped.
    VIDEO = "video"
    OTHER = "other"


_KINDS = {
    **dict.fromkeys(cdr.PICTURES, Kind.IMAGE),
    **dict.fromkeys((cdr.POINT_CLOUD, *LIVOX), Kind.CLOUD),
    **dict.fromkeys((cdr.IMU, cdr.NAV_SAT_FIX, cdr.ODOMETRY), Kind.SAMPLE),
    **dict.fromkeys((cdr.BOXES_2D, cdr.BOXES_3D), Kind.BOXES),
    **dict.fromkeys((FFMPEG_PACKET, FOXGLOVE_VIDEO), Kind.VIDEO),
    cdr.CAMERA_INFO: Kind.INTRINSICS,
    cdr.TF: Kind.TRANSFORMS,
}


def ros2_name(type_name: str) -> str:
    if type_name.count("/") == 1:
        type_name = type_name.replace("/", "/msg/")
    return cdr.TF if type_name == "tf/msg/tfMessage" else type_name


def kind_of(type_name: str) -> Kind:
    return Kind.PACKETS if packet_decoder(type_name) else _KINDS.get(type_name, Kind.OTHER)


def packet_decoder(type_name: str) -> str | None:
    package, _, name = type_name.partition("/")
    return _PACKET_DECODERS.get(package) if re.search("Packet|Scan|UdpFrame", name) else None


def stamp_reader(
    type_name: str, encoding: str, definition: str
) -> Callable[[bytes | memoryview], int] | None:
    """Reads the stamp from a message's first bytes, as zero if they are too few. None for a
    type with no header."""
    if encoding not in ("cdr", "ros1") or not _is_stamped(type_name, definition):
        return None
    ros1_at = _ros1_stamp_at(type_name)

    def read(data: bytes | memoryview) -> int:
        try:
            if encoding == "cdr":
                return cdr.peek_stamp_ns(data, type_name)
            seconds, nanoseconds = struct.unpack_from("<II", data, ros1_at)
        except (struct.error, IndexError):
            return 0
        return int(seconds * 1_000_000_000 + nanoseconds)

    return read


def peek_frame_id(data: bytes | memoryview, type_name: str, encoding: str) -> str:
    """From the first bytes of a message that has a stamp. Empty if they are too few."""
    is_cdr = encoding == "cdr"
    at = _ros1_stamp_at(type_name) + 8 if not is_cdr else 16 if type_name == cdr.TF else 12
    if len(data) < at + 4:
        return ""
    (length,) = struct.unpack_from(">I" if is_cdr and not data[1] & 1 else "<I", data, at)
    name = bytes(data[at + 4 : at + 4 + min(length, _LONGEST_FRAME_ID)])
    return cdr.frame_name(name.rstrip(b"\0").decode(errors="replace"))


def _ros1_stamp_at(type_name: str) -> int:
    """A header starts with a sequence number, which Foxglove's stamp and frame lack."""
    return {cdr.TF: 8, FOXGLOVE_VIDEO: 0}.get(type_name, 4)


def _is_stamped(type_name: str, definition: str) -> bool:
    if type_name in _KINDS:
        return True
    if first := _FIRST_FIELD.search(definition):
        if first[1].rpartition("/")[2] == "Header":
            return True
    elif packet_decoder(type_name):
        return type_name.endswith("Scan")
    _, fields = cdr.typestore().fielddefs.get(type_name, ([], []))
    return bool(fields) and fields[0][1][1] == "std_msgs/msg/Header"
