"""Turns the files of an unpacked folder back into ROS messages."""

import re

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.sources.frames import Capture
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.clouds import encode_points
from carla_sync.messages.images import encode_calibration, encode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.motion import Placement

_COLOUR_ORDERS = {1: "mono", 3: "bgr", 4: "bgra"}


def topics_of(stream: Stream) -> list[tuple[str, str]]:
    """Returns the name and type of a stream's uncompressed topic, and of any camera_info."""
    made_up = f"{stream.name}/{'image' if stream.kind is Kind.IMAGE else 'points'}"
    topic = "/" + _ros_name(topics.uncompressed(stream.topic) or made_up)
    if stream.kind is not Kind.IMAGE:
        return [(topic, cdr.POINT_CLOUD if stream.kind is Kind.CLOUD else stream.type)]
    info = [(topics.camera_info_beside(topic), cdr.CAMERA_INFO)] if stream.intrinsics else []
    return [(topic, cdr.IMAGE), *info]


def _ros_name(text: str) -> str:
    parts = (re.sub(r"[^A-Za-z0-9]+", "_", part) for part in text.split("/") if part)
    return "/".join(part if part[0].isalpha() else f"x{part}" for part in parts)


def encode_capture(capture: Capture, name: str, stamp_ns: int) -> list[bytes]:
    """Encodes one file of an unpacked folder as ROS messages: a cloud, a sample, or an image and
    its camera_info. If it has no `frame_id`, one is made from `name`."""
    stream, data = capture.stream, capture.load()
    frame_id = capture.frame_id or _ros_name(name)
    if stream.kind is Kind.CLOUD:
        return [encode_points(stamp_ns, frame_id, data)]
    if stream.kind is Kind.SAMPLE:
        return [_encode_sample(stream.type, stamp_ns, frame_id, data)]
    messages = [encode_image(stamp_ns, frame_id, data, _encoding(data, stream.encoding))]
    if (camera := stream.intrinsics) is not None:
        size, distortion = (camera.width, camera.height), (camera.distortion_model, camera.d)
        messages.append(
            encode_calibration(stamp_ns, frame_id, size, distortion, (camera.k, camera.r, camera.p))
        )
    return messages


def _encoding(pixels: Array, recorded: str) -> str:
    channels, bits = np.atleast_3d(pixels).shape[2], 8 * pixels.itemsize
    if pixels.dtype.kind == "u" and channels in _COLOUR_ORDERS and "UC" not in recorded:
        return f"{_COLOUR_ORDERS[channels]}{bits}"
    return f"{bits}{pixels.dtype.kind.replace('i', 's').upper()}C{channels}"


def _encode_sample(type_name: str, stamp_ns: int, frame_id: str, row: Array) -> bytes:
    def axes(pattern: str, names: str = "x y z") -> Array:
        return np.array([row[pattern.format(name)] for name in names.split()])

    if type_name == cdr.NAV_SAT_FIX:
        place = axes("{}", "latitude_deg longitude_deg altitude_m")
        stddev_m = np.sqrt(abs(axes("variance_{}_m2", "east north up")))
        return motion.encode_fix(stamp_ns, frame_id, place, stddev_m, status=int(row["status"]))
    xyzw = axes("q{}", "x y z w").tolist()
    if type_name == cdr.ODOMETRY:
        link = (frame_id, "", Placement(axes("{}_m").tolist(), xyzw))
        return motion.encode_odometry(
            stamp_ns, link, axes("linear_{}_m_s"), axes("angular_{}_rad_s")
        )
    return motion.encode_imu(
        stamp_ns,
        frame_id,
        orientation=Placement((0, 0, 0), xyzw),
        gyro_rad_s=axes("gyro_{}_rad_s"),
        gyro_stddev=np.zeros(3),
        accel_m_s2=axes("accel_{}_m_s2"),
        accel_stddev=np.zeros(3),
    )
