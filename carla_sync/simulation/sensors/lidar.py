"""Both LiDARs: which returns are real, drop-off and range noise, labels, and whole sweeps."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from carla_sync.errors import Note
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.handedness import ros_azimuth, ros_vectors
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.messages.clouds import encode_cloud
from carla_sync.rig.labels import BOX_CLASSES, FIRST_PARKED_ID, tag_names
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import exact, rays_per_channel
from carla_sync.simulation.ground_truth import Objects
from carla_sync.simulation.protocol import LIDAR_POINT, SEMANTIC_POINT, RawScan, WorldInfo
from carla_sync.simulation.sensors.base import RANGE_SLACK, Decoded, Prediction, SensorModel, Step

SKIPPED_DIRECTIONS = "skipped_directions"
_SHORT_RANGE_M = 15
_BOX_SLACK_M = 0.05
# Wider than float32 blurs an azimuth, and narrower than any spacing of rays.
_BLUR_DEG = 0.002


@dataclass(frozen=True)
class PartialSweep:
    """One tick's points, in the sensor's frame at that tick."""

    stamp_ns: int
    world_from_sensor: Array
    xyz: Array
    columns: dict[str, Array]
    end_angle_deg: float
    objects: Objects | None = None

    def where(self, chosen: Array) -> "PartialSweep":
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return replace(self, xyz=self.xyz[chosen], columns=columns)


class SweepAssembler:
    """Joins partial sweeps into full turns. Turns count from the end of the warm-up, so all
    sensors share one phase."""

    def __init__(self, turns_hz: Fraction, horizontal_fov_deg: float) -> None:
        self._turns_hz = turns_hz
        self._fov_deg = horizontal_fov_deg
        self._parts: list[PartialSweep] = []
        self._whole = True

    def add(
        self, part: PartialSweep | None, start_s: Fraction, end_s: Fraction
    ) -> list[PartialSweep] | None:
        """Take what was swept between two times, or None if it was missed. Returns the parts of
        the turn that this completes, unless one of them is missing."""
        start, end = start_s * self._turns_hz, end_s * self._turns_hz
        boundary = math.floor(end)
        if part is None or end - start >= 1:
            self._parts, self._whole = [], end == boundary
            return None if part is None else [part]
        if boundary <= start:
            self._parts.append(part)
            return None
        rest = []
        if boundary < end:
            before = self._swept_within(part, float(end - start), float(boundary - start))
            part, rest = part.where(before), [part.where(~before)]
        turn = [*self._parts, part] if self._whole else None
        self._parts, self._whole = rest, True
        return turn

    def _swept_within(self, part: PartialSweep, part_turns: float, first_turns: float) -> Array:
        start_deg = part.end_angle_deg - part_turns * self._fov_deg
        clockwise_deg = np.degrees(ros_azimuth(np.arctan2(part.xyz[:, 1], part.xyz[:, 0])))
        swept_deg = (clockwise_deg + self._fov_deg / 2 - start_deg + _BLUR_DEG) % self._fov_deg
        return swept_deg < first_turns * self._fov_deg


class _SpinningLidar(SensorModel):
    message_type = cdr.POINT_CLOUD
    raw_point: ClassVar[np.dtype[Any]]
    point_bytes: ClassVar[int]

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._turns_hz = sensor.attributes["rotation_frequency"]
        self._assembler = SweepAssembler(exact(self._turns_hz), sensor.attributes["horizontal_fov"])
        self._counts = Counter(rays_cast=0, points=0, invalid_points=0, dropped_off_points=0)

    def payload_bytes(self) -> int:
        given, sweep = self.sensor.attributes, self.sensor.sweep
        sweeps_hz = self.rig.scenario.tick_hz if sweep == "tick" else self._turns_hz
        points = given["points_per_second"] / sweeps_hz * (1 - given.get("dropoff_general_rate", 0))
        return int(points * (self.point_bytes + (4 if sweep == "raw" else 0)))

    def predicted(self) -> Prediction:
        given, tick_hz = self.sensor.attributes, self.rig.scenario.tick_hz
        return Prediction(
            rays_per_tick=round(given["points_per_second"] / tick_hz),
            sweep=self.sensor.sweep,
            range_noise_k=self.sensor.range_noise_k,
            rays_cast_per_tick=self._rays_cast(1 / exact(tick_hz)),
            rays_per_turn=round(given["points_per_second"] / self._turns_hz),
            degrees_per_tick=round(given["horizontal_fov"] * self._turns_hz / tick_hz, 6),
        )

    def warnings(self) -> Iterator[Note]:
        sensor, tick_hz = self.sensor, self.rig.scenario.tick_hz
        if (range_m := sensor.attributes["range"]) < _SHORT_RANGE_M:
            sentence = f"{sensor.id} sees only {range_m:g} m; set range unless that is meant."
            yield Note("short_range", sentence)
        if sensor.sweep == "tick" and self._turns_hz < tick_hz:
            sentence = f"{sensor.id} has sweep: tick, so each message holds only part of a turn."
            yield Note("partial_sweeps", sentence)
            if sensor.rate_hz < tick_hz:
                yield Note(
                    SKIPPED_DIRECTIONS,
                    f"{sensor.id} has sweep: tick and skips ticks, so it may never record some "
                    "directions; remove its rate_hz and sensor_tick, or use sweep: compensated.",
                )

    @classmethod
    def from_client(cls, data: Any) -> RawScan:
        points = np.frombuffer(bytes(data.raw_data), cls.raw_point)
        counts = np.array([data.get_point_count(channel) for channel in range(data.channels)])
        return RawScan(points, counts, data.horizontal_angle)

    def take(self, step: Step) -> tuple[int, Any]:
        due = step.due(self.rate_hz)
        if self.sensor.sweep == "tick":
            part = self._part(step) if due else None
            return due, part and [part]
        part = None if step.frames_skipped else self._part(step)
        turn = self._assembler.add(part, step.previous_s, step.elapsed_s)
        return due, turn if due else None

    def encode(self, step: Step, raw: list[PartialSweep]) -> Iterator[Decoded]:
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
        cloud = encode_cloud(step.stamp_ns, self.frame_id, xyz, columns)
        yield Message(self.topic, step.stamp_ns, cloud)

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        return dict(self._counts)

    def _rays_cast(self, step_s: Fraction) -> int:
        given = self.sensor.attributes
        return int(given["channels"]) * rays_per_channel(given, step_s)

    def _part(self, step: Step) -> PartialSweep | None:
        scan: RawScan | None = step.tick.measure(self.sensor.id)
        if scan is None:
            return None
        self._counts["rays_cast"] += self._rays_cast(step.length_s)
        points = scan.points
        ring = np.repeat(np.arange(len(scan.channel_counts), dtype=np.uint16), scan.channel_counts)
        # Column order makes every later pass over one coordinate run through contiguous memory.
        xyz = ros_vectors(np.asfortranarray(points["xyz"]))
        # A miss can be 1e38, which is finite. NaN and infinity are out of range too.
        with np.errstate(over="ignore", invalid="ignore"):
            in_range = _distances_m(xyz) <= self.sensor.attributes["range"] * RANGE_SLACK
        keep = self._kept(points, in_range)
        if not keep.all():
            kept = np.flatnonzero(keep)
            points, ring, xyz = points.take(kept), ring.take(kept), xyz.T.take(kept, axis=1).T
        world_from_sensor = step.world_from_ego @ self.ego_from_sensor
        end_deg = math.degrees(scan.end_angle_rad)
        part = PartialSweep(step.stamp_ns, world_from_sensor, xyz, {"ring": ring}, end_deg)
        return self._finished(step, part, points)

    def _kept(self, _points: Array, valid: Array, /) -> Array:
        self._counts["invalid_points"] += len(valid) - int(np.count_nonzero(valid))
        return valid

    @abstractmethod
    def _finished(self, step: Step, part: PartialSweep, points: Array, /) -> PartialSweep:
        """With this type's own columns, from the raw points that were kept."""


class RayCastLidar(_SpinningLidar):
    raw_point, point_bytes = LIDAR_POINT, 18

    def _kept(self, points: Array, valid: Array, /) -> Array:
        """CARLA's drop-off model: a general rate, and a loss that grows as intensity falls."""
        given, intensity = self.sensor.attributes, points["intensity"]
        valid = super()._kept(points, valid & np.isfinite(intensity))
        rate, loss_at_zero = given["dropoff_general_rate"], given["dropoff_zero_intensity"]
        if not (rate or loss_at_zero):
            return valid
        chance, limit = 1 - rate, given["dropoff_intensity_limit"]
        if limit and loss_at_zero:
            chance *= 1 - loss_at_zero * np.maximum(1 - intensity / limit, 0)
        survives = self.noise.random(len(intensity), np.float32) < chance
        self._counts["dropped_off_points"] += int(np.count_nonzero(valid & ~survives))
        return valid & survives

    def _finished(self, _step: Step, part: PartialSweep, points: Array, /) -> PartialSweep:
        """Points move along their rays, by noise of `noise_stddev` and of k d² together."""
        xyz, stddev_m, k = (
            part.xyz,
            self.sensor.attributes["noise_stddev"],
            self.sensor.range_noise_k,
        )
        if stddev_m or k:
            distance_m = _distances_m(xyz)
            spread_m = np.hypot(stddev_m, k * distance_m**2) if k else stddev_m
            error_m = spread_m * self.noise.standard_normal(len(xyz), np.float32)
            xyz *= (1 + error_m / np.maximum(distance_m, 1e-3))[:, None]
        return replace(part, columns={"intensity": points["intensity"], **part.columns})


class SemanticLidar(_SpinningLidar):
    raw_point, point_bytes = SEMANTIC_POINT, 23

    def _finished(self, step: Step, part: PartialSweep, points: Array, /) -> PartialSweep:
        columns = {
            "cos_angle": points["cos"],
            "object_id": _object_ids(step, part, points),
            **part.columns,
            "class_id": step.class_by_tag[np.minimum(points["tag"], 255)],
        }
        return replace(part, columns=columns, objects=step.objects)


def _distances_m(xyz: Array) -> Array:
    return np.sqrt(xyz[:, 0] ** 2 + xyz[:, 1] ** 2 + xyz[:, 2] ** 2)


def _object_ids(step: Step, part: PartialSweep, points: Array) -> Array:
    """CARLA gives a parked car's points no id, so its box claims them."""
    ids: Array = points["actor"].copy()
    parked = step.objects.where(step.objects.ids >= FIRST_PARKED_ID)
    boxed = [tag for tag, name in enumerate(tag_names(step.world.release)) if name in BOX_CLASSES]
    unclaimed = np.flatnonzero((ids == 0) & np.isin(points["tag"], boxed))
    sensor_from_box = inverse(part.world_from_sensor) @ parked.world_from_box
    claims = points_inside(sensor_from_box, parked.half_size_m + _BOX_SLACK_M, part.xyz[unclaimed])
    for object_id, inside in zip(parked.ids, claims, strict=True):
        ids[unclaimed[inside]] = object_id
    return ids


def _moved_to(last: PartialSweep, part: PartialSweep) -> Array:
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
