"""The seeded street: buildings, poles, trees, parked cars, traffic and walkers."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin.roads import (
    KERB_M,
    LANE_M,
    PAVEMENT_END_M,
    PITCH_M,
    Lap,
    pulling_away_m,
)
from carla_sync.simulation.builtin.world import EGO_ID, Block, Body, Colour, Motion, World, standing

_TRAFFIC_PLACES = 20
_MOST_WALKERS = 60
_PAINTS = (
    (40, 40, 190),
    (170, 90, 30),
    (225, 225, 225),
    (45, 45, 45),
    (40, 180, 220),
    (90, 130, 50),
)
_WALLS = ((150, 175, 205), (110, 125, 180), (190, 195, 200), (165, 200, 220), (175, 160, 150))
_DARK = (35, 32, 30)


class Street(NamedTuple):
    world: World
    traffic_density: float
    vehicles: int
    walkers: int


def build_street(scenario: Scenario) -> Street:
    """Time zero is the end of the warm-up."""
    rng = np.random.default_rng(scenario.seed)
    lap = Lap(PITCH_M / 2, corner_m=22.0)
    speed_m_s = float(rng.uniform(6.5, 7.5))
    scenery = [*_buildings(rng), *_street_furniture(rng)]
    parked = [(_car(rng), standing(pose)) for pose in _parking_places(rng)]
    chosen = rng.permutation(_TRAFFIC_PLACES)[: round(scenario.traffic_density * _TRAFFIC_PLACES)]
    traffic = [(_car(rng), _driving(lap, int(place), speed_m_s)) for place in chosen]
    count = min(scenario.walkers, _MOST_WALKERS)
    walkers = [(_walker(rng), _walking((i + rng.uniform(0, 0.5)) / count)) for i in range(count)]
    actors = [
        Body(blocks, motion, actor_id)
        for actor_id, (blocks, motion) in enumerate([*parked, *traffic, *walkers], EGO_ID + 1)
    ]
    ego_m_s = speed_m_s if scenario.autopilot else 0.0
    world = World(lambda t: lap.pose(pulling_away_m(t, ego_m_s), LANE_M / 2), [*scenery, *actors])
    return Street(world, len(traffic) / _TRAFFIC_PLACES, len(traffic), count)


def _pick(rng: np.random.Generator, colours: tuple[Colour, ...]) -> Colour:
    return colours[rng.integers(len(colours))]


def _driving(lap: Lap, place: int, speed_m_s: float) -> Motion:
    """Even places keep pace with the ego in its lane, odd ones come the other way. The two
    lanes never cross, so nothing collides."""
    start_m = lap.length_m * (place // 2 + 1) / (_TRAFFIC_PLACES // 2 + 1)
    if place % 2:
        return lambda t: lap.pose(start_m - speed_m_s * t, -LANE_M / 2, reverse=True)
    return lambda t: lap.pose(start_m + pulling_away_m(t, speed_m_s), LANE_M / 2)


def _walking(share_of_lap: float) -> Motion:
    lap = Lap(PITCH_M / 2 - PAVEMENT_END_M + 1, corner_m=4.0)
    return lambda t: lap.pose(share_of_lap * lap.length_m + 1.3 * t)


def _car(rng: np.random.Generator) -> list[Block]:
    half_length, paint = float(rng.uniform(2.0, 2.4)), _pick(rng, _PAINTS)
    return [
        Block((0, 0, 0.62), (half_length, 0.88, 0.32), "Car", paint),
        Block((-0.25, 0, 1.2), (half_length * 0.52, 0.78, 0.26), "Car", (95, 75, 60)),
        *(Block((x * half_length, 0, 0.3), (0.32, 0.9, 0.3), "Car", _DARK) for x in (-0.6, 0.6)),
    ]


def _walker(rng: np.random.Generator) -> list[Block]:
    return [
        Block((0, 0, 1.15), (0.14, 0.24, 0.33), "Pedestrians", _pick(rng, _PAINTS)),
        Block((0, 0, 0.41), (0.11, 0.18, 0.41), "Pedestrians", (90, 60, 40)),
        Block((0, 0, 1.61), (0.1, 0.1, 0.13), "Pedestrians", (140, 170, 215)),
    ]


def _beside_streets(offset_m: float, alongs_m: tuple[float, ...]) -> Iterator[CarlaPose]:
    """Places on both sides of the four streets around the central block, facing along them."""
    for quarter, side, along_m in itertools.product(range(4), (-1, 1), alongs_m):
        place = complex(along_m, PITCH_M / 2 + side * offset_m) * (-1j) ** quarter
        yield CarlaPose(place.real, place.imag, yaw=90.0 * (1 - side - quarter))


def _parking_places(rng: np.random.Generator) -> list[CarlaPose]:
    places = _beside_streets((LANE_M + KERB_M) / 2, (-16, -9.5, -3, 3.5, 10, 16.5))
    return [pose for pose in places if rng.random() < 0.45]


def _street_furniture(rng: np.random.Generator) -> Iterator[Body]:
    pole = Block((0, 0, 3), (0.08, 0.08, 3), "Poles", (110, 110, 110))
    arm = Block((0, -0.8, 6), (0.1, 0.9, 0.06), "Poles", (110, 110, 110))
    sign = Block((-0.1, 0, 2.6), (0.02, 0.35, 0.35), "TrafficSigns", (190, 90, 20))
    for pose in _beside_streets(KERB_M + 0.5, (-19, 0, 19)):
        yield Body([pole, arm, sign] if rng.random() < 0.4 else [pole, arm], standing(pose))
    for pose in _beside_streets(KERB_M + 0.8, (-9, 9)):
        crown_m = float(rng.uniform(0.9, 1.5))
        trunk = Block((0, 0, 1.5), (0.15, 0.15, 1.5), "Vegetation", (50, 70, 95))
        crown = Block((0, 0, 3 + crown_m), (crown_m,) * 3, "Vegetation", (55, 135, 75))
        yield Body([trunk, crown], standing(pose._replace(yaw=float(rng.uniform(0, 90)))))


def _buildings(rng: np.random.Generator) -> Iterator[Body]:
    lot_m = (PITCH_M - 2 * PAVEMENT_END_M - 2) / 3
    for block_x, block_y, lot_x, lot_y in itertools.product((-1, 0, 1), repeat=4):
        if lot_x or lot_y:
            half_x, half_y = (lot_m / 2 - rng.uniform(0.2, 1.6, 2)).tolist()
            half_z = 1.6 * int(rng.integers(2, 7))
            house = Block((0, 0, half_z), (half_x, half_y, half_z), "Buildings", _pick(rng, _WALLS))
            place = CarlaPose(block_x * PITCH_M + lot_x * lot_m, block_y * PITCH_M + lot_y * lot_m)
            yield Body([house], standing(place))
