"""Classifies message types, and finds where each type's header stamp is."""

import re
from enum import Enum

from carla_sync.messages import cdr, ros_bridge

LIVOX = tuple(
    f"{package}/msg/CustomMsg"
    for package in ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
)
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
FOXGLOVE_VIDEO = "foxglove_msgs/msg/CompressedVideo"
VELODYNE_SCAN = "velodyne_msgs/msg/VelodyneScan"
# For each package of raw packet messages, this names the tool that turns them into clouds.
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
_FIRST_FIELD = re.compile(r"^[ \t]*([\w/]+)\S*[ \t]+\w+[ \t]*(?:[^=\w\s].*)?\r?$", re.MULTILINE)


class Kind(str, Enum):
    """Classifies a topic by what its messages hold. The first three values are also folder names in
    an unpacked bag."""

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
    **dict.fromkeys((cdr.BOXES_2D, cdr.BOXES_3D, ros_bridge.OBJECTS), Kind.BOXES),
    **dict.fromkeys((FFMPEG_PACKET, FOXGLOVE_VIDEO), Kind.VIDEO),
    cdr.CAMERA_INFO: Kind.INTRINSICS,
    cdr.TF: Kind.TRANSFORMS,
}


def ros2_name(type_name: str) -> str:
    """Returns the ROS 2 name of a message type that may have its ROS 1 name."""
    if type_name.count("/") == 1:
        type_name = type_name.replace("/", "/msg/")
    return cdr.TF if type_name == "tf/msg/tfMessage" else type_name


def kind_of(type_name: str) -> Kind:
    return Kind.PACKETS if packet_decoder(type_name) else _KINDS.get(type_name, Kind.OTHER)


def packet_decoder(type_name: str) -> str | None:
    """Returns the name of the tool that turns this type's raw LiDAR packets into clouds, or None
    for any other type."""
    package, _, name = type_name.partition("/")
    return (
        _PACKET_DECODERS.get(package) if re.search("(?<!Loss)Packet|Scan|UdpFrame", name) else None
    )


def stamp_offset(type_name: str, encoding: str, definition: str) -> int | None:
    """Returns the byte at which a message's stamp starts, or None for a type with no header."""
    if encoding not in ("cdr", "ros1") or not _is_stamped(type_name, definition):
        return None
    # Four bytes come first: CDR's byte order, or the sequence number of a ROS 1 header, which
    # Foxglove's stamp lacks. A TFMessage also has the count of its transforms.
    if encoding == "ros1" and type_name == FOXGLOVE_VIDEO:
        return 0
    return 8 if type_name == cdr.TF else 4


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
