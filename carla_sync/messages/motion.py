"""Poses, transforms, odometry, IMU and GNSS."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array, quaternion_xyzw
from carla_sync.messages import cdr

_EXACT = np.zeros(36)


class Placement(NamedTuple):
    """A rigid transform as messages carry it."""

    xyz: Sequence[float]
    xyzw: Sequence[float] = (0.0, 0.0, 0.0, 1.0)

    @classmethod
    def of(cls, parent_from_child: Array) -> "Placement":
        return cls(parent_from_child[:3, 3].tolist(), quaternion_xyzw(parent_from_child).tolist())


def vector(xyz: Iterable[float]) -> Any:
    return cdr.make("geometry_msgs/msg/Vector3", *xyz)


def _quaternion(placement: Placement) -> Any:
    return cdr.make("geometry_msgs/msg/Quaternion", *placement.xyzw)


def pose(placement: Placement) -> Any:
    point = cdr.make("geometry_msgs/msg/Point", *placement.xyz)
    return cdr.make("geometry_msgs/msg/Pose", point, _quaternion(placement))


def exact_pose(placement: Placement) -> Any:
    return cdr.make("geometry_msgs/msg/PoseWithCovariance", pose(placement), _EXACT)


def encode_transforms(stamp_ns: int, links: Iterable[tuple[str, str, Placement]]) -> bytes:
    """Each link is a parent frame, a child frame and the child's place in the parent."""
    transforms = [
        cdr.make(
            "geometry_msgs/msg/TransformStamped",
            cdr.header(stamp_ns, parent),
            child,
            cdr.make("geometry_msgs/msg/Transform", vector(placement.xyz), _quaternion(placement)),
        )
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
