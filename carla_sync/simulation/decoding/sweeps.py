"""Joining what a LiDAR swept on each tick into full turns."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from carla_sync.geometry.handedness import ros_azimuth
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.decoding.objects import Objects

# Wider than float32 blurs an azimuth, and narrower than any spacing of rays.
_BLUR_DEG = 0.002


@dataclass(frozen=True)
class Part:
    """One tick's points, in the sensor's frame at that tick."""

    stamp_ns: int
    world_from_sensor: Array
    xyz: Array
    columns: dict[str, Array]
    end_angle_deg: float
    objects: Objects | None = None

    def where(self, chosen: Array) -> "Part":
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return replace(self, xyz=self.xyz[chosen], columns=columns)


class Turns:
    """Turns count from the end of the warm-up, so all sensors share one phase."""

    def __init__(self, turns_hz: Fraction, horizontal_fov_deg: float) -> None:
        self._turns_hz = turns_hz
        self._fov_deg = horizontal_fov_deg
        self._parts: list[Part] = []
        self._whole = True

    def add(self, part: Part | None, start_s: Fraction, end_s: Fraction) -> list[Part] | None:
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

    def _swept_within(self, part: Part, part_turns: float, first_turns: float) -> Array:
        start_deg = part.end_angle_deg - part_turns * self._fov_deg
        clockwise_deg = np.degrees(ros_azimuth(np.arctan2(part.xyz[:, 1], part.xyz[:, 0])))
        swept_deg = (clockwise_deg + self._fov_deg / 2 - start_deg + _BLUR_DEG) % self._fov_deg
        return swept_deg < first_turns * self._fov_deg
