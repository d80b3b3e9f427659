"""Converts what RealSense Viewer records to the messages that a ROS driver would send.

The SDK writes a ROS 1 bag or, in its newer releases, a `.db3`. In the first, each header holds a
format version in place of a frame, and an image may end in a depth unit that ROS does not have.
In the second, intrinsics and extrinsics are text. Neither uses tf.
"""

import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from carla_sync.bags.storage import TopicMetadata
from carla_sync.geometry.transforms import from_quaternion, inverse, rigid
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.images import encode_calibration, encode_image
from carla_sync.messages.kinds import ros2_name

Convert = Callable[[bytes | memoryview], bytes | memoryview]

_STREAM_TOPIC = re.compile(r"(/device_\d+/sensor_\d+)/([A-Za-z_ ]+)_(\d+)/(.*)")
_OPTION_TOPIC = re.compile(r"/device_\d+/sensor_\d+/(option|notification)/")
_UNIT_TOPIC = re.compile(r"(/device_\d+/sensor_\d+)/option/Depth_Units/value")
_TRANSFORM = "geometry_msgs/msg/Transform"
_NO_FRAMES = ("", "0", "1")
_MILLIMETRE = 0.001
# The SDK's three kinds of Brown-Conrady differ by far less than a pixel, and its own ROS driver
# calls them all plumb_bob.
_PLUMB_BOB = re.compile("none|.*brown conrady", re.IGNORECASE)
# The SDK calls depth `mono16` and infrared `16UC1`, and ROS has it the other way round.
_GREY = {"8UC1": "mono8", "16UC1": "mono16"}


class _Stream(NamedTuple):
    """Holds the parts of a RealSense stream's topic name."""

    sensor: str
    kind: str
    # As the SDK names it in a `.db3`, such as `Color` or `Infrared1`.
    frame_id: str
    # The rest of the topic's name, such as `image/data`.
    content: str


def ros2_topic(topic: str) -> str:
    """Returns a topic name that is valid in ROS 2. The SDK names topics after options such as
    `Laser Power`, which ROS 2 refuses to play."""
    return re.sub(r"[^\w/]|(?<=/)(?=\d)", "_", topic) if _OPTION_TOPIC.match(topic) else topic


class RealSense:
    """Converts the topics of one RealSense bag. It relies on the bag stating its depth unit before
    the first image."""

    def __init__(self) -> None:
        self._depth_units_m: dict[str, float] = {}

    def translation(self, stored: TopicMetadata) -> tuple[str, str, Convert] | None:
        """Returns the ROS 2 topic and type for one of the SDK's topics, and a function that
        converts its messages to CDR. Returns None if the topic needs no conversion."""
        type_name = ros2_name(stored.type)
        if stored.encoding not in ("cdr", "ros1"):
            return None
        payload = partial(Payload, type_name, stored.encoding)

        def safely(convert: Callable[[Any, Payload], bytes], about: Any) -> Convert:
            def converted(data: bytes | memoryview) -> bytes:
                try:
                    return convert(about, payload(data))
                except (DecodeError, KeyError, TypeError, *cdr.MALFORMED):
                    return b""

            return converted

        unit = _UNIT_TOPIC.fullmatch(stored.topic)
        if unit and type_name in (cdr.STRING, "std_msgs/msg/Float32"):
            return stored.topic, type_name, safely(self._depth_unit, unit[1])
        if not (found := _STREAM_TOPIC.fullmatch(stored.topic)):
            return None
        sensor, kind, index, content = found.groups()
        stream = _Stream(sensor, kind, kind + index if int(index) else kind, content)
        if (content, type_name) == ("image/data", cdr.IMAGE):
            return stored.topic, type_name, safely(self._image, stream)
        if (content, type_name) == ("imu/data", cdr.IMU):
            return stored.topic, type_name, safely(_imu, stream)
        if content.endswith("camera_info") and type_name in (cdr.CAMERA_INFO, cdr.STRING):
            return stored.topic, cdr.CAMERA_INFO, safely(_camera_info, stream)
        if re.fullmatch(r"tf/(ref_)?\d+", content) and type_name in (_TRANSFORM, cdr.STRING):
            return topics.TF_STATIC, cdr.TF, safely(_extrinsics, stream)
        return None

    def _depth_unit(self, sensor: str, payload: Payload) -> bytes:
        message = payload.message()
        self._depth_units_m.setdefault(sensor, float(message.data))
        return cdr.serialise(message)

    def _image(self, stream: _Stream, payload: Payload) -> bytes:
        """Converts an image. Depth becomes `16UC1` if its unit is the millimetre, and otherwise
        metres in `32FC1`."""
        unit_m = self._depth_units_m.get(stream.sensor) or _MILLIMETRE
        try:
            image = payload.message()
        except DecodeError:
            image = payload._replace(data=payload.data[:-4]).message()
            unit_m = struct.unpack("<f", payload.data[-4:])[0] or unit_m
        _name_frame(image, stream)
        if stream.kind != "Depth":
            image.encoding = _GREY.get(image.encoding, image.encoding)
        elif image.encoding == "mono16" and abs(unit_m / _MILLIMETRE - 1) < 1e-4:
            image.encoding = "16UC1"
        elif image.encoding == "mono16":
            size = image.height, image.width
            steps = np.ndarray(size, "<u2", image.data, strides=(image.step, 2))
            depth_m = np.where(steps, steps * unit_m, np.nan).astype("<f4")
            stamp_ns = cdr.stamp_ns_of(image.header)
            return encode_image(stamp_ns, image.header.frame_id, depth_m, "32FC1")
        return cdr.serialise(image)


def _name_frame(message: Any, stream: _Stream) -> None:
    if message.header.frame_id in _NO_FRAMES:
        message.header.frame_id = stream.frame_id


def _imu(stream: _Stream, payload: Payload) -> bytes:
    """Converts an accelerometer or gyroscope message, and marks the fields that it does not measure
    with ROS's covariance of -1."""
    imu, absent = payload.message(), np.array([-1.0, *[0] * 8])
    _name_frame(imu, stream)
    if stream.kind == "Accel":
        imu.orientation_covariance = imu.angular_velocity_covariance = absent
    elif stream.kind == "Gyro":
        imu.orientation_covariance = imu.linear_acceleration_covariance = absent
    return cdr.serialise(imu)


def _values(text: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in text.split(";") if pair)


def _camera_info(stream: _Stream, payload: Payload) -> bytes:
    info = payload.message()
    if payload.type == cdr.STRING:
        text = _values(info.data)
        size, model = (int(text["width"]), int(text["height"])), text["model"]
        fx, fy, cx, cy = (float(text[name]) for name in ("fx", "fy", "ppx", "ppy"))
        k = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        d = np.array(text["coeffs"].split(","), float)
    elif info.header.frame_id in _NO_FRAMES:
        size, model = (info.width, info.height), info.distortion_model
        k, d = info.k.reshape(3, 3), info.d
    else:  # it has been translated before
        return cdr.serialise(info)
    if _PLUMB_BOB.fullmatch(model):
        model = "plumb_bob"
    elif model.lower() == "kannala brandt4":
        model, d = "equidistant", d[:4]
    k_r_p = k, np.eye(3), np.column_stack([k, np.zeros(3)])
    return encode_calibration(0, stream.frame_id, size, (model, d), k_r_p)


def _extrinsics(stream: _Stream, payload: Payload) -> bytes:
    """Converts a stream's extrinsics to a tf message. The SDK stores the transform that takes
    points from a reference frame into the stream's."""
    stored = payload.message()
    if payload.type == cdr.STRING:
        text = _values(stored.data)
        by_column, xyz = (
            np.array(text[key].split(","), float) for key in ("rotation", "translation")
        )
        stream_from_reference = rigid(by_column.reshape(3, 3).T, xyz)
    else:
        q, t = stored.rotation, stored.translation
        stream_from_reference = from_quaternion([q.x, q.y, q.z, q.w], [t.x, t.y, t.z])
    reference = "Reference" + re.sub(r"\D", "", stream.content)
    placement = motion.Placement.of(inverse(stream_from_reference))
    return motion.encode_transforms(0, [(reference, stream.frame_id, placement)])
