"""Computes what each type of sensor measures in the built-in world, in CARLA's raw formats."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.schedule import exact, rays_per_channel
from carla_sync.simulation import protocol
from carla_sync.simulation.builtin import contacts, roads
from carla_sync.simulation.builtin.bicycle_model import WHEELBASE_M, control_for
from carla_sync.simulation.builtin.ray_casting import SKY, RayCaster, RayHits
from carla_sync.simulation.builtin.world import DIFFERENCE_S, Colour, World, velocity
from carla_sync.simulation.protocol import Control, RawFix, RawImu, RawScan, SensorRequest

GEO_ORIGIN = RawFix(49.0, 8.0, 0.0)
_GRAVITY_M_S2 = 9.81

_FACE_SHADES = (0.72, 0.88, 1.0)
_GLASS_BGR = (120, 95, 75)
_ZENITH_BGR, _HORIZON_BGR = (225, 165, 105), (245, 230, 215)
_STOREY_M = 3.2


class Renderer:
    """Renders any sensor at one instant. The methods take a `track`, which is the sensor's three
    poses in the world: just before that instant, at it, and just after it."""

    def __init__(
        self, world: World, time_s: Fraction, step_s: Fraction, seed: int, start_s: float = 0.0
    ) -> None:
        """Prepares the instant `time_s`. The simulator's clock shows `start_s` when the world's
        time is zero."""
        self._clock_s = start_s + float(time_s)
        self._world = world
        self._time_s = time_s
        self._step_s = step_s
        self._span_s = (float(time_s - step_s), float(time_s))
        self._seed = seed
        times_s = (float(time_s) + offset * DIFFERENCE_S for offset in (-1, 0, 1))
        self._world_from_ego = carla_matrix([world.ego.motion(t) for t in times_s])
        self._caster = RayCaster(world, float(time_s))
        self._views: dict[object, RayHits] = {}

    def measure(self, sensor: SensorRequest) -> Any:
        world_from_parent = (
            np.tile(np.eye(4), (3, 1, 1)) if sensor.is_fixed else self._world_from_ego
        )
        return RENDERINGS[sensor.type](self, sensor, world_from_parent @ carla_matrix(sensor.mount))

    def ego_angular_deg_s(self) -> protocol.Vector:
        return tuple(np.degrees(self._world_from_ego[1, :3, :3] @ self._ego_rad_s).tolist())

    def control(self, top_speed_m_s: float | None = None) -> Control:
        """Returns the throttle, brake and steering that would give the ego's motion."""
        track = self._world_from_ego
        speed_m_s = float(np.linalg.norm(_velocity(track)))
        wheel_rad = math.atan2(WHEELBASE_M * self._ego_rad_s[2], speed_m_s)
        acceleration_m_s2 = float(track[1, :3, 0] @ _acceleration(track))
        return control_for(speed_m_s, acceleration_m_s2, wheel_rad, top_speed_m_s)

    @cached_property
    def _ego_rad_s(self) -> Array:
        return _body_rad_s(self._world_from_ego)

    def _view(self, sensor: SensorRequest, track: Array) -> RayHits:
        given = sensor.attributes
        camera = Pinhole.from_fov(given["image_size_x"], given["image_size_y"], given["fov"])
        view = (sensor.is_fixed, sensor.mount, camera)
        if view not in self._views:  # cameras that share a view share the work
            self._views[view] = self._caster.cast_camera(
                track[1], camera, protocol.DEPTH_FAR_M, with_ego=sensor.is_fixed
            )
        return self._views[view]

    def rgb(self, sensor: SensorRequest, track: Array) -> Array:
        return _as_bgra(_colours(self._view(sensor, track), float(self._time_s)))

    def depth(self, sensor: SensorRequest, track: Array) -> Array:
        steps_per_m = np.float32(protocol.DEPTH_STEPS / protocol.DEPTH_FAR_M)
        steps = np.rint(self._view(sensor, track).length * steps_per_m)
        return _from_packed_rgb(np.minimum(steps, protocol.DEPTH_STEPS).astype(np.uint32))

    def semantic(self, sensor: SensorRequest, track: Array) -> Array:
        return _from_packed_rgb(self._view(sensor, track).tags.astype(np.uint32))

    def instance(self, sensor: SensorRequest, track: Array) -> Array:
        hits = self._view(sensor, track)
        ids = [body.actor_id or index + 1 for index, body in enumerate(self._world.all_bodies)]
        return _from_packed_rgb(hits.tags | hits.by_body(np.array(ids, np.uint32) & 0xFFFF) << 8)

    def dvs(self, sensor: SensorRequest, _track: Array) -> list[Array]:
        """Gives an event for each multiple of a threshold that a pixel's brightness has crossed
        since the last report. It has no noise and no refractory period."""
        given = sensor.attributes
        span_s = max(exact(given["sensor_tick"]), self._step_s)
        earlier = Renderer(self._world, self._time_s - span_s, self._step_s, self._seed)
        before, after = (
            cv2.cvtColor(at.measure(replace(sensor, type=SensorType.RGB)), cv2.COLOR_BGRA2GRAY) / 1
            for at in (earlier, self)
        )
        if given["use_log"]:
            before, after = np.log(given["log_eps"] + np.array([before, after]) / 255)
        threshold = np.where(
            after > before, given["positive_threshold"], given["negative_threshold"]
        )
        low, high = np.floor(np.sort([before, after], axis=0) / threshold).reshape(2, -1)
        pixels = np.repeat(np.arange(before.size), (high - low).astype(int))
        nth = np.arange(len(pixels)) - np.searchsorted(pixels, pixels)
        start, end = before.flat[pixels], after.flat[pixels]
        share = ((high[pixels] - nth) * threshold.flat[pixels] - start) / (end - start)
        events = np.empty(len(pixels), protocol.DVS_EVENT)
        events["y"], events["x"] = np.divmod(pixels, before.shape[1])
        events["t"] = np.rint((self._clock_s - (1 - share) * float(span_s)) * 1e9)
        events["pol"] = end > start
        return [events[events["t"].argsort(kind="stable")]] if len(events) else []

    def lidar(self, sensor: SensorRequest, track: Array) -> RawScan:
        scan, hits = self._scan(sensor, track, protocol.LIDAR_POINT)
        loss_per_m = sensor.attributes["atmosphere_attenuation_rate"]
        scan.points["intensity"] = np.exp(-loss_per_m * hits.length[hits.surface != SKY])
        return scan

    def semantic_lidar(self, sensor: SensorRequest, track: Array) -> RawScan:
        scan, hits = self._scan(sensor, track, protocol.SEMANTIC_POINT)
        points, hit = scan.points, hits.surface != SKY
        points["cos"] = hits.incidence_cosines()[hit]
        points["actor"] = hits.by_body(np.array([b.actor_id for b in self._world.all_bodies]))[hit]
        points["tag"] = hits.tags[hit]
        return scan

    def _scan(
        self, sensor: SensorRequest, track: Array, point: "np.dtype[Any]"
    ) -> tuple[RawScan, RayHits]:
        """Casts the rays that a LiDAR sweeps in this tick. It fills in only the points' `xyz`."""
        given = sensor.attributes
        fov_deg, turns_hz = given["horizontal_fov"], exact(given["rotation_frequency"])
        count = rays_per_channel(given, self._step_s)
        start = float((self._time_s - self._step_s) * turns_hz % 1)
        turns = (start + np.arange(count) * float(self._step_s * turns_hz / count)) % 1
        azimuth = np.radians((turns - 0.5) * fov_deg)
        elevation = np.radians(
            np.linspace(given["upper_fov"], given["lower_fov"], given["channels"])
        )
        hits, rays = self._caster.cast_beams(
            track[1], azimuth, elevation[:, None], given["range"], with_ego=True
        )
        hit = hits.surface != SKY
        distance_m = hits.length[hit]
        points = np.empty(len(distance_m), point)
        points["xyz"] = (rays.reshape(3, -1).compress(hit.ravel(), axis=1) * distance_m).T
        end_deg = float(self._time_s * turns_hz % 1) * fov_deg
        return RawScan(
            points, hit.sum(axis=1), math.radians(end_deg), hits.reflectivity()[hit]
        ), hits

    def radar(self, sensor: SensorRequest, track: Array) -> Array:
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
        hits, rays = self._caster.cast_beams(
            track[1], azimuth, altitude[None], given["range"], with_ego=sensor.is_fixed
        )
        bodies_m_s = [velocity(body.motion, float(self._time_s)) for body in self._world.all_bodies]
        relative_m_s = hits.by_body(np.reshape(bodies_m_s, (-1, 3)))[0] - _velocity(track)
        returns = np.empty(count, protocol.RADAR_RETURN)
        returns["velocity"] = (relative_m_s * (track[1, :3, :3] @ rays[:, 0]).T).sum(axis=1)
        returns["azimuth"], returns["altitude"] = azimuth, altitude
        returns["depth"] = hits.length[0]
        return returns[hits.surface[0] != SKY]

    def imu(self, _sensor: SensorRequest, track: Array) -> RawImu:
        force = track[1, :3, :3].T @ (_acceleration(track) + np.array([0, 0, _GRAVITY_M_S2]))
        return RawImu(tuple(force.tolist()), tuple(_body_rad_s(track).tolist()))

    def gnss(self, _sensor: SensorRequest, track: Array) -> RawFix:
        """Returns the sensor's fix by a Mercator projection, which is true to scale at the origin
        and has north along -y."""
        x_m, y_m, z_m = track[1, :3, 3]
        lat0 = math.radians(GEO_ORIGIN.latitude_deg)
        scale_m = protocol.EARTH_RADIUS_M * math.cos(lat0)
        lat = math.atan(math.sinh(math.asinh(math.tan(lat0)) - y_m / scale_m))
        return RawFix(
            math.degrees(lat), GEO_ORIGIN.longitude_deg + math.degrees(x_m / scale_m), z_m
        )

    def collisions(self, _sensor: SensorRequest, _track: Array) -> list[protocol.RawCollision]:
        return contacts.collisions(self._world, *self._span_s)

    def lane_invasions(
        self, _sensor: SensorRequest, _track: Array
    ) -> list[protocol.RawLaneInvasion]:
        return contacts.lane_invasions(self._world, *self._span_s)


RENDERINGS: Mapping[SensorType, Callable[[Renderer, SensorRequest, Array], Any]] = {
    SensorType.RGB: Renderer.rgb,
    SensorType.DEPTH: Renderer.depth,
    SensorType.SEMANTIC: Renderer.semantic,
    SensorType.INSTANCE: Renderer.instance,
    SensorType.DVS: Renderer.dvs,
    SensorType.LIDAR: Renderer.lidar,
    SensorType.SEMANTIC_LIDAR: Renderer.semantic_lidar,
    SensorType.RADAR: Renderer.radar,
    SensorType.IMU: Renderer.imu,
    SensorType.GNSS: Renderer.gnss,
    SensorType.COLLISION: Renderer.collisions,
    SensorType.LANE_INVASION: Renderer.lane_invasions,
}


def _velocity(track: Array) -> Array:
    return (track[2, :3, 3] - track[0, :3, 3]) / (2 * DIFFERENCE_S)


def _acceleration(track: Array) -> Array:
    return (track[2, :3, 3] - 2 * track[1, :3, 3] + track[0, :3, 3]) / DIFFERENCE_S**2


def _body_rad_s(track: Array) -> Array:
    turn = Rotation.from_matrix(track[0, :3, :3].T @ track[2, :3, :3])
    return turn.as_rotvec() / (2 * DIFFERENCE_S)


def _as_bgra(packed: Array) -> Array:
    packed |= np.uint32(0xFF000000)
    return packed.view(np.uint8).reshape(*packed.shape, 4)


def _from_packed_rgb(packed: Array) -> Array:
    return cv2.cvtColor(_as_bgra(packed), cv2.COLOR_RGBA2BGRA)


def _packed(colours_bgr: Array) -> Array:
    return colours_bgr.astype(np.uint32) @ np.array([1, 1 << 8, 1 << 16], np.uint32)


@lru_cache(1024)
def _shades(colour_bgr: Colour) -> Array:
    """Returns the packed colours of a block's three pairs of faces, and of its windows."""
    return _packed(np.array([*np.outer(_FACE_SHADES, colour_bgr), _GLASS_BGR]))


def _colours(hits: RayHits, time_s: float) -> Array:
    height = len(hits.surface)
    palette = _packed(np.array([_ZENITH_BGR, *roads.COLOURS_BGR]))
    sky = _packed(np.linspace(_ZENITH_BGR, _HORIZON_BGR, height))
    image = np.where(hits.surface == SKY, sky[:, None], palette.take(hits.surface, mode="clip"))
    for face in hits.faces():
        block = hits.world.blocks[face.block]
        if block.print_bgr:
            image[face.window][face.mask] = _packed(block.print_bgr(face.points_m))
            continue
        if block.glow_bgr:
            image[face.window][face.mask] = _packed(np.array(block.glow_bgr(time_s)))
            continue
        shade = face.axis
        if block.tag == "Buildings":
            x_m, y_m, z_m = face.points_m
            across = np.where(face.axis == 0, y_m, x_m) / _STOREY_M
            up = (z_m + block.half_size_m[2]) / _STOREY_M - 0.55
            glass = (abs(across - np.rint(across)) < 0.22) & (abs(up - np.rint(up)) < 0.22)
            shade = np.where(glass, np.uint8(3), shade)
        image[face.window][face.mask] = _shades(block.colour_bgr).take(shade)
    return image
