"""IMU, GNSS and odometry messages as named numbers."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from carla_sync.messages import cdr
from carla_sync.messages.decoding.payload import DecodeError, Payload, frame_name

GRAVITY_M_S2 = 9.80665
ACCELERATION = ("accel_x_m_s2", "accel_y_m_s2", "accel_z_m_s2")


def decode_sample(payload: Payload) -> tuple[str, dict[str, float]]:
    """The frame, and the values."""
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
    return frame_name(message.header.frame_id), values


def reports_in_g(imu_messages: Iterable[Payload]) -> bool:
    """Gravity dominates any drive, so the typical reading is near 1 in g and 9.8 in m/s²."""
    readings = []
    for payload in imu_messages:
        with suppress(DecodeError):
            values = decode_sample(payload)[1]
            readings.append([values[name] for name in ACCELERATION])
    if not readings:
        return False
    # With gravity removed the size can also be near 1, but the direction does not hold.
    sizes = np.linalg.norm(readings, axis=1)
    steady = np.linalg.norm(np.median(readings, axis=0))
    return bool(0.9 < np.median(sizes) < 1.1 and steady > 0.8)


def _axes(pattern: str, vector: Any, axes: str = "xyz") -> dict[str, float]:
    return {pattern.format(axis): float(getattr(vector, axis)) for axis in axes}
