"""Simulated drives with faults whose size is known exactly."""

import math
from dataclasses import replace

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.builtin.world import World
from support.foreign_bags import write_bag
from support.recordings import P, open_bag, stamp
from support.rigs import make_rig, sensor
from support.shared_drives import record_once

_NOISY_IMU = {
    **{f"noise_accel_stddev_{axis}": 0.03 for axis in "xyz"},
    **{f"noise_gyro_stddev_{axis}": 0.002 for axis in "xyz"},
    **{
        f"noise_gyro_bias_{axis}": bias
        for axis, bias in zip("xyz", (4e-3, -3e-3, 5e-3), strict=True)
    },
}


def lidar(**keys):
    rays = {"channels": 32, "points_per_second": 288_000, "upper_fov": 10, "lower_fov": -25}
    return sensor("lidar", rays | {"noise_stddev": 0.02, "dropoff_general_rate": 0.05}, **keys)


def camera(**keys):
    return sensor("rgb", {"image_size_x": 640, "image_size_y": 360, "fov": 90}, **keys)


def imu(**keys):
    return sensor("imu", _NOISY_IMU, **keys)


def drive(folder, *sensors, simulator=None, **scenario):
    return record_once(folder, make_rig(*sensors, **scenario), simulator)


def swaying():
    """The usual street, on a vehicle that rolls and pitches by degrees."""
    return BuiltinSimulator(_swaying_street)


def _swaying_street(scenario):
    street = build_street(scenario)

    def motion(t):
        pose = street.world.ego.motion(t)
        return pose._replace(roll=6 * math.sin(2.3 * t), pitch=5 * math.sin(3.1 * t))

    return street._replace(world=World(motion, street.world.bodies))


class TurnedCamera(BuiltinSimulator):
    """Turns the camera at one moment, and tells nobody."""

    def __init__(self, at_s, **turn_deg):
        super().__init__()
        self._at_s, self._turn_deg = at_s, turn_deg

    def tick(self):
        if self._turn_deg and self._ticks * self._step_s >= self._at_s:
            mount = CarlaPose(*np.add(self._sensors["rgb"].mount, CarlaPose(**self._turn_deg)))
            self._sensors["rgb"], self._turn_deg = replace(self._sensors["rgb"], mount=mount), None
        return super().tick()


def restamped(bag, folder, sensor_id, late_ms, without=()):
    """A copy in which one sensor's stamps are late."""

    def delay(topic, message):
        if topic.startswith(f"{P}/{sensor_id}"):
            time = message.header.stamp
            time.sec, time.nanosec = divmod(stamp(message) + round(late_ms * 1e6), 10**9)

    return _edited(bag, folder, delay, without)


def with_wrong_focal_length(bag, folder, factor):
    """A copy in which camera_info gives the true focal length times `factor`."""

    def scale(topic, message):
        if topic.endswith("camera_info"):
            message.k = message.k * np.where(np.isin(range(9), (0, 4)), factor, 1)
            message.p = message.p * np.where(np.isin(range(12), (0, 5)), factor, 1)

    return _edited(bag, folder, scale)


def _edited(bag, folder, edit, without=()):
    records = []
    with open_bag(bag) as reader:
        for connection, log_ns, data in reader.messages():
            is_standard = connection.msgtype.startswith(("sensor_msgs", "tf2_msgs"))
            if is_standard and connection.topic not in without:
                message = reader.deserialize(data, connection.msgtype)
                edit(connection.topic, message)
                records.append((connection.topic, log_ns, message))
    return write_bag(folder, records)


class Faulty(BuiltinSimulator):
    """`spoil` gets that sensor's data once on every tick, and gives what it sends."""

    def __init__(self, sensor_id, spoil, build=build_street):
        super().__init__(build)
        self._spoiled_id, self._spoil = sensor_id, spoil

    def tick(self):
        tick = super().tick()
        spoiled = self._spoil(tick.measure(self._spoiled_id))
        return replace(
            tick, measure=lambda name: spoiled if name == self._spoiled_id else tick.measure(name)
        )
