"""Moves the traffic on the ring, which keeps its lane and its distance, and stops at a red light.

Under the autopilot each lane is a `Convoy`, whose motion is known for any time. Around an ego that
someone else drives, each vehicle is a `Driver`, which gives way tick by tick.
"""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.simulation.builtin.roads import LANE_M, RING, pulling_away_m, stop_line_m
from carla_sync.simulation.builtin.signals import CYCLE_S, RED_S, YELLOW_S, state_at
from carla_sync.simulation.builtin.world import Body, Cuboid, Motion

_ACCELERATION_M_S2 = 2.0
_BRAKING_M_S2 = 3.0
_GAP_M = 2.5
_CLEARANCE_M = 0.2
_TIGHTEST_RADIUS_M = 7.0
# Distances count along the centre line. Measured there, a vehicle in a bend's inner lane is longer
# by this factor.
_STRETCH = _TIGHTEST_RADIUS_M / (_TIGHTEST_RADIUS_M - LANE_M / 2)
# So that the ego meets an obstacle, the vehicle ahead of it halts in these seconds of each cycle.
_HALT_S, _HALT_CYCLE_S = (10.0, 18.0), 40.0
_BEFORE_STOP_LINE_M = 1.0
# A convoy's changes of speed are spread over this time.
_SMOOTHING_S = 5.0
# What a moving vehicle of a convoy adds to the gap that it keeps in a queue.
_HEADWAY_M = 9.0


class Convoy:
    """Moves the vehicles of one lane, which all cruise at one speed. `direction` is 1 for the ego's
    lane and -1 for oncoming traffic.

    This is Newell's model of car following, in which vehicles stop and start at once. The distance
    that each loses by waiting is then averaged over a few seconds. That keeps every gap, and gives
    an IMU smooth signals.
    """

    def __init__(self, direction: int, speed_m_s: float) -> None:
        self._direction, self._speed_m_s = direction, speed_m_s
        self._step_s = _SMOOTHING_S / max(20, math.ceil(_SMOOTHING_S * speed_m_s / _HEADWAY_M))
        self._lag_steps = math.floor(min(_HEADWAY_M / speed_m_s, 2.0) / self._step_s) or 1
        # By vehicle: where it starts, counted the way that it drives, and half its length.
        self._starts_m, self._reaches_m = np.empty(0), np.empty(0)
        # For each step so far, the distance that each vehicle has lost by waiting.
        self._losses_m = array("d")
        self._smooth_losses_m = lru_cache(8)(self._averaged_losses_m)

    def add(self, start_m: float, blocks: Sequence[Cuboid]) -> Motion:
        """Adds a vehicle. All must be added before any is asked where it is."""
        number, direction = len(self._starts_m), self._direction
        reach_m = max(abs(block.centre_m[0]) + block.half_size_m[0] for block in blocks)
        self._starts_m = np.append(self._starts_m, direction * start_m)
        self._reaches_m = np.append(self._reaches_m, reach_m)

        def motion(time_s: float) -> CarlaPose:
            driven_m = self._cruised_m(time_s) - self._smooth_losses_m(time_s)[number]
            return RING.in_lane(start_m + direction * driven_m, direction)

        return motion

    def _cruised_m(self, time_s: float) -> float:
        """Returns the distance that a vehicle would have driven if it never had to wait. The ego's
        lane starts from rest, and oncoming traffic is already under way."""
        is_with_ego = self._direction > 0
        return pulling_away_m(time_s, self._speed_m_s) if is_with_ego else self._speed_m_s * time_s

    def _averaged_losses_m(self, time_s: float) -> list[float]:
        count, steps = len(self._starts_m), round(_SMOOTHING_S / self._step_s)
        if time_s < YELLOW_S - _SMOOTHING_S:
            return [0.0] * count
        first = math.ceil((time_s - _SMOOTHING_S / 2) / self._step_s - 0.5)
        end = first + steps + 1
        self._simulate(end)
        losses_m = np.reshape(self._losses_m[first * count : end * count], (-1, count))
        # Each step's loss sets in along the integral of a cosine to the fourth power. Those bell
        # curves add up to a constant, so a vehicle that waits stands quite still.
        phases = (
            2 * np.pi * (time_s - (np.arange(first, end - 1) + 0.5) * self._step_s) / _SMOOTHING_S
        )
        shares = 0.5 + (phases + 4 / 3 * np.sin(phases) + np.sin(2 * phases) / 6) / (2 * np.pi)
        return list(map(float, losses_m[0] + shares @ np.diff(losses_m, axis=0)))

    def _simulate(self, steps: int) -> None:
        count, lap_m = len(self._starts_m), RING.length_m
        if len(self._losses_m) >= steps * count:
            return
        ahead_m = (self._starts_m - self._starts_m[:, None]) % lap_m + lap_m * np.eye(count)
        leaders = ahead_m.argmin(axis=1)
        slack_m = (
            ahead_m.min(axis=1) - _STRETCH * (self._reaches_m + self._reaches_m[leaders]) - _GAP_M
        )
        line_m = self._direction * stop_line_m(self._direction) - _BEFORE_STOP_LINE_M
        for step in range(len(self._losses_m) // count, steps):
            time_s, lost_m = step * self._step_s, np.zeros(count)
            if time_s > YELLOW_S:
                lost_m = np.array(self._losses_m[-count:])
                leaders_lost_m = np.array(self._losses_m[-self._lag_steps * count :])[leaders]
                lag_m = self._speed_m_s * self._step_s * self._lag_steps
                free_m = slack_m - lag_m + lost_m - leaders_lost_m
                # Averaging starts a move early, so the line stays closed into the green.
                if (time_s - _SMOOTHING_S / 2) % CYCLE_S > RED_S - 1 - _SMOOTHING_S / 2:
                    fronts_m = self._starts_m + self._reaches_m + self._cruised_m(time_s) - lost_m
                    # One that stands on the line must not be rounded past it.
                    step_m = self._speed_m_s * self._step_s + 1e-6
                    free_m = np.minimum(free_m, (line_m - fronts_m + step_m) % lap_m - step_m)
                lost_m -= np.minimum(free_m, 0)
            self._losses_m.extend(lost_m.tolist())


class Driver:
    """Moves one traffic vehicle tick by tick. After each call of `drive`, it gives the vehicle's
    pose at any time within that tick. `direction` is 1 for the ego's lane and -1 for oncoming
    traffic."""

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

    def to_red_light_m(self, half_length_m: float, time_s: float) -> float:
        """Returns how far the vehicle may drive before it must stop for the traffic light. That is
        infinite on green, and on yellow if the vehicle is too near to stop."""
        state, way = state_at(time_s), self.direction
        ahead_m = (
            way * (stop_line_m(way) - self.distance_m(time_s)) - half_length_m
        ) % RING.length_m
        braking_m = self._end_speed_m_s**2 / (2 * _BRAKING_M_S2)
        if state == "green" or (state == "yellow" and ahead_m < braking_m):
            return math.inf
        return ahead_m - _BEFORE_STOP_LINE_M

    def drive(self, free_m: float, start_s: float, step_s: float) -> None:
        """Moves the vehicle for one tick, at a speed from which the vehicle can still stop within
        `free_m`."""
        self._start_m, self._start_s = self.distance_m(start_s), start_s
        speed_m_s = self._speed_m_s = self._end_speed_m_s
        halting = self._halts and _HALT_S[0] <= start_s % _HALT_CYCLE_S < _HALT_S[1]
        limits_m_s = (
            self._cruise_m_s,
            speed_m_s + (-_BRAKING_M_S2 if halting else _ACCELERATION_M_S2) * step_s,
            math.sqrt(2 * _BRAKING_M_S2 * max(free_m - speed_m_s * step_s, 0)),
            free_m / step_s - speed_m_s / 2,
        )
        self._end_speed_m_s = max(min(limits_m_s), 0.0)
        self._acceleration_m_s2 = (self._end_speed_m_s - speed_m_s) / step_s


def give_way(vehicles: Sequence[Body], ego: Body, start_s: float, step_s: float) -> None:
    """Moves every vehicle that has a `Driver` for one tick, so that it stops for the ego, for other
    vehicles and for a red light."""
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
        driver.drive(
            min(float(free_m), driver.to_red_light_m(half_length_m, start_s)), start_s, step_s
        )


def _ahead_m(driver: Driver, own_m: float, others_m: Array) -> Array:
    return driver.direction * (others_m - own_m) % RING.length_m
