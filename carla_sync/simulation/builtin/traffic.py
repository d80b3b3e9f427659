"""Traffic around an ego whose drive is not known beforehand: it keeps its lane and gives way."""

import math
from collections.abc import Sequence

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.builtin.roads import LANE_M, RING
from carla_sync.simulation.builtin.world import Body

_ACCELERATION_M_S2 = 2.0
_BRAKING_M_S2 = 3.0
_GAP_M = 2.5
_CLEARANCE_M = 0.2
_TIGHTEST_RADIUS_M = 7.0
# Distances count along the centre line, on which a vehicle in a bend's inner lane is this longer.
_STRETCH = _TIGHTEST_RADIUS_M / (_TIGHTEST_RADIUS_M - LANE_M / 2)
# So that the ego meets an obstacle, the vehicle ahead of it halts in these seconds of each cycle.
_HALT_S, _CYCLE_S = (10.0, 18.0), 40.0


class Driver:
    """A `Motion` that is known one tick at a time. `direction` is 1 with the ego, else -1."""

    def __init__(self, start_m: float, direction: int, cruise_m_s: float, *, halts: bool) -> None:
        self.direction = direction
        self._cruise_m_s = cruise_m_s
        self._halts = halts
        self._start_s, self._start_m = 0.0, start_m
        self._speed_m_s = self._end_speed_m_s = self._acceleration_m_s2 = 0.0

    def __call__(self, time_s: float) -> CarlaPose:
        return RING.in_lane(self.distance_m(time_s), self.direction)

    def distance_m(self, time_s: float) -> float:
        elapsed_s = time_s - self._start_s
        mean_m_s = self._speed_m_s + self._acceleration_m_s2 * elapsed_s / 2
        return self._start_m + self.direction * mean_m_s * elapsed_s

    def drive(self, free_m: float, start_s: float, step_s: float) -> None:
        """Plan one tick, after which it can still stop within `free_m`."""
        self._start_m, self._start_s = self.distance_m(start_s), start_s
        speed_m_s = self._speed_m_s = self._end_speed_m_s
        halting = self._halts and _HALT_S[0] <= start_s % _CYCLE_S < _HALT_S[1]
        limits_m_s = (
            self._cruise_m_s,
            speed_m_s + (-_BRAKING_M_S2 if halting else _ACCELERATION_M_S2) * step_s,
            math.sqrt(2 * _BRAKING_M_S2 * max(free_m - speed_m_s * step_s, 0)),
            free_m / step_s - speed_m_s / 2,
        )
        self._end_speed_m_s = max(min(limits_m_s), 0.0)
        self._acceleration_m_s2 = (self._end_speed_m_s - speed_m_s) / step_s


def give_way(vehicles: Sequence[Body], ego: Body, start_s: float, step_s: float) -> None:
    """Plan one tick for every vehicle that has a `Driver`."""
    drivers = [(v.motion, v.box[1]) for v in vehicles if isinstance(v.motion, Driver)]
    if not drivers:
        return
    corners = ego.footprint(start_s)
    ego_m, ego_right_m = RING.locate(np.linspace(corners, np.roll(corners, 1), 4, False).ravel())
    places_m = np.array([driver.distance_m(start_s) for driver, _ in drivers])
    directions = np.array([driver.direction for driver, _ in drivers])
    reaches_m = _STRETCH * np.array([half_size_m[0] for _, half_size_m in drivers])
    for index, (driver, (half_length_m, half_width_m, _)) in enumerate(drivers):
        # In a bend, a long vehicle's ends swing out of its lane.
        swept_m = half_width_m + _CLEARANCE_M + half_length_m**2 / (2 * _TIGHTEST_RADIUS_M)
        in_the_way = abs(ego_right_m - driver.direction * LANE_M / 2) < swept_m
        in_lane = directions == driver.direction
        in_lane[index] = False
        gaps_m = np.concatenate(
            [
                _ahead_m(driver, places_m[index], ego_m[in_the_way]),
                _ahead_m(driver, places_m[index], places_m[in_lane]) - reaches_m[in_lane],
            ]
        )
        free_m = gaps_m.min(initial=RING.length_m) - reaches_m[index] - _GAP_M
        driver.drive(float(free_m), start_s, step_s)


def _ahead_m(driver: Driver, own_m: float, others_m: Array) -> Array:
    return driver.direction * (others_m - own_m) % RING.length_m
