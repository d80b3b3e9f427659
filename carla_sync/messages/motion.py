"""Encodes and decodes poses, transforms, odometry, IMU and GNSS messages."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload

_EXACT = np.zeros(36)


class Placement(NamedTuple):
    """Holds a rigid transform as messages carry it: a translation and a quaternion."""

    xyz: Sequence[float]
    xyzw: Sequence[float] = (0.0, 0.0, 0.0, 1.0)

    @classmethod
    def of(cls, parent_from_child: Array) -> "Placement":
        """Converts a 4x4 transform. This is `quaternion_xyzw` in plain floats, which are ten times
        as fast for a single pose."""
        (xx, xy, xz, x), (yx, yy, yz, y), (zx, zy, zz, z) = parent_from_child[:3].tolist()
        outer = (
            (1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
            (xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
            (xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
            (zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz),
        )
        row = outer[max(range(4), key=lambda i: outer[i][i])]
        length = math.copysign(math.hypot(*row), row[3])
        return cls([x, y, z], [part / length for part in row])


def vector(xyz: Iterable[float]) -> Any:
    return cdr.make("geometry_msgs/msg/Vector3", *xyz)


def _quaternion(placement: Placement) -> Any:
    return cdr.make("geometry_msgs/msg/Quaternion", *placement.xyzw)


def pose(placement: Placement) -> Any:
    point = cdr.make("geometry_msgs/msg/Point", *placement.xyz)
    return cdr.make("geometry_msgs/msg/Pose", point, _quaternion(placement))


def exact_pose(placement: Placement) -> Any:
    """Returns a PoseWithCovariance whose covariance is zero."""
    return cdr.make("geometry_msgs/msg/PoseWithCovariance", pose(placement), _EXACT)


def stamped_transform(header: Any, child: str, placement: Placement) -> Any:
    transform = cdr.make(
        "geometry_msgs/msg/Transform", vector(placement.xyz), _quaternion(placement)
    )
    return cdr.make("geometry_msgs/msg/TransformStamped", header, child, transform)


def encode_transforms(stamp_ns: int, links: Iterable[tuple[str, str, Placement]]) -> bytes:
    """Encodes a TFMessage. Each link is a parent frame, a child frame and the child's pose in the
    parent."""
    transforms = [
        stamped_transform(cdr.header(stamp_ns, parent), child, placement)
        for parent, child, placement in links
    ]
    return cdr.serialise(cdr.make(cdr.TF, transforms))


def encode_odometry(
    stamp_ns: int, link: tuple[str, str, Placement], body_m_s: Array, body_rad_s: Array
) -> bytes:
    parent, child, placement = link
    twist = cdr.make("geometry_msgs/msg/Twist", vector(body_m_s), vector(body_rad_s))
    odometry = cdr.make(
        cdr.ODOMETRY,
        header=cdr.header(stamp_ns, parent),
        child_frame_id=child,
        pose=exact_pose(placement),
        twist=cdr.make("geometry_msgs/msg/TwistWithCovariance", twist, _EXACT),
    )
    return cdr.serialise(odometry)


def encode_imu(
    stamp_ns: int,
    frame_id: str,
    *,
    orientation: Placement,
    gyro_rad_s: Array,
    gyro_stddev: Array,
    accel_m_s2: Array,
    accel_stddev: Array,
) -> bytes:
    imu = cdr.make(
        cdr.IMU,
        header=cdr.header(stamp_ns, frame_id),
        orientation=_quaternion(orientation),
        orientation_covariance=_EXACT[:9],
        angular_velocity=vector(gyro_rad_s),
        angular_velocity_covariance=np.diag(gyro_stddev**2).flatten(),
        linear_acceleration=vector(accel_m_s2),
        linear_acceleration_covariance=np.diag(accel_stddev**2).flatten(),
    )
    return cdr.serialise(imu)


def encode_fix(
    stamp_ns: int, frame_id: str, lat_lon_alt: Array, enu_stddev_m: Array, status: int = 0
) -> bytes:
    fix = cdr.make(
        cdr.NAV_SAT_FIX,
        header=cdr.header(stamp_ns, frame_id),
        status=cdr.make("sensor_msgs/msg/NavSatStatus", status=status, service=1),  # GPS
        latitude=lat_lon_alt[0],
        longitude=lat_lon_alt[1],
        altitude=lat_lon_alt[2],
        position_covariance=np.diag(enu_stddev_m**2).flatten(),
        position_covariance_type=2,  # the diagonal is known
    )
    return cdr.serialise(fix)


GRAVITY_M_S2 = 9.80665
ACCELERATION = ("accel_x_m_s2", "accel_y_m_s2", "accel_z_m_s2")
# An IMU's acceleration unit is inferred from this many of its first messages.
MESSAGES_FOR_UNIT = 500


def decode_sample(payload: Payload) -> dict[str, float]:
    """Returns the values of an IMU, odometry or GNSS message, keyed by their CSV column names."""
    message = payload.message()
    if payload.type == cdr.IMU:
        values = {
            **_axes("accel_{}_m_s2", message.linear_acceleration),
            **_axes("gyro_{}_rad_s", message.angular_velocity),
            **_axes("q{}", message.orientation, "xyzw"),
        }
    elif payload.type == cdr.ODOMETRY:
        values = {
            **_axes("{}_m", message.pose.pose.position),
            **_axes("q{}", message.pose.pose.orientation, "xyzw"),
            **_axes("linear_{}_m_s", message.twist.twist.linear),
            **_axes("angular_{}_rad_s", message.twist.twist.angular),
        }
    else:
        east, north, up = message.position_covariance[::4].tolist()
        values = {
            "latitude_deg": message.latitude,
            "longitude_deg": message.longitude,
            "altitude_m": message.altitude,
            "status": message.status.status,
            "variance_east_m2": east,
            "variance_north_m2": north,
            "variance_up_m2": up,
        }
    return values


def reports_in_g(imu_messages: Iterable[Payload]) -> bool:
    """Says whether an IMU reports acceleration in g. Gravity dominates any drive, so the typical
    reading is near 1 in g and 9.8 in m/s²."""
    readings = []
    for payload in imu_messages:
        with suppress(DecodeError):
            values = decode_sample(payload)
            readings.append([values[name] for name in ACCELERATION])
    if not readings:
        return False
    # With gravity removed the size can also be near 1, but the direction does not hold.
    sizes = np.linalg.norm(readings, axis=1)
    steady = np.linalg.norm(np.median(readings, axis=0))
    return bool(0.9 < np.median(sizes) < 1.1 and steady > 0.8)


def _axes(pattern: str, vector: Any, axes: str = "xyz") -> dict[str, float]:
    return {pattern.format(axis): float(getattr(vector, axis)) for axis in axes}
