"""Defines a flat grid of streets, with its markings, pavements and grass, and the ring road around
its central block."""

import math
from functools import cache, cached_property, lru_cache

import cv2
import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array

# This is the name in the header of the street's OpenDRIVE.
MAP_NAME = "builtin_street"
# Streets run along every x and y that is an odd multiple of half the pitch.
PITCH_M = 64.0
LANE_M = 3.5
KERB_M = 6.0
PAVEMENT_END_M = 9.0
# From the middle of a junction: a crossing's two edges, and where the painted lines start.
CROSSING_M = (7.0, 10.0)
LINES_START_M = 11.0
# The signalled crossing is on the ring's last straight, which the central block hides from the
# usual start. These give its middle from that of the straight, its width, and its stop lines.
ZEBRA_QUARTER, ZEBRA_ALONG_M = 3, 3.5
ZEBRA_WIDTH_M = 3.0
_STOP_BEFORE_M, _STOP_LINE_WIDTH_M = 4.5, 0.4

TAGS = ("Roads", "RoadLines", "Sidewalks", "Sidewalks", "Terrain")
COLOURS_BGR = ((72, 70, 68), (225, 228, 230), (160, 165, 170), (135, 140, 145), (70, 125, 90))
_ROAD, _LINE, _PAVEMENT, _JOINT, _GRASS = range(len(TAGS))
_CELLS = 2048
_CENTRE_LINE_M, _EDGE_LINE_M = 0.16, 0.12
_SAMPLE_SPACING_M = 0.5

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_START_S = 0.5
_SPEED_UP_S = 3.0


def materials(x_m: Array, y_m: Array) -> Array:
    """Returns the ground's material at each position, as an index into TAGS and COLOURS_BGR."""
    column, row = (
        (abs(metres) * np.float32(_CELLS / PITCH_M)).astype(np.int32) & (_CELLS - 1)
        for metres in (x_m, y_m)
    )
    found = _tile().take(row * _CELLS + column)
    # The tile repeats, and there is only one such crossing. The ring runs along +y there.
    middle = RING.pose(ZEBRA_AT_M)
    near = (abs(y_m - middle.y) < _STOP_BEFORE_M + _STOP_LINE_WIDTH_M) & (
        abs(x_m - middle.x) < KERB_M
    )
    found[near] = _with_zebra(found[near], y_m[near] - middle.y, middle.x - x_m[near])
    return found


def _with_zebra(plain: Array, along_m: Array, right_m: Array) -> Array:
    is_crossing = abs(along_m) < ZEBRA_WIDTH_M / 2
    stripes = is_crossing & ((right_m + 0.25) % 1 < 0.5) & (abs(right_m) < KERB_M - 0.5)
    stop_lines = abs(along_m + np.sign(right_m) * _STOP_BEFORE_M) < _STOP_LINE_WIDTH_M / 2
    is_painted = stripes | stop_lines & (abs(right_m) < LANE_M)
    return np.where(is_painted, _LINE, plain)


@cache
def _tile() -> Array:
    """Returns the materials of the cells around one junction, which lies in the middle."""
    along = (np.arange(_CELLS // 2, dtype=np.float32) + 0.5) * PITCH_M / _CELLS
    across = along[:, None]
    dashes = (across < _CENTRE_LINE_M / 2) & (along % 8 > 6)
    dashes |= abs(across - LANE_M) < _EDGE_LINE_M / 2
    crossing = (across < KERB_M - 0.5) & (across % 1 < 0.5)
    crossing = crossing & (along > CROSSING_M[0]) & (along < CROSSING_M[1])
    layers = {
        _LINE: dashes & (along > LINES_START_M) | crossing,
        _ROAD: across < KERB_M,
        _JOINT: (across < PAVEMENT_END_M) & ((along % 1.5 < 0.05) | (across < KERB_M + 0.2)),
        _PAVEMENT: across < PAVEMENT_END_M,
    }
    street = np.select(list(layers.values()), list(map(np.uint8, layers)), np.uint8(_GRASS))
    # Each cell belongs to the nearer street, and the four quarters mirror each other.
    quarter = np.where(across <= along, street, street.T)
    tile = np.pad(quarter, (_CELLS // 2, 0), "symmetric")
    _mark_bend(tile)
    return tile.ravel()


def _mark_bend(tile: Array) -> None:
    """Paints the ring road's lane markings around its bend in a junction, so that a lane-following
    camera does not lose them there."""
    cells_per_m = _CELLS / PITCH_M
    span = slice(*(round(m * cells_per_m) for m in (RING.straight_m / 2, PITCH_M / 2 + KERB_M)))
    junction = tile[span, span]
    junction[junction == _LINE] = _ROAD
    distances_m = RING.straight_m / 2 + np.linspace(0, RING.corner_m, 64)
    for right_m in markings_at(distances_m[1]):
        half_m = (_EDGE_LINE_M if right_m else _CENTRE_LINE_M) / 2
        outline_m = [
            RING.pose(distance_m, right_m + side * half_m)[:2]
            for side in (1, -1)
            for distance_m in distances_m[::side]
        ]
        cv2.fillPoly(tile, [(np.array(outline_m) * cells_per_m).astype(np.int32)], (_LINE,))


def markings_at(distance_m: float) -> dict[float, str]:
    """Returns CARLA's name for each lane marking at a distance along the ring. The keys are metres
    to the right of the centre line."""
    edges = dict.fromkeys((-LANE_M, LANE_M), "Solid")
    if RING.is_in_corner(distance_m):
        return {0.0: "Solid"} | edges
    return {0.0: "Broken"} | edges | dict.fromkeys((-KERB_M, KERB_M), "Curb")


class Lap:
    """Describes a square route with rounded corners, driven with left turns from the middle of its
    +y side. Its curvature is smooth, so an IMU's signals are too."""

    def __init__(self, half_side_m: float, corner_m: float) -> None:
        self._half_side_m = half_side_m
        self.corner_m = corner_m
        self._to_corner_m = half_side_m - _along_corner(corner_m, corner_m)[0].real
        self.straight_m = 2 * self._to_corner_m
        self._quarter_m = self.straight_m + corner_m
        self.length_m: float = 4 * self._quarter_m

    def pose(self, distance_m: float, right_m: float = 0.0, *, reverse: bool = False) -> CarlaPose:
        quarters, within_m = divmod(distance_m, self._quarter_m)
        into_corner_m = min(max(within_m - self._to_corner_m, 0), self.corner_m)
        corner, heading = _along_corner(into_corner_m, self.corner_m)
        beyond_m = max(within_m - self._to_corner_m - self.corner_m, 0)
        # Complex numbers stand for (x, y); with y to the right, -1j is a left turn.
        place = min(within_m, self._to_corner_m) + corner + 1j * (self._half_side_m - beyond_m)
        place += right_m * 1j * complex(math.cos(heading), math.sin(heading))
        place *= (-1j) ** int(quarters % 4)
        yaw_deg = math.degrees(heading) - 90 * quarters + (180 if reverse else 0)
        return CarlaPose(place.real, place.imag, yaw=math.remainder(yaw_deg, 360))

    def in_lane(self, distance_m: float, direction: int) -> CarlaPose:
        """Returns the pose of a vehicle in the middle of its lane. `direction` is 1 for one that
        drives with the lap, and -1 for one that drives against it."""
        return self.pose(distance_m, direction * LANE_M / 2, reverse=direction < 0)

    def is_in_corner(self, distance_m: float) -> bool:
        return bool(0 < distance_m % self._quarter_m - self._to_corner_m < self.corner_m)

    def curvature(self, into_corner_m: float) -> float:
        """Returns the curvature at a distance into a corner, in 1/m and positive to the left."""
        share = into_corner_m / self.corner_m
        return math.pi / 2 / self.corner_m * (1 - math.cos(2 * math.pi * share))

    def locate(self, places: Array) -> tuple[Array, Array]:
        """Returns, for each world position given as a complex number x + yj, its distance along the
        lap and its distance to the right of the lap, in metres."""
        distances_m, samples, tangents = self._samples
        nearest = abs(places[:, None] - samples).argmin(axis=1)
        offsets_m = (places - samples[nearest]) / tangents[nearest]
        return (distances_m[nearest] + offsets_m.real) % self.length_m, offsets_m.imag

    @cached_property
    def _samples(self) -> tuple[Array, Array, Array]:
        distances_m = np.arange(0, self.length_m, _SAMPLE_SPACING_M)
        x, y, *_, yaw_deg = np.array([self.pose(distance_m) for distance_m in distances_m]).T
        return distances_m, x + 1j * y, np.exp(1j * np.radians(yaw_deg))


# A place on a straight asks for one of the corner's two ends, so most calls are repeats.
@lru_cache(64)
def _along_corner(distance_m: float, corner_m: float) -> tuple[complex, float]:
    """Returns the offset and the heading at a distance into a corner of length `corner_m`."""
    shares = np.append((_NODES + 1) / 2, 1) * distance_m / corner_m
    headings = -math.pi / 2 * (shares - np.sin(2 * math.pi * shares) / (2 * math.pi))
    offset = distance_m / 2 * (_WEIGHTS @ np.exp(1j * headings[:-1]))
    return complex(offset), float(headings[-1])


RING = Lap(PITCH_M / 2, corner_m=22.0)
ZEBRA_AT_M = ZEBRA_QUARTER * RING.length_m / 4 + ZEBRA_ALONG_M


def stop_line_m(direction: int) -> float:
    """Returns the distance along the ring road of the stop line before the zebra crossing.
    `direction` is 1 for the ego's lane and -1 for the oncoming one."""
    return ZEBRA_AT_M - direction * _STOP_BEFORE_M


def pulling_away_m(time_s: float, speed_m_s: float) -> float:
    """Returns the distance covered by a car that waits a moment and then speeds up smoothly."""
    moving_s = max(time_s - _START_S, 0)
    if moving_s >= _SPEED_UP_S:
        return speed_m_s * (moving_s - _SPEED_UP_S / 2)
    swing_s = _SPEED_UP_S / math.pi * math.sin(math.pi * moving_s / _SPEED_UP_S)
    return speed_m_s / 2 * (moving_s - swing_s)


def is_builtin_street(text: str) -> bool:
    """Says whether an OpenDRIVE text describes the built-in street, going by its header's name."""
    return f'name="{MAP_NAME}"' in text.partition("<road")[0]
