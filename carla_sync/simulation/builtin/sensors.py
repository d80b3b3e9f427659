"""One instant of the world, as each kind of sensor measures it."""

import math
import zlib
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.schedule import rays_per_channel
from carla_sync.rig.values import exact
from carla_sync.simulation import protocol
from carla_sync.simulation.builtin.cameras import render
from carla_sync.simulation.builtin.rays import SKY, Hits, cast_beams, cast_camera
from carla_sync.simulation.builtin.world import DIFFERENCE_S, World, velocity
from carla_sync.simulation.protocol import Control, RawFix, RawImu, RawScan, SensorRequest

GEO_ORIGIN = RawFix(49.0, 8.0, 0.0)
_GRAVITY_M_S2 = 9.81
_WHEELBASE_M = 2.8
_FULL_LOCK_RAD = math.radians(70)


class Instant:
    def __init__(self, world: World, time_s: Fraction, step_s: Fraction, seed: int) -> None:
        self._world = world
        self._time_s = time_s
        self._step_s = step_s
        self._seed = seed
        times_s = (float(time_s) + offset * DIFFERENCE_S for offset in (-1, 0, 1))
        # Just before, now and just after.
        self._world_from_ego = carla_matrix([world.ego.motion(t) for t in times_s])
        self._views: dict[object, Hits] = {}

    def measure(self, sensor: SensorRequest) -> Any:
        track = self._world_from_ego @ carla_matrix(sensor.mount)
        if sensor.type.is_camera:
            return self._image(sensor, track[1])
        if sensor.type.is_lidar:
            return self._scan(sensor, track[1])
        if sensor.type is SensorType.RADAR:
            return self._radar(sensor, track)
        if sensor.type is SensorType.IMU:
            force = track[1, :3, :3].T @ (_acceleration(track) + np.array([0, 0, _GRAVITY_M_S2]))
            return RawImu(tuple(force.tolist()), tuple(_body_rad_s(track).tolist()))
        return _fix(*track[1, :3, 3])

    def ego_angular_deg_s(self) -> protocol.Vector:
        track = self._world_from_ego
        return tuple(np.degrees(track[1, :3, :3] @ _body_rad_s(track)).tolist())

    def control(self) -> Control:
        """The pedals and wheel that would give the ego's motion."""
        track = self._world_from_ego
        push = float(track[1, :3, 0] @ _acceleration(track)) / 5
        speed_m_s = float(np.linalg.norm(_velocity(track)))
        wheel_rad = math.atan2(_WHEELBASE_M * _body_rad_s(track)[2], speed_m_s)
        throttle, brake = (min(max(pedal, 0.0), 1.0) for pedal in (push, -push))
        return Control(throttle, brake, wheel_rad / _FULL_LOCK_RAD, int(speed_m_s > 0))

    @cached_property
    def _world_from_blocks(self) -> Array:
        return self._world.world_from_blocks(float(self._time_s))

    def _image(self, sensor: SensorRequest, world_from_camera: Array) -> Array:
        given = sensor.attributes
        camera = Pinhole.from_fov(given["image_size_x"], given["image_size_y"], given["fov"])
        view = (sensor.mount, camera)
        if view not in self._views:  # cameras that share a view share the work
            self._views[view] = cast_camera(
                self._world,
                self._world_from_blocks,
                world_from_camera,
                camera,
                protocol.DEPTH_FAR_M,
            )
        return render(sensor.type, self._views[view])

    def _scan(self, sensor: SensorRequest, world_from_lidar: Array) -> RawScan:
        given = sensor.attributes
        fov_deg, turns_hz = given["horizontal_fov"], exact(given["rotation_frequency"])
        count = rays_per_channel(given, self._step_s)
        start = float((self._time_s - self._step_s) * turns_hz % 1)
        turns = (start + np.arange(count) * float(self._step_s * turns_hz / count)) % 1
        azimuth = np.radians((turns - 0.5) * fov_deg)
        elevation = np.radians(
            np.linspace(given["upper_fov"], given["lower_fov"], given["channels"])
        )
        hits, rays = self._beams(world_from_lidar, (azimuth, elevation[:, None]), given["range"])
        hit = hits.surface != SKY
        distance_m = hits.length[hit]
        if sensor.type is SensorType.LIDAR:
            points = np.empty(len(distance_m), protocol.LIDAR_POINT)
            points["intensity"] = np.exp(-given["atmosphere_attenuation_rate"] * distance_m)
        else:
            points = np.empty(len(distance_m), protocol.SEMANTIC_POINT)
            points["cos"] = hits.incidence_cosines()[hit]
            points["actor"] = hits.by_body(np.array([b.actor_id for b in self._world.bodies]))[hit]
            points["tag"] = hits.tags[hit]
        points["xyz"] = (rays[:, hit] * distance_m).T
        end_deg = float(self._time_s * turns_hz % 1) * fov_deg
        return RawScan(points, hit.sum(axis=1), math.radians(end_deg))

    def _radar(self, sensor: SensorRequest, track: Array) -> Array:
        given = sensor.attributes
        tick_seed = round(self._time_s / self._step_s) % 2**32
        seeds = [self._seed, given["noise_seed"], zlib.crc32(sensor.id.encode()), tick_seed]
        count = int(given["points_per_second"] * self._step_s)
        radius, turn = np.random.default_rng(seeds).random((2, count))
        right = (
            math.tan(math.radians(given["horizontal_fov"] / 2)) * radius * np.cos(math.tau * turn)
        )
        up = math.tan(math.radians(given["vertical_fov"] / 2)) * radius * np.sin(math.tau * turn)
        azimuth, altitude = np.arctan(right), np.arctan2(up, np.hypot(1, right))
        hits, rays = self._beams(track[1], (azimuth, altitude[None]), given["range"])
        bodies_m_s = [velocity(body.motion, float(self._time_s)) for body in self._world.bodies]
        relative_m_s = hits.by_body(np.reshape(bodies_m_s, (-1, 3)))[0] - _velocity(track)
        returns = np.empty(count, protocol.RADAR_RETURN)
        returns["velocity"] = (relative_m_s * (track[1, :3, :3] @ rays[:, 0]).T).sum(axis=1)
        returns["azimuth"], returns["altitude"], returns["depth"] = (
            azimuth,
            altitude,
            hits.length[0],
        )
        return returns[hits.surface[0] != SKY]

    def _beams(
        self, pose: Array, angles_rad: tuple[Array, Array], far_m: float
    ) -> tuple[Hits, Array]:
        return cast_beams(self._world, self._world_from_blocks, pose, angles_rad, far_m)


def _velocity(track: Array) -> Array:
    return (track[2, :3, 3] - track[0, :3, 3]) / (2 * DIFFERENCE_S)


def _acceleration(track: Array) -> Array:
    return (track[2, :3, 3] - 2 * track[1, :3, 3] + track[0, :3, 3]) / DIFFERENCE_S**2


def _body_rad_s(track: Array) -> Array:
    turn = Rotation.from_matrix(track[0, :3, :3].T @ track[2, :3, :3])
    return turn.as_rotvec() / (2 * DIFFERENCE_S)


def _fix(x_m: float, y_m: float, z_m: float) -> RawFix:
    """Mercator, true to scale at the origin, with north along -y."""
    lat0 = math.radians(GEO_ORIGIN.latitude_deg)
    scale_m = protocol.EARTH_RADIUS_M * math.cos(lat0)
    lat = math.atan(math.sinh(math.asinh(math.tan(lat0)) - y_m / scale_m))
    return RawFix(math.degrees(lat), GEO_ORIGIN.longitude_deg + math.degrees(x_m / scale_m), z_m)
