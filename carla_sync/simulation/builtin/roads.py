"""A flat grid of streets: its markings, pavements and grass, and laps of its central block."""

import math
from functools import cache

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array

# Streets run along every x and y that is an odd multiple of half the pitch.
PITCH_M = 64.0
LANE_M = 3.5
KERB_M = 6.0
PAVEMENT_END_M = 9.0

TAGS = ("Roads", "RoadLines", "Sidewalks", "Sidewalks", "Terrain")
COLOURS_BGR = ((72, 70, 68), (225, 228, 230), (160, 165, 170), (135, 140, 145), (70, 125, 90))
_ROAD, _LINE, _PAVEMENT, _JOINT, _GRASS = range(len(TAGS))
_CELLS = 2048

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_START_S = 0.5
_SPEED_UP_S = 3.0


def materials(x_m: Array, y_m: Array) -> Array:
    """Indices into TAGS and COLOURS_BGR."""
    column, row = (
        np.floor(metres * np.float32(_CELLS / PITCH_M)).astype(np.int32) & (_CELLS - 1)
        for metres in (x_m, y_m)
    )
    return _tile().take(row * _CELLS + column)


@cache
def _tile() -> Array:
    from_street = abs((np.arange(_CELLS, dtype=np.float32) + 0.5) * PITCH_M / _CELLS - PITCH_M / 2)
    across = np.minimum.outer(from_street, from_street)
    along = np.maximum.outer(from_street, from_street)
    tile = np.full((_CELLS, _CELLS), _GRASS, np.uint8)
    tile[across < PAVEMENT_END_M] = _PAVEMENT
    tile[(across < PAVEMENT_END_M) & ((along % 1.5 < 0.05) | (across < KERB_M + 0.2))] = _JOINT
    tile[across < KERB_M] = _ROAD
    dashes = (across < 0.08) & (along % 8 > 6) | (abs(across - LANE_M) < 0.06)
    crossing = (across < KERB_M - 0.5) & (across % 1 < 0.5) & (abs(along - 8.5) < 1.5)
    tile[dashes & (along > 11) | crossing] = _LINE
    return tile.ravel()


class Lap:
    """A square with rounded corners, driven with left turns from the middle of its +y side.
    Curvature is smooth, so an IMU's signals are too."""

    def __init__(self, half_side_m: float, corner_m: float) -> None:
        self._half_side_m = half_side_m
        self._corner_m = corner_m
        self._straight_m = half_side_m - self._along_corner(corner_m)[0].real
        self._quarter_m = 2 * self._straight_m + corner_m
        self.length_m = 4 * self._quarter_m

    def pose(self, distance_m: float, right_m: float = 0.0, *, reverse: bool = False) -> CarlaPose:
        quarters, within_m = divmod(distance_m, self._quarter_m)
        into_corner_m = min(max(within_m - self._straight_m, 0), self._corner_m)
        corner, heading = self._along_corner(into_corner_m)
        beyond_m = max(within_m - self._straight_m - self._corner_m, 0)
        # Complex numbers stand for (x, y); with y to the right, -1j is a left turn.
        place = min(within_m, self._straight_m) + corner + 1j * (self._half_side_m - beyond_m)
        place += right_m * 1j * complex(math.cos(heading), math.sin(heading))
        place *= (-1j) ** int(quarters % 4)
        yaw_deg = math.degrees(heading) - 90 * quarters + (180 if reverse else 0)
        return CarlaPose(place.real, place.imag, yaw=math.remainder(yaw_deg, 360))

    def _along_corner(self, distance_m: float) -> tuple[complex, float]:
        shares = np.append((_NODES + 1) / 2, 1) * distance_m / self._corner_m
        headings = -math.pi / 2 * (shares - np.sin(2 * math.pi * shares) / (2 * math.pi))
        offset = distance_m / 2 * (_WEIGHTS @ np.exp(1j * headings[:-1]))
        return complex(offset), float(headings[-1])


def pulling_away_m(time_s: float, speed_m_s: float) -> float:
    """The distance covered by a car that waits a moment, then speeds up smoothly."""
    moving_s = max(time_s - _START_S, 0)
    if moving_s >= _SPEED_UP_S:
        return speed_m_s * (moving_s - _SPEED_UP_S / 2)
    swing_s = _SPEED_UP_S / math.pi * math.sin(math.pi * moving_s / _SPEED_UP_S)
    return speed_m_s / 2 * (moving_s - swing_s)
