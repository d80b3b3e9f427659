"""Converts Foxglove's protobuf messages to the equivalent ROS 2 messages."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mcap.exceptions import McapError
from mcap.records import Schema

from carla_sync.bags.storage import TopicMetadata
from carla_sync.geometry.transforms import from_quaternion, transform_points
from carla_sync.messages import cdr, motion
from carla_sync.messages.clouds import stored_points
from carla_sync.messages.kinds import FOXGLOVE_VIDEO

Convert = Callable[[bytes | memoryview], bytes]

_POSE_STAMPED = "geometry_msgs/msg/PoseStamped"
# Foxglove numbers the unsigned integer of each size first, and ROS the signed one.
_DATATYPES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5}
_IDENTITY = motion.Placement((0.0, 0.0, 0.0))


def ros_type(stored: TopicMetadata) -> str | None:
    """Returns the type that a topic's messages become, or None if they stay as they are."""
    is_known = stored.encoding == "protobuf" and stored.type in _CONVERSIONS
    return _CONVERSIONS[stored.type][0] if is_known else None


def converter(stored: TopicMetadata) -> Convert:
    """Returns a function that converts one of this topic's messages to CDR. Raises ImportError
    without the `foxglove` extra, and ValueError for a damaged schema."""
    from google.protobuf.message import DecodeError
    from mcap_protobuf.decoder import DecoderFactory

    schema = Schema(
        id=1,
        name=stored.type,
        encoding=stored.definition_format,
        data=stored.definition.encode("latin-1"),
    )
    try:
        decode = DecoderFactory().decoder_for(stored.encoding, schema)
    except (DecodeError, McapError, KeyError, TypeError) as error:
        raise ValueError(error) from None
    if decode is None:
        raise ValueError("the schema is not in protobuf")
    make = _CONVERSIONS[stored.type][1]

    def convert(data: bytes | memoryview) -> bytes:
        try:
            return cdr.serialise(make(decode(bytes(data))))
        except (DecodeError, cdr.DecodeError, AttributeError, TypeError, *cdr.MALFORMED):
            return b""

    return convert


def _header(message: Any, frame_id: str | None = None) -> Any:
    stamp_ns = message.timestamp.seconds * 1_000_000_000 + message.timestamp.nanos
    return cdr.header(stamp_ns, getattr(message, "frame_id", "") if frame_id is None else frame_id)


def _data(message: Any) -> Any:
    return np.frombuffer(message.data, np.uint8)


def _placement(position: Any, rotation: Any) -> motion.Placement:
    """Converts a Foxglove position and rotation. An unset rotation is all zeros, and becomes the
    identity."""
    xyzw = rotation.x, rotation.y, rotation.z, rotation.w
    return motion.Placement(_xyz(position), xyzw if any(xyzw) else _IDENTITY.xyzw)


def _pose(message: Any) -> motion.Placement:
    return _placement(message.pose.position, message.pose.orientation)


def _xyz(vector: Any) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z


def _numbers(values: Any, count: int) -> Any:
    """Returns the values as an array, or zeros (ROS's unknown matrix) if there are not `count` of
    them."""
    return np.array(values, float) if len(values) == count else np.zeros(count)


def _cloud(message: Any) -> Any:
    data, step = _data(message), message.point_stride
    fields = [
        cdr.make("sensor_msgs/msg/PointField", f.name, f.offset, _DATATYPES.get(f.type, f.type), 1)
        for f in message.fields
    ]
    size = 1, len(data) // max(step, 1)
    cloud = cdr.make(
        cdr.POINT_CLOUD, _header(message), *size, fields, False, step, len(data), data, False
    )
    # Foxglove's points are relative to a pose within their frame, which a PointCloud2 lacks.
    if hasattr(message, "pose") and (pose := _pose(message)) != _IDENTITY:
        cloud.data = data.copy()
        points = stored_points(cloud)[0]
        xyz = np.column_stack([points[axis] for axis in "xyz"])
        moved = transform_points(from_quaternion(pose.xyzw, pose.xyz), xyz)
        points["x"], points["y"], points["z"] = moved.T
    return cloud


def _raw_image(message: Any) -> Any:
    layout = message.height, message.width, message.encoding, 0, message.step
    return cdr.make(cdr.IMAGE, _header(message), *layout, _data(message))


def _compressed_image(message: Any) -> Any:
    return cdr.make(cdr.COMPRESSED_IMAGE, _header(message), message.format, _data(message))


def _video(message: Any) -> Any:
    header = _header(message)
    return cdr.make(FOXGLOVE_VIDEO, header.stamp, header.frame_id, _data(message), message.format)


def _camera_info(message: Any) -> Any:
    # ROS knows OpenCV's fisheye model by another name.
    model = message.distortion_model.replace("kannala_brandt", "equidistant")
    d = np.array(message.D, float)
    k_r_p = _numbers(message.K, 9), _numbers(message.R, 9), _numbers(message.P, 12)
    whole = cdr.make("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
    size = message.height, message.width
    return cdr.make(cdr.CAMERA_INFO, _header(message), *size, model, d, *k_r_p, 0, 0, whole)


def _transforms(message: Any) -> Any:
    links = [
        motion.stamped_transform(
            _header(link, link.parent_frame_id),
            link.child_frame_id,
            _placement(link.translation, link.rotation),
        )
        for link in getattr(message, "transforms", [message])
    ]
    return cdr.make(cdr.TF, links)


def _fix(message: Any) -> Any:
    status = cdr.make("sensor_msgs/msg/NavSatStatus", 0, 0)
    place = message.latitude, message.longitude, message.altitude
    covariance = _numbers(message.position_covariance, 9), message.position_covariance_type
    # The first version of this schema had no time.
    header = _header(message) if hasattr(message, "timestamp") else cdr.header(0, "")
    return cdr.make(cdr.NAV_SAT_FIX, header, status, *place, *covariance)


def _stamped_pose(message: Any) -> Any:
    return cdr.make(_POSE_STAMPED, _header(message), motion.pose(_pose(message)))


def _odometry(message: Any) -> Any:
    velocities = (_xyz(message.linear_velocity), _xyz(message.angular_velocity))
    twist = cdr.make("geometry_msgs/msg/Twist", *map(motion.vector, velocities))
    pose_covariance = _numbers(message.pose_covariance, 36)
    twist_covariance = _numbers(message.velocity_covariance, 36)
    return cdr.make(
        cdr.ODOMETRY,
        _header(message),
        message.body_frame_id,
        cdr.make(
            "geometry_msgs/msg/PoseWithCovariance", motion.pose(_pose(message)), pose_covariance
        ),
        cdr.make("geometry_msgs/msg/TwistWithCovariance", twist, twist_covariance),
    )


_CONVERSIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "foxglove.PointCloud": (cdr.POINT_CLOUD, _cloud),
    "foxglove.RawImage": (cdr.IMAGE, _raw_image),
    "foxglove.CompressedImage": (cdr.COMPRESSED_IMAGE, _compressed_image),
    "foxglove.CompressedVideo": (FOXGLOVE_VIDEO, _video),
    "foxglove.CameraCalibration": (cdr.CAMERA_INFO, _camera_info),
    "foxglove.FrameTransform": (cdr.TF, _transforms),
    "foxglove.FrameTransforms": (cdr.TF, _transforms),
    "foxglove.LocationFix": (cdr.NAV_SAT_FIX, _fix),
    "foxglove.PoseInFrame": (_POSE_STAMPED, _stamped_pose),
    "foxglove.Odometry": (cdr.ODOMETRY, _odometry),
}
