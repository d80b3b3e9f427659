"""Models the IMU: it rotates the readings into the sensor's frame, and adds bias and noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, ros_angular, ros_vectors
from carla_sync.messages.motion import Placement
from carla_sync.simulation.protocol import RawImu, SensorRequest, Vector
from carla_sync.simulation.sensors.base import IMPOSSIBLE, Decoded, LeftOut, SensorModel, Step

# A velocity that is set from outside reads as thousands of m/s². No car's IMU passes 32 g.
_FULL_SCALE_M_S2 = 32 * 9.81


class Imu(SensorModel):
    def request(self) -> SensorRequest:
        """Asks for the IMU with no rotation. CARLA rotates a gyroscope's reading the wrong way on a
        rotated mount, so we rotate the readings ourselves."""
        return replace(super().request(), mount=CarlaPose(*self.sensor.mount[:3]))

    @classmethod
    def from_client(cls, data: Any) -> RawImu:
        return RawImu(*((axes.x, axes.y, axes.z) for axes in (data.accelerometer, data.gyroscope)))

    @classmethod
    def with_true_force(cls, measured: RawImu, specific_force_m_s2: Callable[[], Vector]) -> RawImu:
        return measured._replace(accelerometer_m_s2=specific_force_m_s2())

    def encode(self, step: Step, raw: RawImu) -> Iterator[Decoded]:
        if not (np.isfinite(raw).all() and math.hypot(*raw.accelerometer_m_s2) < _FULL_SCALE_M_S2):
            yield LeftOut(self.topic, IMPOSSIBLE)
            return
        accel_stddev, gyro_stddev, gyro_bias = (
            np.array([self.sensor.attributes[f"noise_{name}_{axis}"] for axis in "xyz"])
            for name in ("accel_stddev", "gyro_stddev", "gyro_bias")
        )
        sensor_from_ego = self.parent_from_sensor[:3, :3].T
        accel = sensor_from_ego @ ros_vectors(raw.accelerometer_m_s2)
        gyro = sensor_from_ego @ ros_angular(raw.gyroscope_rad_s)
        reading = {
            "orientation": Placement.of(self.world_from_sensor(step)),
            "gyro_rad_s": gyro + gyro_bias + gyro_stddev * self.noise.standard_normal(3),
            "gyro_stddev": gyro_stddev,
            "accel_m_s2": accel + accel_stddev * self.noise.standard_normal(3),
            "accel_stddev": accel_stddev,
        }
        yield self.message(step, reading)
