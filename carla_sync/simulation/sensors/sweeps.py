"""Joins the wedges that a LiDAR sweeps on each tick into full turns, and can de-skew them."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from carla_sync.geometry.handedness import ros_azimuth
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.simulation.ground_truth import Objects

# This is more than the float32 error of an azimuth, and less than any spacing of rays.
_BLUR_DEG = 0.002


@dataclass(frozen=True)
class PartialSweep:
    """Holds one tick's points, in the sensor's frame at that tick."""

    stamp_ns: int
    world_from_sensor: Array
    xyz: Array
    columns: dict[str, Array]
    end_angle_deg: float
    # Whether each point lies on the vehicle that carries the sensor, where `moved_to` needs that.
    on_ego: Array
    objects: Objects | None = None

    def where(self, chosen: Array) -> "PartialSweep":
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return replace(self, xyz=self.xyz[chosen], columns=columns, on_ego=self.on_ego[chosen])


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
        """Adds the points that were swept between two times, or None if that tick was missed. If
        this completes a turn and no part of the turn is missing, it returns the turn's parts.
        Otherwise it returns None."""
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


def moved_to(last: PartialSweep, part: PartialSweep) -> Array:
    """Motion-compensates a partial sweep: returns the points of `part` in the sensor's frame at the
    time of `last`. Points on the ego stay where they are, and those known to lie on another object
    move with that object's box."""
    sensor_from_world = inverse(last.world_from_sensor)
    moved = transform_points(sensor_from_world @ part.world_from_sensor, part.xyz)
    moved[part.on_ego] = part.xyz[part.on_ego]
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
