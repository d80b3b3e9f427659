"""Builds the map layers of the whole grid of streets. The OpenDRIVE has only the ring road."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np
import shapely

from carla_sync.geometry.transforms import Array
from carla_sync.maps.opendrive import joined_lines, read_road_lines, road_features
from carla_sync.maps.vector_map import AREAS, Feature, Shape, features_of
from carla_sync.simulation.builtin.roads import (
    CROSSING_M,
    KERB_M,
    LANE_M,
    LINES_START_M,
    PAVEMENT_END_M,
    PITCH_M,
    RING,
)

# The ground has no end. The map reaches this many junctions from the origin each way.
_JUNCTIONS = 3
_MIDDLE_M = PITCH_M / 2
_LINE_OF_LAYER = {
    **dict.fromkeys(("drivable_area", "carpark_area", "road_divider"), "lanes"),
    "ped_crossing": "crossings",
}


def street_features() -> list[Feature]:
    """Returns the map features of the built-in street grid: roads, walkways, crossings, parking
    bays and centre lines. They match the ground that `roads.materials` paints, which is one tile
    with a junction in its middle, repeated and mirrored in both axes."""
    drivable = _united(_both_ways(0, PITCH_M, -KERB_M, KERB_M))
    paved = _united(_both_ways(0, PITCH_M, -PAVEMENT_END_M, PAVEMENT_END_M))
    junctions = _united(_both_ways(_MIDDLE_M - KERB_M, _MIDDLE_M + KERB_M, -KERB_M, KERB_M))
    # The ring's bend takes the place of the crossings on the junction's other two arms.
    near_m, far_m = (_MIDDLE_M + from_junction_m for from_junction_m in CROSSING_M)
    crossings = _united(_both_ways(near_m, far_m, -KERB_M, KERB_M))
    arms_m = [(0.0, RING.straight_m / 2), (_MIDDLE_M + LINES_START_M, PITCH_M)]
    bays = [
        outline
        for (from_m, to_m), side in product(arms_m, (1, -1))
        for outline in _both_ways(from_m, to_m, side * LANE_M, side * KERB_M)
    ]
    bend_m = RING.straight_m / 2 + np.linspace(0, RING.corner_m, 33)
    lines = [np.array([RING.pose(distance_m)[:2] for distance_m in bend_m])]
    lines += [outline[:2] for arm_m in arms_m for outline in _both_ways(*arm_m, 0, 0)]
    centre_lines = joined_lines([np.pad(line, ((0, 0), (0, 1))) for line in _repeated(lines)])
    return [
        *road_features(drivable, junctions),
        *features_of("walkway", paved - drivable),
        *features_of("ped_crossing", crossings),
        *features_of("carpark_area", _united(bays)),
        *features_of("road_divider", centre_lines),
    ]


@cache
def street_lines(opendrive: str) -> dict[str, list[Array]]:
    """Returns the polylines of the lanes, crossings and stop lines of the whole grid of streets.
    The crossing with traffic lights, and its stop lines, come from the ring road's OpenDRIVE."""
    lines = read_road_lines(opendrive, np.zeros(2), np.inf)
    lines["lanes"] = []
    for layer, shape, *_ in street_features():
        if name := _LINE_OF_LAYER.get(layer):
            parts = shapely.get_rings(shape) if layer in AREAS else [shape]
            lines[name] += [np.array(part.coords) for part in shapely.force_3d(parts)]
    return lines


def _both_ways(from_m: float, to_m: float, left_m: float, right_m: float) -> list[Array]:
    """Returns the corners of two rectangles, one along each of the two streets that cross at a
    junction."""
    corners_m = np.array([(from_m, left_m), (to_m, left_m), (to_m, right_m), (from_m, right_m)])
    corners_m = corners_m + np.array([0, _MIDDLE_M])
    return [corners_m, corners_m[:, ::-1]]


def _repeated(shapes: Sequence[Array]) -> Iterator[Array]:
    tiles, mirrors = product(range(_JUNCTIONS), repeat=2), product((1, -1), repeat=2)
    for shape, tile, mirror in product(shapes, tiles, mirrors):
        yield (shape + PITCH_M * np.array(tile)) * mirror


def _united(outlines: Sequence[Array]) -> Shape:
    return shapely.union_all(shapely.polygons(list(_repeated(outlines)))).simplify(0)
