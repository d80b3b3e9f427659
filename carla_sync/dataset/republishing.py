"""A frame's files as ROS 2 messages again."""

import numpy as np

from carla_sync.dataset.frames import Capture, Stream
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, motion
from carla_sync.messages.clouds import encode_points
from carla_sync.messages.images import encode_calibration, encode_image
from carla_sync.messages.kinds import Kind

_COLOUR_ORDERS = {1: "mono", 3: "bgr", 4: "bgra"}


def message_types(stream: Stream) -> list[str]:
    if stream.kind is Kind.IMAGE:
        return [cdr.IMAGE, cdr.CAMERA_INFO] if stream.intrinsics else [cdr.IMAGE]
    return [cdr.POINT_CLOUD if stream.kind is Kind.CLOUD else stream.type]


def encode_capture(capture: Capture, stamp_ns: int, frame_id: str) -> list[bytes]:
    """One message for each of `message_types`."""
    stream, data = capture.stream, capture.load()
    if stream.kind is Kind.CLOUD:
        return [encode_points(stamp_ns, frame_id, data)]
    if stream.kind is Kind.SAMPLE:
        return [_encode_sample(stream.type, stamp_ns, frame_id, data)]
    messages = [encode_image(stamp_ns, frame_id, data, _encoding(data, stream.encoding))]
    if (lens := stream.intrinsics) is not None:
        size, distortion = (lens.width, lens.height), (lens.distortion_model, lens.d)
        messages.append(
            encode_calibration(stamp_ns, frame_id, size, distortion, (lens.k, lens.r, lens.p))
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
        link = (frame_id, "", motion.Placement(axes("{}_m").tolist(), xyzw))
        return motion.encode_odometry(
            stamp_ns, link, axes("linear_{}_m_s"), axes("angular_{}_rad_s")
        )
    return motion.encode_imu(
        stamp_ns,
        frame_id,
        orientation=motion.Placement((0, 0, 0), xyzw),
        gyro_rad_s=axes("gyro_{}_rad_s"),
        gyro_stddev=np.zeros(3),
        accel_m_s2=axes("accel_{}_m_s2"),
        accel_stddev=np.zeros(3),
    )
