"""Defines the cycle, shape and ground truth of the traffic lights at the ring's crossing."""

from functools import cache, partial

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.roads import KERB_M, LANE_M, RING, ZEBRA_AT_M, stop_line_m
from carla_sync.simulation.builtin.world import Body, Colour, Cuboid, standing
from carla_sync.simulation.protocol import APPROACH_M, Approach, TrafficLight

# By the direction of the lane that a light governs. No vehicle or walker has such an id.
LIGHT_IDS = {1: 1001, -1: 1002}
# Both lights are green until the first of these seconds of each cycle, and red from the second.
YELLOW_S, RED_S, CYCLE_S = 21.0, 24.0, 32.0
# A pole stands beyond the crossing, so that a driver at the stop line sees its heads.
POLE_BEYOND_M, POLE_RIGHT_M = 2.5, KERB_M + 0.5

_ARM_M = POLE_RIGHT_M - LANE_M / 2
# From the foot of the pole: one head is over the lane, and one on the pole.
_HEADS_M = ((-0.25, -_ARM_M, 4.7), (-0.25, 0.0, 2.9))
_HEAD_HALF_M = (0.15, 0.2, 0.55)
# Each lamp's height from the middle of its head, and its colour when it is lit.
_LAMPS = {
    "red": (0.35, (40, 40, 255)),
    "yellow": (0.0, (30, 215, 255)),
    "green": (-0.35, (110, 255, 40)),
}
_METAL, _HOUSING, _UNLIT = (110, 110, 110), (30, 30, 30), (55, 55, 55)


def state_at(time_s: float) -> str:
    within_s = time_s % CYCLE_S
    return "green" if within_s < YELLOW_S else "yellow" if within_s < RED_S else "red"


def light_bodies() -> list[Body]:
    blocks = [
        Cuboid((0, 0, 2.5), (0.1, 0.1, 2.5), "Poles", _METAL),
        Cuboid((0, -_ARM_M / 2, 4.9), (0.06, _ARM_M / 2, 0.06), "Poles", _METAL),
    ]
    for x_m, y_m, z_m in _HEADS_M:
        blocks.append(Cuboid((x_m, y_m, z_m), _HEAD_HALF_M, "TrafficLight", _HOUSING))
        for state, (up_m, _) in _LAMPS.items():
            centre_m = (x_m - _HEAD_HALF_M[0], y_m, z_m + up_m)
            lamp = Cuboid(centre_m, (0.005, 0.14, 0.14), "TrafficLight", _UNLIT)
            blocks.append(lamp._replace(glow_bgr=partial(_lamp_bgr, state)))
    return [Body(blocks, standing(_beside_pole(direction))) for direction in LIGHT_IDS]


def traffic_lights(time_s: float) -> list[TrafficLight]:
    return [_light(direction, state_at(time_s)) for direction in LIGHT_IDS]


def _lamp_bgr(state: str, time_s: float) -> Colour:
    return _LAMPS[state][1] if state == state_at(time_s) else _UNLIT


def _beside_pole(direction: int, x_m: float = 0, y_m: float = 0, z_m: float = 0) -> CarlaPose:
    """Converts a position in a pole's frame, whose x runs with the traffic, to a world pose."""
    along_m, right_m = direction * (POLE_BEYOND_M + x_m), direction * (POLE_RIGHT_M + y_m)
    return RING.pose(ZEBRA_AT_M + along_m, right_m, reverse=direction < 0)._replace(z=z_m)


@cache
def _light(direction: int, state: str) -> TrafficLight:
    line_m = stop_line_m(direction)
    lane = [RING.in_lane(line_m - direction * m, direction)[:3] for m in range(APPROACH_M, -1, -1)]
    waiting = CarlaPose(-abs(ZEBRA_AT_M - line_m) - POLE_BEYOND_M - 1.5, -_ARM_M, 1.0)
    return TrafficLight(
        LIGHT_IDS[direction],
        state,
        _beside_pole(direction),
        trigger_volume=(waiting, (1.5, LANE_M / 2, 1.0)),
        heads=[(_beside_pole(direction, *centre_m), _HEAD_HALF_M) for centre_m in _HEADS_M],
        approaches=[Approach(np.array(lane), LANE_M)],
    )
