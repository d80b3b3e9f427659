"""Both LiDARs."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.handedness import ros_vectors
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages import topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.clouds import encode_cloud
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.labels import BOX_CLASSES, tag_names
from carla_sync.rig.model import Sensor
from carla_sync.rig.schedule import rays_per_channel
from carla_sync.rig.values import exact
from carla_sync.simulation.decoding import returns
from carla_sync.simulation.decoding.objects import FIRST_PARKED_ID
from carla_sync.simulation.decoding.step import Context, Output, SensorDecoder, Step
from carla_sync.simulation.decoding.sweeps import Part, Turns
from carla_sync.simulation.protocol import RawScan

_BOX_SLACK_M = 0.05


class LidarDecoder(SensorDecoder):
    def __init__(self, sensor: Sensor, context: Context) -> None:
        super().__init__(sensor, [topics.sensor(sensor.id)])
        attributes = sensor.attributes
        self._turns = Turns(exact(attributes["rotation_frequency"]), attributes["horizontal_fov"])
        self._rng = context.noise_source(sensor)
        self._class_by_tag = np.array(context.labels.class_by_tag, np.uint8)
        names = tag_names(context.world.release)
        self._boxed_tags = [tag for tag, name in enumerate(names) if name in BOX_CLASSES]
        self._counts = Counter(rays_cast=0, points=0, invalid_points=0, dropped_off_points=0)

    def take(self, step: Step) -> tuple[int, Any]:
        due = step.due(self.rate_hz)
        if self.sensor.sweep == "tick":
            part = self._part(step) if due else None
            return due, part and [part]
        part = None if step.frames_skipped else self._part(step)
        turn = self._turns.add(part, step.previous_s, step.elapsed_s)
        return due, turn if due else None

    def encode(self, step: Step, raw: list[Part]) -> Iterator[Output]:
        last = raw[-1]
        columns = {name: np.concatenate([p.columns[name] for p in raw]) for name in last.columns}
        if self.sensor.sweep == "raw":
            xyz = np.concatenate([part.xyz for part in raw])
            offsets_s = [(part.stamp_ns - step.stamp_ns) / 1e9 for part in raw]
            columns["time"] = np.repeat(
                np.array(offsets_s, np.float32), [len(part.xyz) for part in raw]
            )
        else:
            xyz = np.concatenate([*(_moved_to(last, part) for part in raw[:-1]), last.xyz])
        self._counts["points"] += len(xyz)
        step.sweep = step.sweep or (last.world_from_sensor, xyz)
        cloud = encode_cloud(step.stamp_ns, topics.sensor_frame(self.sensor.id), xyz, columns)
        yield Message(self.topics[0], step.stamp_ns, cloud)

    def figures(self) -> dict[str, Any]:
        return dict(self._counts)

    def _part(self, step: Step) -> Part | None:
        scan: RawScan | None = step.measure(self.sensor.id)
        if scan is None:
            return None
        attributes, points = self.sensor.attributes, scan.points
        rays = attributes["channels"] * rays_per_channel(attributes, step.length_s)
        self._counts["rays_cast"] += rays
        ring = np.repeat(np.arange(len(scan.channel_counts), dtype=np.uint16), scan.channel_counts)
        # Column order makes every later pass over one coordinate run through contiguous memory.
        xyz = ros_vectors(np.asfortranarray(points["xyz"]))
        distance_m = returns.distances_m(xyz)
        keep = self._kept(points, distance_m)
        if not keep.all():
            kept = np.flatnonzero(keep)
            points, ring, distance_m = points.take(kept), ring.take(kept), distance_m.take(kept)
            xyz = xyz.T.take(kept, axis=1).T
        world_from_sensor = step.world_from_ego @ self.ego_from_sensor
        end_deg = math.degrees(scan.end_angle_rad)
        if self.sensor.type is SensorType.SEMANTIC_LIDAR:
            columns = {
                "cos_angle": points["cos"],
                "object_id": self._object_ids(step, points, xyz, world_from_sensor),
                "ring": ring,
                "class_id": self._class_by_tag[np.minimum(points["tag"], 255)],
            }
            return Part(step.stamp_ns, world_from_sensor, xyz, columns, end_deg, step.objects)
        stddev_m, k = attributes["noise_stddev"], self.sensor.range_noise_k
        if stddev_m or k:
            xyz *= returns.range_scale(distance_m, stddev_m, k, self._rng)[:, None]
        columns = {"intensity": points["intensity"], "ring": ring}
        return Part(step.stamp_ns, world_from_sensor, xyz, columns, end_deg)

    def _kept(self, points: Array, distance_m: Array) -> Array:
        attributes, has_intensity = self.sensor.attributes, self.sensor.type is SensorType.LIDAR
        keep = returns.within_range(distance_m, attributes["range"])
        if has_intensity:
            keep &= np.isfinite(points["intensity"])
        valid = int(np.count_nonzero(keep))
        self._counts["invalid_points"] += len(keep) - valid
        if has_intensity and returns.drops_off(attributes):
            keep &= returns.survivors(points["intensity"], attributes, self._rng)
            self._counts["dropped_off_points"] += valid - int(np.count_nonzero(keep))
        return keep

    def _object_ids(self, step: Step, points: Array, xyz: Array, world_from_sensor: Array) -> Array:
        """CARLA gives a parked car's points no id, so its box claims them."""
        ids: Array = points["actor"].copy()
        parked = step.objects.where(step.objects.ids >= FIRST_PARKED_ID)
        unclaimed = np.flatnonzero((ids == 0) & np.isin(points["tag"], self._boxed_tags))
        sensor_from_box = inverse(world_from_sensor) @ parked.world_from_box
        claims = points_inside(sensor_from_box, parked.half_size_m + _BOX_SLACK_M, xyz[unclaimed])
        for object_id, inside in zip(parked.ids, claims, strict=True):
            ids[unclaimed[inside]] = object_id
        return ids


def _moved_to(last: Part, part: Part) -> Array:
    """A part's points in the sensor's frame at the last part. Points that are known to lie on an
    object travel with it, so that they are in its box at the stamp."""
    sensor_from_world = inverse(last.world_from_sensor)
    moved = transform_points(sensor_from_world @ part.world_from_sensor, part.xyz)
    if part.objects is None or last.objects is None:
        return moved
    ids = part.columns["object_id"]
    shared, then, now = np.intersect1d(part.objects.ids, last.objects.ids, return_indices=True)
    for index in np.flatnonzero(np.isin(shared, ids)):
        box_from_world = inverse(part.objects.world_from_box[then[index]])
        motion = last.objects.world_from_box[now[index]] @ box_from_world
        on_object = ids == shared[index]
        now_from_then = sensor_from_world @ motion @ part.world_from_sensor
        moved[on_object] = transform_points(now_from_then, part.xyz[on_object])
    return moved
