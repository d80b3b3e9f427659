"""Models both LiDARs: it drops invalid returns, and adds intensity, drop-off, noise and labels."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from carla_sync.errors import Note
from carla_sync.geometry.beams import with_beam_offsets
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.handedness import ros_vectors
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.rig.attributes import ATTRIBUTES, SensorType
from carla_sync.rig.labels import BOX_CLASSES, FIRST_PARKED_ID, tag_names
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import exact, rays_per_channel
from carla_sync.simulation.protocol import (
    LIDAR_POINT,
    SEMANTIC_POINT,
    RawScan,
    SensorRequest,
    WorldInfo,
)
from carla_sync.simulation.sensors.base import (
    RANGE_SLACK,
    Decoded,
    Prediction,
    SensorModel,
    Step,
    ego_box_of,
)
from carla_sync.simulation.sensors.encoders import Points
from carla_sync.simulation.sensors.sweeps import PartialSweep, SweepAssembler, moved_to

SKIPPED_DIRECTIONS = "skipped_directions"
_SHORT_RANGE_M = 15
_BOX_SLACK_M = 0.05
_LABEL_BYTES = 5


class _SpinningLidar(SensorModel):
    raw_point: ClassVar["np.dtype[Any]"]

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._turns_hz = sensor.attributes["rotation_frequency"]
        self._exact_turns_hz = exact(self._turns_hz)
        self._assembler = SweepAssembler(self._exact_turns_hz, sensor.attributes["horizontal_fov"])
        self._counts = Counter(rays_cast=0, points=0, invalid_points=0, dropped_off_points=0)

    def payload_bytes(self) -> int:
        given, sweep = self.sensor.attributes, self.sensor.sweep
        sweeps_hz = self.rig.scenario.tick_hz if sweep == "tick" else self._turns_hz
        points = given["points_per_second"] / sweeps_hz * (1 - given.get("dropoff_general_rate", 0))
        extra_bytes = 4 * (sweep == "raw") + _LABEL_BYTES * self.sensor.point_labels
        return int(points * (self.encoder.item_bytes + extra_bytes))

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
            sentence = (
                f"{sensor.id} sees only {range_m:g} m; to see further, raise its range attribute."
            )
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
            xyz = np.concatenate([*(moved_to(last, part) for part in raw[:-1]), last.xyz])
        self._counts["points"] += len(xyz)
        step.sweep = step.sweep or (last.world_from_sensor, xyz)
        yield self.message(step, Points(xyz, columns))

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
        ring = _rings(scan.channel_counts)
        # Column order makes every later pass over one coordinate run through contiguous memory.
        xyz = ros_vectors(np.asfortranarray(scan.points["xyz"]))
        # A miss can be 1e38, which is finite. NaN and infinity are out of range too.
        with np.errstate(over="ignore", invalid="ignore"):
            distance_m = _distances_m(xyz)
            in_range = distance_m <= self.sensor.attributes["range"] * RANGE_SLACK
            keep, columns = self._returns(scan, distance_m, in_range)
        points, columns = scan.points, columns | {"ring": ring}
        if not keep.all():
            kept = np.flatnonzero(keep)
            points, xyz, distance_m = (
                points.take(kept),
                xyz.T.take(kept, axis=1).T,
                distance_m[kept],
            )
            columns = {name: column.take(kept) for name, column in columns.items()}
        part = PartialSweep(
            step.stamp_ns,
            self.world_from_sensor(step),
            xyz,
            columns,
            end_angle_deg=math.degrees(scan.end_angle_rad),
            on_ego=self._on_ego(step, xyz, distance_m),
        )
        return self._finished(step, part, points, distance_m)

    def _on_ego(self, step: Step, xyz: Array, distance_m: Array) -> Array:
        """Returns a mask of the points that hit the ego vehicle, which motion compensation must not
        move. The mask is all false if these points will not be compensated."""
        on_ego = np.zeros(len(xyz), bool)
        ends_a_turn = (step.elapsed_s * self._exact_turns_hz).denominator == 1
        if (
            self.sensor.sweep == "compensated"
            and not (ends_a_turn or self.sensor.is_fixed)
            and (box := ego_box_of(step.world))
        ):
            near = np.flatnonzero(distance_m < box.reach_m(self.parent_from_sensor[:3, 3]))
            near_xyz = xyz.T.take(near, axis=1).T
            on_ego[near] = box.holds(transform_points(self.parent_from_sensor, near_xyz))
        return on_ego

    def _counted(self, valid: Array) -> Array:
        self._counts["invalid_points"] += len(valid) - int(np.count_nonzero(valid))
        return valid

    @abstractmethod
    def _returns(
        self, scan: RawScan, distance_m: Array, in_range: Array, /
    ) -> tuple[Array, dict[str, Array]]:
        """Returns a mask of the scan's points to keep, and, for all points, the fields that only
        this type of LiDAR has, such as intensity."""

    @abstractmethod
    def _finished(
        self, step: Step, part: PartialSweep, points: Array, distance_m: Array, /
    ) -> PartialSweep:
        """Adds labels or noise to a partial sweep. `points` are the raw points that were kept."""


class RayCastLidar(_SpinningLidar):
    raw_point = LIDAR_POINT

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._angle_noise = self.noise_for("angles")
        # By ring, the degrees and the metres that would correct its points.
        self._beam_offsets = None
        if errors := sensor.beam_errors:
            shape, spread = (
                (sensor.attributes["channels"], 2),
                (errors.elevation_deg, errors.range_m),
            )
            self._beam_offsets = self.noise_for("beams").normal(0, spread, shape).round(6).T

    def flaws(self) -> dict[str, Any]:
        flaws = super().flaws()
        if self._beam_offsets is not None:
            keys = "elevation_offset_deg", "range_offset_m"
            flaws["beam_errors"] |= dict(zip(keys, self._beam_offsets.tolist(), strict=True))
        return flaws

    def request(self) -> SensorRequest:
        """Asks for a semantic LiDAR if the points need labels. It casts the same rays, and we
        compute the intensity, drop-off and noise ourselves."""
        request, labelled = super().request(), SensorType.SEMANTIC_LIDAR
        if not self.sensor.point_labels:
            return request
        rays = {name: request.attributes[name] for name in ATTRIBUTES[labelled]}
        return replace(request, type=labelled, attributes=rays)

    def encode(self, step: Step, raw: list[PartialSweep]) -> Iterator[Decoded]:
        """Adds the angle noise and encodes a sweep. That noise comes last, since the true angles
        tell which turn a point is in."""
        if self.sensor.angle_noise_deg:
            raw = [replace(part, xyz=self._with_angle_noise(part.xyz)) for part in raw]
        return super().encode(step, raw)

    def _returns(
        self, scan: RawScan, distance_m: Array, in_range: Array, /
    ) -> tuple[Array, dict[str, Array]]:
        if self.sensor.point_labels:
            loss_per_m = self.sensor.attributes["atmosphere_attenuation_rate"]
            intensity = np.exp(np.float32(-loss_per_m) * distance_m)
        else:
            intensity = np.ascontiguousarray(scan.points["intensity"])
        keep = self._after_drop_off(intensity, self._counted(in_range & np.isfinite(intensity)))
        if scan.reflectivity is not None:
            intensity = intensity * scan.reflectivity
        return keep, {"intensity": intensity}

    def _after_drop_off(self, intensity: Array, valid: Array) -> Array:
        """Returns a mask of the valid points that survive CARLA's drop-off model, which has a
        general rate and a further loss for weak returns."""
        given = self.sensor.attributes
        rate, loss_at_zero = given["dropoff_general_rate"], given["dropoff_zero_intensity"]
        if not (rate or loss_at_zero):
            return valid
        chance, limit = 1 - rate, given["dropoff_intensity_limit"]
        if limit and loss_at_zero:
            chance *= 1 - loss_at_zero * np.maximum(1 - intensity / limit, 0)
        survives = self.noise.random(len(intensity), np.float32) < chance
        self._counts["dropped_off_points"] += int(np.count_nonzero(valid & ~survives))
        return valid & survives

    def _finished(
        self, step: Step, part: PartialSweep, points: Array, distance_m: Array, /
    ) -> PartialSweep:
        """Adds labels, range noise and beam errors. The noise combines `noise_stddev` with k d²,
        and a label is that of the true hit."""
        labels = _labels(step, part, points) if self.sensor.point_labels else {}
        xyz = part.xyz
        stddev_m, k = self.sensor.attributes["noise_stddev"], self.sensor.range_noise_k
        if stddev_m or k:
            spread_m = np.hypot(stddev_m, k * distance_m**2) if k else stddev_m
            error_m = spread_m * self.noise.standard_normal(len(xyz), np.float32)
            xyz *= (1 + error_m / np.maximum(distance_m, 1e-3))[:, None]
        if self._beam_offsets is not None:
            xyz[:] = with_beam_offsets(xyz, *-self._beam_offsets[:, part.columns["ring"]])
        return replace(part, columns=_in_field_order(part.columns | labels))

    def _with_angle_noise(self, xyz: Array) -> Array:
        """Adds noise to each point's azimuth and elevation, and keeps its range."""
        x, y, z = xyz.T
        angles = self._angle_noise.standard_normal((2, len(xyz)), np.float32)
        angles *= math.radians(self.sensor.angle_noise_deg)
        azimuth, elevation = angles + np.arctan2((y, z), (x, np.hypot(x, y)))
        level = np.cos(elevation)
        rays = np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])
        noisy: Array = (rays * _distances_m(xyz)).T
        return noisy


class SemanticLidar(_SpinningLidar):
    raw_point = SEMANTIC_POINT

    def _returns(
        self, scan: RawScan, _distance_m: Array, in_range: Array, /
    ) -> tuple[Array, dict[str, Array]]:
        return self._counted(in_range), {"cos_angle": scan.points["cos"]}

    def _finished(
        self, step: Step, part: PartialSweep, points: Array, _distance_m: Array, /
    ) -> PartialSweep:
        columns = _in_field_order(part.columns | _labels(step, part, points))
        return replace(part, columns=columns, objects=step.objects)


def _in_field_order(columns: dict[str, Array]) -> dict[str, Array]:
    """Sorts the columns with the widest type first, so that each field of a point is aligned."""
    return dict(sorted(columns.items(), key=lambda column: -column[1].itemsize))


def _labels(step: Step, part: PartialSweep, points: Array) -> dict[str, Array]:
    return {
        "object_id": _object_ids(step, part, points),
        "tag": np.minimum(points["tag"], 255).astype(np.uint8),
    }


def _rings(channel_counts: Array) -> Array:
    """Returns each point's ring number. It avoids `np.repeat`, which is slow before NumPy 2."""
    ring, first = np.empty(channel_counts.sum(), np.uint16), 0
    for channel, count in enumerate(channel_counts.tolist()):
        ring[first : first + count] = channel
        first += count
    return ring


def _distances_m(xyz: Array) -> Array:
    return np.sqrt(xyz[:, 0] ** 2 + xyz[:, 1] ** 2 + xyz[:, 2] ** 2)


def _object_ids(step: Step, part: PartialSweep, points: Array) -> Array:
    """Returns each point's object id. CARLA gives a parked car's points none, so they get the id of
    the box that holds them."""
    ids: Array = points["actor"].copy()
    parked = step.objects.where(step.objects.ids >= FIRST_PARKED_ID)
    boxed = [tag for tag, name in enumerate(tag_names(step.world.release)) if name in BOX_CLASSES]
    unclaimed = np.flatnonzero((ids == 0) & np.isin(points["tag"], boxed))
    sensor_from_box = inverse(part.world_from_sensor) @ parked.world_from_box
    claims = points_inside(sensor_from_box, parked.half_size_m + _BOX_SLACK_M, part.xyz[unclaimed])
    for object_id, inside in zip(parked.ids, claims, strict=True):
        ids[unclaimed[inside]] = object_id
    return ids
