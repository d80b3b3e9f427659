"""Generates the street from a seed: buildings, poles, trees, parked vehicles, traffic and
walkers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario, SpawnPose
from carla_sync.simulation.builtin import road_users, signals
from carla_sync.simulation.builtin.road_users import Shape, pick
from carla_sync.simulation.builtin.roads import (
    KERB_M,
    LANE_M,
    PAVEMENT_END_M,
    PITCH_M,
    RING,
    ZEBRA_ALONG_M,
    ZEBRA_QUARTER,
    Lap,
)
from carla_sync.simulation.builtin.traffic import Convoy, Driver
from carla_sync.simulation.builtin.world import (
    EGO_ID,
    EGO_SHAPE,
    Body,
    Cuboid,
    Motion,
    World,
    standing,
)

_SPAWN_POINT_SPACING_M = 10.0
_TRAFFIC_PLACES = 20
_MOST_WALKERS = 60
# Even places are ahead of the ego in its lane, and odd ones come the other way.
_AHEAD, _ONCOMING = 0, 1
# Each lane repeats these shapes in order of distance from the ego. A bus is too long for the inner
# lane's bends.
_WITH_THE_EGO = (
    road_users.car,
    road_users.bus,
    road_users.car,
    road_users.cyclist,
    road_users.truck,
)
_AGAINST_THE_EGO = (
    road_users.cyclist,
    road_users.car,
    road_users.motorcyclist,
    road_users.truck,
    road_users.car,
)
_BAYS_M = (-16.0, -9.5, -3.0, 3.5, 10.0, 16.5)
_PARKED_ON_EACH_STREET = (road_users.truck, road_users.bicycle, road_users.motorcycle)
_WALLS = ((150, 175, 205), (110, 125, 180), (190, 195, 200), (165, 200, 220), (175, 160, 150))


class Street(NamedTuple):
    world: World
    traffic_density: float
    vehicles: int
    walkers: int
    has_traffic_lights: bool = False


def build_street(scenario: Scenario) -> Street:
    """Builds the street for a scenario. Time zero in its world is the end of the warm-up."""
    rng = np.random.default_rng(scenario.seed)
    seeded_m_s = float(rng.uniform(6.5, 7.5))
    speed_m_s = scenario.target_speed or seeded_m_s
    start_m, start = _start(scenario)
    scenery = [*_buildings(rng), *_street_furniture(rng)]
    parked = [(shape(rng), standing(pose)) for shape, pose in _parked(rng)]
    lanes = {direction: Convoy(direction, speed_m_s) for direction in (1, -1)}
    ego = lanes[1].add(start_m, EGO_SHAPE) if scenario.autopilot else standing(start)
    traffic = list(_traffic(rng, scenario, speed_m_s, lanes))
    count = min(scenario.walkers, _MOST_WALKERS)
    walkers = [
        (road_users.walker(rng), _walking((i + rng.uniform(0, 0.5)) / count)) for i in range(count)
    ]
    actors = [
        Body(blocks, motion, EGO_ID + 1 + index, is_parked=index < len(parked))
        for index, (blocks, motion) in enumerate([*parked, *traffic, *walkers])
    ]
    world = World(ego, [*scenery, *actors, *signals.light_bodies()])
    density = len(traffic) / _TRAFFIC_PLACES
    return Street(world, density, len(traffic), count, has_traffic_lights=True)


def is_on_the_ring(place: SpawnPose) -> bool:
    _, (right_m,) = RING.locate(np.array([complex(place.x, place.y)]))
    return bool(abs(right_m) <= KERB_M)


def _start(scenario: Scenario) -> tuple[float, CarlaPose]:
    """Returns how far along the ring the ego starts, and its pose if no autopilot keeps it in its
    lane."""
    place = scenario.spawn_point
    if isinstance(place, SpawnPose) and is_on_the_ring(place):
        (distance_m,), _ = RING.locate(np.array([complex(place.x, place.y)]))
        return float(distance_m), place.pose._replace(z=0.0)
    start_m = place * _SPAWN_POINT_SPACING_M % RING.length_m if isinstance(place, int) else 0.0
    return start_m, RING.in_lane(start_m, 1)


def _traffic(
    rng: np.random.Generator, scenario: Scenario, speed_m_s: float, lanes: Mapping[int, Convoy]
) -> Iterator[tuple[list[Cuboid], Motion]]:
    first = [_ONCOMING] if scenario.autopilot else [_AHEAD, _ONCOMING]
    order = [*first, *(p for p in rng.permutation(_TRAFFIC_PLACES).tolist() if p not in first)]
    shapes = {1: itertools.cycle(_WITH_THE_EGO), -1: itertools.cycle(_AGAINST_THE_EGO)}
    ego_m, _ = _start(scenario)
    for place in sorted(order[: round(scenario.traffic_density * _TRAFFIC_PLACES)]):
        start_m = ego_m + RING.length_m * (place // 2 + 1) / (_TRAFFIC_PLACES // 2 + 1)
        direction = -1 if place % 2 else 1
        blocks = next(shapes[direction])(rng)
        if scenario.autopilot:
            yield blocks, lanes[direction].add(start_m, blocks)
        else:
            yield blocks, Driver(start_m, direction, speed_m_s, halts=place == _AHEAD)


def _walking(share_of_lap: float) -> Motion:
    lap = Lap(PITCH_M / 2 - PAVEMENT_END_M + 1, corner_m=4.0)
    return lambda t: lap.pose(share_of_lap * lap.length_m + 1.3 * t)


def _beside_street(quarter: int, side: int, offset_m: float, along_m: float) -> CarlaPose:
    """Returns a pose that faces along one of the four streets around the central block. `side` is 1
    for the outer side and -1 for the inner."""
    place = complex(along_m, PITCH_M / 2 + side * offset_m) * (-1j) ** quarter
    return CarlaPose(place.real, place.imag, yaw=90.0 * (1 - side - quarter))


def _beside_streets(offset_m: float, alongs_m: tuple[float, ...]) -> Iterator[CarlaPose]:
    for quarter, side, along_m in itertools.product(range(4), (-1, 1), alongs_m):
        yield _beside_street(quarter, side, offset_m, along_m)


def _parked(rng: np.random.Generator) -> list[tuple[Shape, CarlaPose]]:
    parked: list[tuple[Shape, CarlaPose]] = []
    offset_m = (LANE_M + KERB_M) / 2
    for quarter in range(4):
        bays = list(itertools.product((-1, 1), _BAYS_M))
        if quarter % 2 == 0:  # a bus takes two bays
            first = int(rng.integers(len(_BAYS_M) - 1)) + len(_BAYS_M) * int(rng.integers(2))
            (side, rear_m), (_, front_m) = bays.pop(first), bays.pop(first)
            pose = _beside_street(quarter, side, offset_m, (rear_m + front_m) / 2)
            parked.append((road_users.bus, pose))
        shapes = [*_PARKED_ON_EACH_STREET, *[road_users.car] * int(rng.integers(3, 6))]
        bays = [bays[number] for number in rng.permutation(len(bays))]
        crossing = [(side, ZEBRA_ALONG_M) for side in (-1, 1) if quarter == ZEBRA_QUARTER]
        spare = (bay for bay in reversed(bays) if bay not in crossing)
        for shape, bay in zip(shapes, bays, strict=False):
            side, along_m = next(spare) if bay in crossing else bay
            parked.append((shape, _beside_street(quarter, side, offset_m, along_m)))
    return parked


def _street_furniture(rng: np.random.Generator) -> Iterator[Body]:
    pole = Cuboid((0, 0, 3), (0.08, 0.08, 3), "Poles", (110, 110, 110))
    arm = Cuboid((0, -0.8, 6), (0.1, 0.9, 0.06), "Poles", (110, 110, 110))
    sign = Cuboid((-0.1, 0, 2.6), (0.02, 0.35, 0.35), "TrafficSigns", (190, 90, 20))
    for pose in _beside_streets(KERB_M + 0.5, (-19, 0, 19)):
        yield Body([pole, arm, sign] if rng.random() < 0.4 else [pole, arm], standing(pose))
    for pose in _beside_streets(KERB_M + 0.8, (-9, 9)):
        crown_m = float(rng.uniform(0.9, 1.5))
        trunk = Cuboid((0, 0, 1.5), (0.15, 0.15, 1.5), "Vegetation", (50, 70, 95))
        crown = Cuboid((0, 0, 3 + crown_m), (crown_m,) * 3, "Vegetation", (55, 135, 75))
        yield Body([trunk, crown], standing(pose._replace(yaw=float(rng.uniform(0, 90)))))


def _buildings(rng: np.random.Generator) -> Iterator[Body]:
    lot_m = (PITCH_M - 2 * PAVEMENT_END_M - 2) / 3
    for block_x, block_y, lot_x, lot_y in itertools.product((-1, 0, 1), repeat=4):
        if lot_x or lot_y:
            half_x, half_y = (lot_m / 2 - rng.uniform(0.2, 1.6, 2)).tolist()
            half_z = 1.6 * int(rng.integers(2, 7))
            house = Cuboid((0, 0, half_z), (half_x, half_y, half_z), "Buildings", pick(rng, _WALLS))
            place = CarlaPose(block_x * PITCH_M + lot_x * lot_m, block_y * PITCH_M + lot_y * lot_m)
            yield Body([house], standing(place))
