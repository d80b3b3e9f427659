"""IMU, GNSS, and the ego's own state."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL
from carla_sync.geometry.handedness import ros_angular, ros_matrix, ros_vectors
from carla_sync.geometry.transforms import Array
from carla_sync.messages import motion, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.motion import Placement
from carla_sync.messages.status import Status, encode_statuses
from carla_sync.rig.model import Rig, Sensor
from carla_sync.simulation.decoding.step import (
    NOT_DELIVERED,
    Context,
    LeftOut,
    Output,
    SensorDecoder,
    Step,
)
from carla_sync.simulation.protocol import EARTH_RADIUS_M, RawFix, RawImu

IMPOSSIBLE = "impossible_value"
# CARLA differences positions, so a teleport reads as thousands of m/s². No car's IMU passes 32 g.
_FULL_SCALE_M_S2 = 32 * 9.81


def _per_axis(attributes: Mapping[str, Any], pattern: str, axes: str = "x y z") -> Array:
    return np.array([attributes[pattern.format(axis)] for axis in axes.split()])


class ImuDecoder(SensorDecoder):
    def __init__(self, sensor: Sensor, context: Context) -> None:
        super().__init__(sensor, [topics.sensor(sensor.id)])
        self._rng = context.noise_source(sensor)
        self._accel_stddev = _per_axis(sensor.attributes, "noise_accel_stddev_{}")
        self._gyro_stddev = _per_axis(sensor.attributes, "noise_gyro_stddev_{}")
        self._gyro_bias = _per_axis(sensor.attributes, "noise_gyro_bias_{}")

    def encode(self, step: Step, raw: RawImu) -> Iterator[Output]:
        if not (np.isfinite(raw).all() and math.hypot(*raw.accelerometer_m_s2) < _FULL_SCALE_M_S2):
            yield LeftOut(self.topics[0], IMPOSSIBLE)
            return
        # The simulator's IMU is mounted unrotated, so its readings are in the ego's axes.
        sensor_from_ego = self.ego_from_sensor[:3, :3].T
        accel = sensor_from_ego @ ros_vectors(raw.accelerometer_m_s2)
        gyro = sensor_from_ego @ ros_angular(raw.gyroscope_rad_s)
        imu = motion.encode_imu(
            step.stamp_ns,
            topics.sensor_frame(self.sensor.id),
            orientation=Placement.of(step.world_from_ego @ self.ego_from_sensor),
            gyro_rad_s=gyro + self._gyro_bias + self._gyro_stddev * self._rng.standard_normal(3),
            gyro_stddev=self._gyro_stddev,
            accel_m_s2=accel + self._accel_stddev * self._rng.standard_normal(3),
            accel_stddev=self._accel_stddev,
        )
        yield Message(self.topics[0], step.stamp_ns, imu)


class GnssDecoder(SensorDecoder):
    def __init__(self, sensor: Sensor, context: Context) -> None:
        super().__init__(sensor, [topics.sensor(sensor.id)])
        self._rng = context.noise_source(sensor)
        self._stddev = _per_axis(sensor.attributes, "noise_{}_stddev", "lat lon alt")
        self._bias = _per_axis(sensor.attributes, "noise_{}_bias", "lat lon alt")
        self._origin = context.world.geo_origin
        self._mirrored = context.world.gnss_mirrored

    def encode(self, step: Step, raw: RawFix) -> Iterator[Output]:
        if not np.isfinite(raw).all():
            yield LeftOut(self.topics[0], IMPOSSIBLE)
            return
        # Clear of the origin's parallel, the sensor itself shows which way its north runs.
        east_m, north_m = (step.world_from_ego @ self.ego_from_sensor)[:2, 3]
        if abs(north_m) > 1 + 0.1 * abs(east_m):
            self._mirrored = bool((raw.latitude_deg - self._origin.latitude_deg) * north_m < 0)
        fix = _mirrored_north(raw, self._origin) if self._mirrored else raw
        noisy = np.array(fix) + self._bias + self._stddev * self._rng.standard_normal(3)
        lat_m, lon_m = np.radians(self._stddev[:2]) * EARTH_RADIUS_M
        enu_m = np.array([lon_m * math.cos(math.radians(fix.latitude_deg)), lat_m, self._stddev[2]])
        data = motion.encode_fix(step.stamp_ns, topics.sensor_frame(self.sensor.id), noisy, enu_m)
        yield Message(self.topics[0], step.stamp_ns, data)

    def figures(self) -> dict[str, Any]:
        return {"map_origin": self._origin._asdict(), "north_corrected": self._mirrored}


def _mirrored_north(fix: RawFix, origin: RawFix) -> RawFix:
    """Reflect across the great circle that runs east through the origin."""
    lat, lat0 = math.radians(fix.latitude_deg), math.radians(origin.latitude_deg)
    lon = math.radians(fix.longitude_deg - origin.longitude_deg)
    point = np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])
    north = np.array([-math.sin(lat0), 0, math.cos(lat0)])
    x, y, z = point - 2 * (point @ north) * north
    longitude_deg = origin.longitude_deg + math.degrees(math.atan2(y, x))
    return RawFix(math.degrees(math.asin(z)), longitude_deg, fix.altitude_m)


def static_transforms(rig: Rig, stamp_ns: int) -> Message:
    links = []
    for sensor in rig.sensors:
        frame = topics.sensor_frame(sensor.id)
        links.append((topics.EGO_FRAME, frame, Placement.of(ros_matrix(sensor.mount))))
        if sensor.type.is_camera:
            links.append((frame, topics.optical_frame(sensor.id), Placement.of(BODY_FROM_OPTICAL)))
    return Message(topics.TF_STATIC, stamp_ns, motion.encode_transforms(stamp_ns, links))


def ego_state(step: Step) -> Iterator[Output]:
    tick, stamp_ns = step.tick, step.stamp_ns
    link = (topics.MAP_FRAME, topics.EGO_FRAME, Placement.of(step.world_from_ego))
    ego_from_world = step.world_from_ego[:3, :3].T
    body_m_s = ego_from_world @ ros_vectors(tick.ego_velocity_m_s)
    body_rad_s = ego_from_world @ np.radians(ros_angular(tick.ego_angular_deg_s))
    values = tick.control._asdict() | {"speed": math.hypot(*tick.ego_velocity_m_s)}
    status = Status("vehicle_status", {name: round(value, 6) for name, value in values.items()})
    for topic, data in (
        (topics.TF, motion.encode_transforms(stamp_ns, [link])),
        (topics.ODOMETRY, motion.encode_odometry(stamp_ns, link, body_m_s, body_rad_s)),
        (topics.VEHICLE_STATUS, encode_statuses(stamp_ns, topics.EGO_FRAME, [status])),
    ):
        yield Message(topic, stamp_ns, data)
        if step.frames_skipped:
            yield LeftOut(topic, NOT_DELIVERED, step.frames_skipped)
