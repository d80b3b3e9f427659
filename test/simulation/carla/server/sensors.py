"""What each sensor sends on a tick, faults included."""

import math
import struct
from dataclasses import replace

import msgpack
import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix
from carla_sync.rig.attributes import SensorType
from carla_sync.simulation.protocol import SensorRequest
from simulation.carla.server import town
from simulation.carla.server.actors import TAGS

STREAM_INDEX = {
    SensorType.DEPTH: 1, SensorType.GNSS: 4, SensorType.IMU: 5, SensorType.RADAR: 9,
    SensorType.SEMANTIC_LIDAR: 10, SensorType.LIDAR: 11, SensorType.RGB: 13,
    SensorType.SEMANTIC: 14, SensorType.INSTANCE: 15, SensorType.DVS: 3,
}  # fmt: skip
_EARTH_M = 6378137.0
_OLD_TAG = np.zeros(256, np.uint8)
_OLD_TAG[[new for new, _ in TAGS.values()]] = [old for _, old in TAGS.values()]


class Sensor:
    def __init__(self, actor, profile, quirks, replayed):
        self.actor = actor
        self.type = SensorType(actor.name)
        self._request = SensorRequest(actor.name, self.type, actor.spawned_at, actor.attributes)
        self._profile, self._quirks = profile, quirks
        self._replayed = replayed(actor.name, actor.spawned_at)
        self._due_s = None
        self._slipping = False
        self._places = []

    def move_to(self, mount):
        self._request = replace(self._request, mount=mount)

    def reports(self, tick, time_s):
        """Like Unreal's timer, `sensor_tick` fires at once, heard or not, at a true mean rate."""
        quirks, period_s = self._quirks, self.actor.attributes["sensor_tick"]
        silent = self.type.is_lidar and tick >= (quirks.silent_from or math.inf)
        if period_s:
            self._due_s = self._due_s or time_s
            if time_s < self._due_s - 1e-6:
                return False
            number = len(self.actor.reported_at)
            self._slipping = number in quirks.slipped_reports and not self._slipping
            if self._slipping:
                return False
            self._due_s += period_s
        return not silent and tick >= quirks.connects_at

    def payload(self, instant, tick, time_s):
        parent_pose = self.actor.parent.motion(time_s) if self.actor.parent else CarlaPose()
        world_from_sensor = carla_matrix(parent_pose) @ carla_matrix(self._request.mount)
        if self.type is SensorType.IMU:
            return self._imu(instant, world_from_sensor, tick, time_s)
        if self.type is SensorType.GNSS:
            return self._fix(*world_from_sensor[:3, 3].tolist())
        raw = instant.measure(self._request) if self._replayed is None else self._replayed
        if self.type is SensorType.DVS:
            return self._events(*raw) if raw else None
        if self.type.is_camera:
            return self._image(raw)
        return self._scan(raw) if self.type.is_lidar else raw.tobytes()

    def _image(self, bgra):
        if self.type in (SensorType.SEMANTIC, SensorType.INSTANCE):
            bgra = bgra.copy()
            if self._profile.old_tags:
                bgra[..., 2] = _OLD_TAG[bgra[..., 2]]
            if not self._profile.draws_actor_ids:
                bgra[..., 0][bgra[..., :2].any(axis=2)] += 64
        height, width = bgra.shape[:2]
        return struct.pack("<IIf", width, height, self.actor.attributes["fov"]) + bgra.tobytes()

    def _events(self, events):
        """Packed, at 13 bytes each."""
        view = (self.actor.attributes[name] for name in ("image_size_x", "image_size_y", "fov"))
        self.actor.events.append(events.tolist())
        return struct.pack("<IIf", *view) + b"".join(
            struct.pack("<HHq?", *event) for event in events.tolist()
        )

    def _scan(self, scan):
        points, counts = scan.points.copy(), scan.channel_counts.astype("<u4")
        if self.type is SensorType.SEMANTIC_LIDAR and self._profile.old_tags:
            points["tag"] = _OLD_TAG[points["tag"]]
        if self._quirks.invalid_points:
            misses = np.zeros(2, points.dtype)
            misses["xyz"] = [[1e38] * 3, [math.nan] * 3]
            points = np.concatenate([misses, points])
            counts[0] += 2
        header = struct.pack("<fI", scan.end_angle_rad, len(counts))
        return header + counts.tobytes() + points.tobytes()

    def _imu(self, instant, world_from_sensor, tick, time_s):
        """CARLA differences float32 centimetres twice, starting from the world's origin."""
        quirks = self._quirks
        place = np.float32(100 * world_from_sensor[:3, 3]).astype(float) / 100
        self._places = [*(self._places[-2:] or [(time_s - 0.05, np.zeros(3))]), (time_s, place)]
        force = np.array([0, 0, 9.81])
        if len(self._places) == 3:
            (t0, p0), (t1, p1), (t2, p2) = self._places
            force += 2 * ((p2 - p1) / (t2 - t1) - (p1 - p0) / (t1 - t0)) / (t2 - t0)
        accel = world_from_sensor[:3, :3].T @ force
        unturned = replace(self._request, mount=CarlaPose())
        turn = carla_matrix(self._request.mount)[:3, :3]
        parent_rad_s = instant.measure(unturned).gyroscope_rad_s
        gyro = (turn if quirks.gyro_turned_wrongly else turn.T) @ parent_rad_s
        if tick == quirks.gyro_nan_at:
            gyro[0] = math.nan
        return msgpack.packb([accel.tolist(), gyro.tolist(), 0.0])

    def _fix(self, x_m, y_m, z_m):
        plus_y = self._quirks.north_is_plus_y
        north_m = y_m if (self._profile.north_is_plus_y if plus_y is None else plus_y) else -y_m
        parallel_m = _EARTH_M * math.cos(math.radians(town.LATITUDE_DEG))
        latitude_deg = town.LATITUDE_DEG + math.degrees(north_m / _EARTH_M)
        return msgpack.packb(
            [latitude_deg, town.LONGITUDE_DEG + math.degrees(x_m / parallel_m), z_m]
        )
